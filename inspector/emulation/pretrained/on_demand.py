"""Giving a placeholder its values when the CPU first computes with it.

A function mode looks out for that. It is on only while some placeholder is pending or blank, which
ends when the model goes to the GPU.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from inspector.emulation import caveats
from inspector.emulation.calls import KernelCall, Operator
from inspector.emulation.pretrained import placeholders, propagation
from inspector.torch_compat.calls import has_mode, insert_mode, remove_mode
from inspector.torch_compat.compiler import frames_from, module_of
from inspector.torch_compat.dispatcher import watching_kernels
from inspector.torch_compat.tensors import overrides_off, tensors_in

# These read a tensor's memory without an operator.
_EXPORTS = frozenset(
    "numpy tolist __array__ __dlpack__ __repr__ __reduce_ex__ share_memory_".split()
)
# Offloading and sharding do these inside a forward, with weights that are on their way to the GPU.
_COPIES = frozenset("to _to_copy copy_ clone contiguous cat _pin_memory".split())


class _Watching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") or propagation.DEPTH.get():
            return func(*args, **kwargs)
        operands = placeholders.pages_in(tensors_in([args, kwargs]))
        if not any(pages.needs_watching for pages in operands):
            return func(*args, **kwargs)
        if name in _EXPORTS:
            propagation.make_ready(operands, [])
            return func(*args, **kwargs)
        with watching_kernels(_run_with_values):
            return func(*args, **kwargs)


def _run_with_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with overrides_off():
        operands = placeholders.pages_in(tensors_in([args, kwargs]))
        if operands and propagation.computes_on_cpu(op, args, kwargs):
            call = KernelCall(Operator(op), args, kwargs)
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
    is_needed = placeholders.any_need_watching()
    if is_needed != has_mode(_MODE):
        (insert_mode if is_needed else remove_mode)(_MODE)
