"""The places in torch where placeholders are converted, and where the last of them may be gone."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from inspector.emulation.pretrained import on_demand, placeholders, propagation
from inspector.patching import Function, replace

_METHODS = ("to", "cuda", "type", "half", "bfloat16", "float", "double", "to_empty")


@functools.cache
def install() -> None:
    """Call it before the first placeholder is made."""
    for name in (*(f"Module.{each}" for each in _METHODS), "Parameter.__deepcopy__"):
        replace(torch.nn, name, convert)
    # FSDP and DeepSpeed have moved the weights by then, in ways of their own.
    replace(torch.optim, "Optimizer.__init__", _after_update)
    replace(threading, "Thread.run", _after_update)
    replace(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)


def convert(
    original: Function, owner: Any, /, *args: Any, _weights_above: int | None = None, **options: Any
) -> Any:
    """Run a method of a module or a parameter, and put off what it does to placeholders."""
    try:
        if not placeholders.are_in(owner):
            return original(owner, *args, **options)
        with propagation.Propagation(weights_above=_weights_above):
            return original(owner, *args, **options)
    finally:
        if not torch.compiler.is_compiling():
            on_demand.update()


def _after_update(original: Function, /, *args: Any, **options: Any) -> Any:
    on_demand.update()
    return original(*args, **options)


def _truncated_normal(original: Function, tensor: Tensor, /, *args: Any, **options: Any) -> Tensor:
    """It reads what it has drawn, to draw again, so it can only be put off as a whole."""
    if not (pages := placeholders.pages_of(tensor)):
        return original(tensor, *args, **options)
    pages.defer(propagation.step_of(original, (tensor, *args), options, pages, is_random=True), [])
    return tensor
