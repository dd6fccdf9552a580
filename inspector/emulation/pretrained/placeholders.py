"""Large weights on the CPU that take no RAM: pages that are never written, and read as zeros.

They are plain tensors, so a library treats them as it does any weight. Converting or copying one
would write every page of the result, and under `Propagation` that gives another placeholder.
"""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from inspector.emulation.calls import KernelCall, Operator, is_dense, results_of
from inspector.torch_compat.dispatcher import TorchDispatchMode, unobserved
from inspector.torch_compat.tensors import has_storage, overrides_off, tensors_in

SMALL_BYTES = 2**16
# Without it Linux refuses to map, or to fork a DataLoader's worker with, more than it has RAM for.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)

_ADDRESSES: set[int] = set()


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A placeholder, unless it is small."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes <= SMALL_BYTES:
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    _ADDRESSES.add(storage.data_ptr())
    weakref.finalize(pages, _ADDRESSES.discard, storage.data_ptr())
    with unobserved():
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(tuple(shape))


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A placeholder with the strides that `empty_like` would give."""
    layout = torch.empty_like(tensor, device="meta")
    with unobserved():
        return zeros(layout.shape, dtype).as_strided_(layout.shape, layout.stride())


def is_placeholder(tensor: Tensor) -> bool:
    """Whether a tensor is a placeholder, or a view of one."""
    with overrides_off():
        return (
            type(tensor) in (Tensor, Parameter)
            and tensor.is_cpu
            and is_dense(tensor)
            and has_storage(tensor)
            and tensor.untyped_storage().data_ptr() in _ADDRESSES
        )


def are_in(owner: torch.nn.Module | Tensor) -> bool:
    if not _ADDRESSES:
        return False
    return any(map(is_placeholder, [owner] if isinstance(owner, Tensor) else owner.parameters()))


class Propagation(TorchDispatchMode):
    """What the CPU would compute from a placeholder is zeros, and nothing is written to one."""

    def __init__(self, *, makes_weights: bool = False) -> None:
        """With `makes_weights`, a new and empty tensor of floats is a placeholder too."""
        super().__init__()
        self._makes_weights = makes_weights

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._makes_weights and func is torch.ops.aten.empty.memory_format:
            empty = func(*args, **kwargs | {"device": "meta"})
            if _stays_on_cpu(kwargs) and empty.is_floating_point():
                return _zeros_like(empty, empty.dtype)
        operands = tensors_in([args, kwargs])
        if not any(map(is_placeholder, operands)):
            return func(*args, **kwargs)
        with self:  # under inference_mode, `to` and `contiguous` arrive whole
            result = func.decompose(*args, **kwargs) if func in _COMPOSITES else NotImplemented
        if result is NotImplemented:
            with overrides_off():
                result = _without_values(func, args, kwargs, operands)
        return func(*args, **kwargs) if result is NotImplemented else result


_COMPOSITES = {
    getattr(packet, overload)
    for packet in (torch.ops.aten.to, torch.ops.aten.contiguous)
    for overload in packet.overloads()
}


def _without_values(func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
    """The result of a call on placeholders, or NotImplemented if it has to run as it is."""
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return NotImplemented
    if not _stays_on_cpu(kwargs):
        return (
            _moved(args[0], kwargs) if func is torch.ops.aten._to_copy.default else NotImplemented
        )
    if not all(tensor.is_cpu for tensor in operands):
        return NotImplemented
    if writes := KernelCall(Operator(func), args, kwargs).writes:
        return writes[0] if len(writes) == 1 and is_placeholder(writes[0]) else NotImplemented
    on_meta = {name: "meta" if name == "device" else _to_meta(v) for name, v in kwargs.items()}
    try:
        result = func(*map(_to_meta, args), **on_meta)
    except RuntimeError:  # it needs values, or will fail on the CPU too
        return NotImplemented
    results = [_zeros_like(r, r.dtype) if isinstance(r, Tensor) else r for r in results_of(result)]
    return type(result)(results) if type(result) in (tuple, list) else results[0]


def _moved(source: Tensor, options: dict[str, Any]) -> Tensor:
    # Torch converts on the CPU, in a temporary tensor, unless the copy is non-blocking.
    dtype = source.dtype if options.get("non_blocking") else options.get("dtype") or source.dtype
    # The emulated GPU keeps a copy of what comes from the host, but not of a parameter.
    weight = Parameter(_zeros_like(source, dtype), requires_grad=False)
    return torch.ops.aten._to_copy.default(weight, **options)


def _stays_on_cpu(options: dict[str, Any]) -> bool:
    return torch.device(options.get("device") or "cpu").type == "cpu"


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return list(map(_to_meta, value)) if type(value) in (list, tuple) else value
