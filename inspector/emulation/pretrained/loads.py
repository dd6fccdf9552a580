"""One call of a library's `from_pretrained`, which the steps of its loader share."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from inspector.emulation.pretrained import conversions, on_demand
from inspector.patching import Function
from inspector.results.errors import InspectorError


@dataclasses.dataclass
class PretrainedLoad:
    name: str = ""
    files: list[str] = dataclasses.field(default_factory=list)  # if all are on this machine
    stored_dtype: torch.dtype | None = None
    tensors: dict[str, torch.Tensor] | None = None  # if a quantizer has hidden their shapes

    @property
    def lacks_files(self) -> bool:
        return bool(self.name) and not self.files

    def refuse(self, reason: str, remedy: str) -> InspectorError:
        return InspectorError(f"Cannot load {self.name} without its weights: {reason}. {remedy}.")

    def refuse_disk(self) -> InspectorError:
        return self.refuse(
            "the device_map puts some on the disk, as 'auto' does with what fits neither on the "
            "GPU nor in this machine's RAM",
            "Choose a larger GPU, or pass max_memory with the RAM of the machine that you will use",
        )


CURRENT: contextvars.ContextVar[PretrainedLoad | None]
CURRENT = contextvars.ContextVar("load", default=None)


@contextlib.contextmanager
def loading(load: PretrainedLoad | None) -> Iterator[None]:
    """Without a load, the library's steps run as they are."""
    conversions.install()
    token = CURRENT.set(load)
    try:
        yield
    finally:
        CURRENT.reset(token)
        on_demand.update()


def during_load(handler: Function) -> Function:
    """The handler gets the load, and the arguments by name. An adapter is read as usual."""

    def call(original: Function, /, *args: Any, **options: Any) -> Any:
        if not (load := CURRENT.get()):
            return original(*args, **options)
        bound = inspect.signature(original).bind(*args, **options)
        return handler(load, bound.arguments, lambda: original(*bound.args, **bound.kwargs))

    return call


@functools.cache
def tell(text: str) -> None:
    print(f"inspector: {text}", file=sys.stderr)
