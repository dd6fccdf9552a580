"""A large model that is built on the CPU, whose initial values wait until the CPU uses them.

A small one is left alone, so that a seed gives it, and the data after it, their usual numbers.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import types
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from inspector.emulation.calls import is_dense
from inspector.emulation.pretrained import placeholders
from inspector.torch_compat.compiler import locals_of
from inspector.torch_compat.tensors import overrides_off, storage_key_of

MAX_REAL_BYTES = 2**29

_REAL: dict[int, int] = {}  # the sizes of the large parameters on the CPU, by storage
_LIMIT: contextvars.ContextVar[float] = contextvars.ContextVar("limit", default=MAX_REAL_BYTES)


def install(_: types.ModuleType) -> None:
    torch.nn.modules.module.register_module_parameter_registration_hook(_note_parameter)


@contextlib.contextmanager
def real_up_to(nbytes: float) -> Iterator[None]:
    """Another limit in the place of `MAX_REAL_BYTES`, for the models that the block builds."""
    token = _LIMIT.set(nbytes)
    try:
        yield
    finally:
        _LIMIT.reset(token)


def _note_parameter(module: torch.nn.Module, name: str, weight: Tensor | None) -> None:
    if type(weight) is not torch.nn.Parameter or torch.compiler.is_compiling():
        return
    with overrides_off():
        if not (weight.is_cpu and is_dense(weight) and weight.is_floating_point()):
            return
        if weight.nbytes <= placeholders.SMALL_BYTES or placeholders.is_placeholder(weight):
            return
        if (key := storage_key_of(weight)) in _REAL:  # a tied weight
            return
        if sum(_REAL.values()) + weight.nbytes <= _LIMIT.get():
            _REAL[key] = weight.nbytes
            weakref.finalize(weight.untyped_storage(), _REAL.pop, key, None)
        elif _is_being_built(module, sys._getframe()):
            from inspector.emulation.pretrained import conversions, on_demand

            conversions.install()
            weight.data = placeholders.adopted(weight)
            on_demand.update()


def _is_being_built(module: torch.nn.Module, frame: types.FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "__init__":
        frame = frame.f_back
    return frame is not None and locals_of(frame).get("self") is module
