"""Putting off what only copies or initialises a placeholder, and giving it its values when the CPU
first computes with it.

A function mode looks out for both. It is on only while there is a placeholder, which ends when the
model goes to the GPU.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inspector.emulation import caveats
from inspector.emulation.calls import KernelCall, Operator
from inspector.emulation.pretrained import downloads, placeholders, propagation
from inspector.torch_compat.calls import has_mode, insert_mode, remove_mode
from inspector.torch_compat.compiler import frames_from, locals_of, module_of
from inspector.torch_compat.dispatcher import watching_kernels
from inspector.torch_compat.tensors import overrides_off, tensors_in

# These read a tensor's memory without an operator.
_EXPORTS = frozenset(
    "numpy tolist __array__ __dlpack__ __repr__ __reduce_ex__ share_memory_".split()
)
# Offloading and sharding do these inside a forward, with weights that are on their way to the GPU.
_COPIES = frozenset("to _to_copy copy_ clone contiguous cat _pin_memory".split())
# The functions that cast, copy, pad, join or make room for a weight, under their names in Python.
_CONVERSIONS = frozenset(
    "to cuda type type_as float half bfloat16 double clone __deepcopy__ contiguous reshape flatten "
    "cat concat concatenate stack pad flatten_dense_tensors empty_like new_empty new_zeros".split()
)
_MAX_BUFFER_BYTES = 2**24  # a smaller tensor that a constructor makes could be a table or a mask
_OVERWRITING = frozenset("copy_ zero_ fill_ constant_ normal_ uniform_ kaiming_uniform_".split())


class _Watching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") or propagation.DEPTH.get():
            return func(*args, **kwargs)
        if not (placeholders.any_exist() or downloads.any_offered()):  # until the next `update`
            return func(*args, **kwargs)
        if name in ("empty", "zeros") and _is_in_constructor():
            with propagation.Propagation(weights_above=_MAX_BUFFER_BYTES):
                return func(*args, **kwargs)
        tensors = tensors_in([args, kwargs])
        operands = placeholders.pages_in(tensors)
        if name in _EXPORTS:
            propagation.make_ready(operands, [])
            return func(*args, **kwargs)
        if operands and _can_wait(name, tensors, operands):
            if name in _OVERWRITING and _is_replaced(tensors[0], operands):
                operands[0].discard()
            with propagation.Propagation():
                return _deep_copy(func, *args) if name == "__deepcopy__" else func(*args, **kwargs)
        if not (any(pages.needs_watching for pages in operands) or downloads.are_offered(tensors)):
            return func(*args, **kwargs)
        with watching_kernels(_run_with_values):
            return func(*args, **kwargs)


def _can_wait(name: str, tensors: list[Tensor], operands: list[placeholders.Pages]) -> bool:
    """Whether a call prepares weights. In a forward, the CPU is about to compute with them."""
    if name == "copy_":
        prepares = placeholders.is_placeholder(tensors[-1])
    elif name.endswith("_") and not name.startswith("_"):
        prepares = len(operands) == len(tensors)
    else:
        prepares = name in _CONVERSIONS
    return prepares and not _is_in_forward()


def _is_replaced(target: Tensor, operands: list[placeholders.Pages]) -> bool:
    """Whether an overwriting call leaves nothing of its target's storage."""
    with overrides_off():
        if not placeholders.is_placeholder(target) or operands[0] in operands[1:]:
            return False
        return target.nbytes == target.untyped_storage().nbytes()


def _deep_copy(func: Any, tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Torch would copy the storage, which no operator can put off."""
    if tensor.requires_grad or vars(tensor):
        return func(tensor, memo)
    storage = tensor.untyped_storage()
    if (key := (__name__, storage.data_ptr())) not in memo:  # tied weights stay tied
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        memo[key] = whole.clone().untyped_storage()
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(memo[key], tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_in_constructor() -> bool:
    """Whether a module's `__init__` has called the torch function itself."""
    for frame in frames_from(sys._getframe()):
        is_ours = frame.f_globals.get("__name__", "").startswith("inspector.")
        if not (is_ours or frame.f_code.co_name == "__torch_function__"):
            is_init = frame.f_code.co_name == "__init__"
            return is_init and isinstance(locals_of(frame).get("self"), torch.nn.Module)
    return False


def _run_with_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with overrides_off():
        tensors = tensors_in([args, kwargs])
        operands, are_offered = placeholders.pages_in(tensors), downloads.are_offered(tensors)
        if (operands or are_offered) and propagation.computes_on_cpu(op, args, kwargs):
            call = KernelCall(Operator(op), args, kwargs)
            if are_offered and call.operator.name not in _COPIES and _is_in_forward():
                downloads.fetch(tensors)
            propagation.make_ready(operands, call.writes)
            if any(pages.is_blank for pages in placeholders.pages_in(call.reads)):
                if call.operator.name not in _COPIES and _is_in_forward():
                    caveats.current().note_blank_weights()
            else:  # as in `load_state_dict`
                for pages in placeholders.pages_in(call.writes):
                    pages.is_blank = False
    return op(*args, **kwargs)


def _is_in_forward() -> bool:
    return any(module_of(frame) is not None for frame in frames_from(sys._getframe()))


_MODE = _Watching()


def update() -> None:
    """Switch the mode on or off in this thread, as the placeholders that are alive require."""
    if propagation.DEPTH.get():
        return
    is_needed = downloads.any_on_cpu() or placeholders.any_exist()
    if is_needed != has_mode(_MODE):
        (insert_mode if is_needed else remove_mode)(_MODE)
