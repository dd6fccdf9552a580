"""Keeping a checkpoint's inputs in pinned host memory.

No `record_stream` is used, because it makes the time of a free depend on how far the GPU is behind
Python. An input is held until its block has run, and the block's stream then waits for the copy.
Each block of device memory is thus allocated and freed on one stream, at a fixed point of the step.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from inspector.emulation import caveats
from inspector.results.errors import InspectorError
from inspector.torch_compat.tensors import is_fake, version_of

# By input, for as long as a checkpoint needs the copy. What many blocks take is copied once.
_COPIES = WeakIdKeyDictionary()
_copy_stream = functools.cache(torch.cuda.Stream)


class _HostCopy:
    __slots__ = ("__weakref__", "_device", "_host", "_needs_grad", "_original", "done", "version")

    def __init__(self, tensor: Tensor) -> None:
        self._original, self.version = weakref.ref(tensor), version_of(tensor)
        self._device, self._needs_grad = tensor.device, tensor.requires_grad
        self._host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        stream = _copy_stream(tensor.device)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream), caveats.ignored():  # no code reads these values
            self._host.copy_(tensor.detach(), non_blocking=True)
        self.done = stream.record_event()

    def __copy__(self) -> _HostCopy:
        return self  # a checkpoint copies the objects among its arguments

    def tensor(self) -> Tensor:
        original = self._original()
        if original is not None and version_of(original) == self.version:
            return original
        torch.cuda.current_stream(self._device).wait_event(self.done)
        return self._host.to(self._device, non_blocking=True).requires_grad_(self._needs_grad)


@contextlib.contextmanager
def offloading(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]]:
    """A call to checkpoint instead of this one, which does not refer to the large inputs."""
    if torch.compiler.is_compiling() or not (moved := movable((*args, *kwargs.values()))):
        yield forward, args, kwargs
        return
    copies = {id(tensor): _copy_of(tensor) for tensor in moved}
    try:
        yield (
            functools.partial(_with_tensors, forward),
            # From the empty tensor, checkpoint learns whose random generator to restore.
            (moved[0].new_empty(0), *(copies.get(id(value), value) for value in args)),
            {name: copies.get(id(value), value) for name, value in kwargs.items()},
        )
    finally:
        for tensor in moved:
            torch.cuda.current_stream(tensor.device).wait_event(copies[id(tensor)].done)
    if any(version_of(tensor) != copies[id(tensor)].version for tensor in moved):
        raise InspectorError(
            "A checkpointed module changed its input in place, so it cannot be run again in "
            "backward. Make that call out of place, or checkpoint another module."
        )


def movable(arguments: tuple[Any, ...]) -> list[Tensor]:
    """The arguments to offload: any with a history, and the first, which may be frozen."""
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    return [each for each in tensors if (each.grad_fn or each is tensors[0]) and _can_move(each)]


def _can_move(tensor: Tensor) -> bool:
    """Whether a tensor fills its storage, so that it frees it and comes back the same."""
    is_plain = type(tensor) is Tensor or is_fake(tensor)
    if not is_plain or not tensor.is_cuda or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or not tensor.numel() or (tensor.is_leaf and tensor.requires_grad):
        return False
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != extent:
            return False
        extent *= size
    return extent * tensor.element_size() == tensor.untyped_storage().nbytes()


def _copy_of(tensor: Tensor) -> _HostCopy:
    known: _HostCopy | None = _COPIES[tensor]() if tensor in _COPIES else None
    if known is None or known.version != version_of(tensor):
        _COPIES[tensor] = weakref.ref(known := _HostCopy(tensor))
    return known


def _with_tensors(forward: Callable[..., Any], _: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    copies = {id(each): each for each in (*args, *kwargs.values()) if isinstance(each, _HostCopy)}
    tensors = {key: copy.tensor() for key, copy in copies.items()}
    return forward(
        *(tensors.get(id(value), value) for value in args),
        **{name: tensors.get(id(value), value) for name, value in kwargs.items()},
    )
