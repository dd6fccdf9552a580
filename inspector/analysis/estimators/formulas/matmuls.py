"""Matmuls. The gradient of each factor reads the other one."""

from __future__ import annotations

from typing import Any

import numpy

from inspector.analysis.estimators.formulas.registry import Kept, NotCoveredError, Op, formula
from inspector.analysis.estimators.symbols import Symbol


def kept_by_product(left: Symbol, right: Symbol) -> Kept:
    yield right if left.requires_grad else None
    yield left if right.requires_grad else None


def kept_by_matmul(left: Symbol, right: Symbol) -> Kept:
    """The factors as reshaped for `mm` or `bmm`, which copies those with unfit strides."""
    if max(left.ndim, right.ndim) <= 2:
        return kept_by_product(left, right)
    stack, matrix = (left, right) if left.ndim >= right.ndim else (right.transposed(), left)
    rows_join = left.ndim != 2 and stack.can_merge(0, stack.ndim - 1)
    if matrix.ndim <= 2 and (matrix.requires_grad or rows_join):
        return kept_by_product(stack.merged(0, stack.ndim - 1), matrix)
    if left.ndim == right.ndim == 3 and left.shape[0] != right.shape[0]:
        if left.shape[0] == 1 and left.requires_grad:
            return kept_by_matmul(left.view(left.shape[1:], left.stride[1:]), right)
        if right.shape[0] == 1 and right.requires_grad:
            return kept_by_matmul(left, right.view(right.shape[1:], right.stride[1:]))
    batch = numpy.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (x.expand((*batch, *x.shape[-2:])).merged(0, len(batch)) for x in (left, right))
    return kept_by_product(left, right)


@formula("matmul")
def matmul(op: Op, input: Symbol, other: Symbol) -> Kept:
    return kept_by_matmul(op.cast(input), op.cast(other))


@formula("linear")
def linear(op: Op, input: Symbol, weight: Symbol, bias: Symbol | None = None) -> Kept:
    return kept_by_matmul(op.cast(input), op.cast(weight).transposed())


@formula("mm bmm")
def bmm(op: Op, input: Symbol, mat2: Symbol) -> Kept:
    return kept_by_product(op.cast(input), op.cast(mat2))


@formula("addmm baddbmm")
def addmm(op: Op, input: Symbol, *args: Symbol, **kwargs: Any) -> Kept:
    names = ("mat1", "mat2", "batch1", "batch2")
    left, right = [*args, *(kwargs[name] for name in names if name in kwargs)][:2]
    return kept_by_product(op.cast(left), op.cast(right))


@formula("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(op: Op, input: Symbol, weight: Symbol, *args: Any, **kwargs: Any) -> Kept:
    """Both factors are kept if either gradient is needed, since one backward serves both."""
    if "same" in (*args, *kwargs.values()) and any(n % 2 == 0 for n in weight.shape[2:]):
        raise NotCoveredError  # an uneven padding may copy the input
    return op.cast(input), op.cast(weight)
