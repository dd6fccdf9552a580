"""The values and sizes that sparse kernels give.

They write through pointers, often to a tensor of zeros, which would otherwise pass for the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.emulation.calls import KernelCall, Operator, SparseParts, is_dense
from inspector.emulation.decisions import Read
from inspector.emulation.values import contents as store
from inspector.emulation.values.contents import TensorValues
from inspector.emulation.values.supplied import ValueOrigin
from inspector.emulation.values.writing import OutputValueTracker
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.tensors import mapped, tensors_in

_PRODUCTS = frozenset({"_sparse_sparse_matmul", "mm", "addmm"})
_CONVERSIONS = frozenset(f"_to_sparse_{layout}" for layout in ("csr", "csc", "bsr", "bsc"))
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
# The rest work on a sparse tensor's parts with dense kernels, which are followed as they are.
KERNELS = (
    _PRODUCTS
    | _CONVERSIONS
    | frozenset(
        "addmm_ bmm baddbmm mv addmv _to_dense add add_ index_select sparse_sampled_addmm "
        "_sparse_softmax _sparse_log_softmax".split()
    )
)
_BYTES_PER_PRODUCT = 32  # on the CPU, if no two products fall on the same place


def counts_its_result(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the kernel finds out on the device how many entries its sparse result has."""
    operands = tensors_in(args)
    if "out" in kwargs or not all(each.is_cuda for each in operands):
        return False
    if operator.name == "index_select":
        return True
    is_merged = operator.name == "add" and operands[0].layout is torch.sparse_csr
    return (is_merged or operator.name in _PRODUCTS) and not any(map(is_dense, operands))


def run_following(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
) -> Any:
    """Run a kernel whose result's size does not depend on values."""
    with unobserved():
        call = KernelCall(operator, *mapped(Tensor, _in_parts, (args, kwargs)))
    writing = OutputValueTracker(call)
    result = run()
    if is_dense(result):
        new = call.new_outputs(result)
        writing.finish([*call.writes, *new.values()], list(new))
    elif operator.name in _CONVERSIONS:
        if not args[0].is_sparse and (args[0].layout in _BY_ROWS) != (result.layout in _BY_ROWS):
            with unobserved():
                parts = SparseParts.of(result).tensors
            writing.finish(parts, list(range(len(parts))))
    elif operator.name not in ("add", "add_"):
        with unobserved():
            store.forget(SparseParts.of(result).tensors[-1])
    return result


def counted_result(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """A result with as many entries as the CPU's, or None if that cannot be computed."""
    origins = {False: [ValueOrigin.DATA], True: [ValueOrigin.DATA]}  # of values, and of indices

    def read(part: Tensor, is_index: bool) -> Tensor:
        view = TensorValues.of(part, store.contents_of(part))
        values = view.values()
        if part.numel():
            origins[is_index].append(view.origin)
        return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values

    def on_cpu(tensor: Tensor) -> Tensor:
        if is_dense(tensor):
            return read(tensor, True)
        parts = SparseParts.of(tensor)
        *indices, values = parts.tensors
        return parts.joined([*(read(each, True) for each in indices), read(values, False)])

    first = tensors_in(args)[0]
    with unobserved():
        try:
            operands = mapped(Tensor, on_cpu, args)
            if operator.name in _PRODUCTS and not max(origins[True]):
                store.check_room(_BYTES_PER_PRODUCT * _count_products(*operands[-2:]))
            twin = None if max(origins[True]) else operator.op(*operands, **kwargs)
        except (IndexError, MemoryError, NotImplementedError):
            twin = None
        if twin is not None:
            expected = SparseParts.of(twin)
            *indices, values = expected.tensors
            made = [torch.empty_like(each, device=first.device) for each in indices]
            made.append(torch.empty(values.shape, dtype=first.dtype, device=first.device))
            known = len(indices) + (not max(origins[False]))
            for part, true in zip(made[:known], expected.tensors, strict=False):
                store.remember_values(part, true)
            return expected.joined(made)
    caveats.current().note_supplied(Read.COUNT, max(origins[True]) or ValueOrigin.LOST)
    return None


def _in_parts(tensor: Tensor) -> Tensor | SparseParts:
    return tensor if is_dense(tensor) else SparseParts.of(tensor)


def _count_products(left: Tensor, right: Tensor) -> int:
    columns, rows = (
        SparseParts.of(each.to_sparse_coo()).tensors[0][dim].bincount(minlength=each.shape[dim])
        for each, dim in ((left, 1), (right, 0))
    )
    return int(columns @ rows) if len(columns) == len(rows) else 0
