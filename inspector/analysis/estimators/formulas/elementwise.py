"""Arithmetic, activations, reductions and indexing."""

from __future__ import annotations

from typing import Any

from inspector.analysis.estimators.formulas.registry import Kept, NotCoveredError, Op, formula
from inspector.analysis.estimators.symbols import Symbol


@formula(
    "add radd iadd sub rsub isub neg sum mean cumsum clone copy contiguous to type type_as float "
    "half bfloat16 double autocast view view_as reshape reshape_as flatten unflatten transpose t T "
    "mT permute movedim swapaxes squeeze unsqueeze expand expand_as broadcast_to narrow select "
    "split split_with_sizes chunk unbind cat concat stack repeat tile roll flip tril triu unfold "
    "pixel_shuffle as_strided view_as_real view_as_complex"
)
def linear_map(op: Op, *_: Any, **__: Any) -> Kept:
    """Nothing is kept, since the derivative is a constant."""
    return ()


@formula("relu sigmoid tanh exp expm1 sqrt rsqrt reciprocal softmax log_softmax")
def from_result(op: Op, *_: Any, **__: Any) -> Kept:
    yield op.result


@formula(
    "gelu silu mish hardswish hardsigmoid hardtanh relu6 softplus glu abs erf sin cos log log1p "
    "square var"
)
def from_input(op: Op, input: Symbol, *_: Any, **__: Any) -> Kept:
    yield op.original(op.lifted(input))


@formula("leaky_relu elu selu celu")
def from_either(op: Op, input: Symbol, *_: Any, **__: Any) -> Kept:
    yield op.result if op.in_place else input


@formula("norm linalg_vector_norm")
def vector_norm(op: Op, input: Symbol, *_: Any, **__: Any) -> Kept:
    """Input and result. CUDA's autocast widens the kernel's result, and not the input."""
    return input if input.on_cuda else op.lifted(input), op.result


@formula("std logsumexp amax amin")
def from_both(op: Op, input: Symbol, *_: Any, **__: Any) -> Kept:
    return op.lifted(input), op.result


@formula("clamp clip clamp_min clamp_max maximum minimum")
def from_operands(op: Op, *args: Any, **kwargs: Any) -> Kept:
    return [op.original(each) for each in (*args, *kwargs.values()) if isinstance(each, Symbol)]


@formula("prelu")
def prelu(op: Op, input: Symbol, weight: Symbol) -> Kept:
    return op.cast(input), op.cast(weight)


@formula("mul rmul imul multiply")
def mul(op: Op, input: Symbol | float, other: Symbol | float) -> Kept:
    left, right = op.tensor(input), op.tensor(other)
    yield right if left.requires_grad else None
    yield op.original(left) if right.requires_grad else None


@formula("div idiv truediv itruediv divide true_divide")
def quotient(op: Op, input: Symbol | float, other: Symbol | float, **_: Any) -> Kept:
    divisor = op.tensor(other)
    yield divisor
    yield op.original(op.tensor(input)) if divisor.requires_grad else None


@formula("rdiv rtruediv")
def number_over_tensor(op: Op, input: Symbol, other: float) -> Kept:
    """The reciprocal and the number, since torch computes it as their product."""
    return op.lifted(input).copy(), op.tensor(other)


@formula("pow ipow")
def power(op: Op, input: Symbol | float, exponent: Symbol | float) -> Kept:
    yield op.original(op.lifted(input)) if isinstance(input, Symbol) else None
    if isinstance(exponent, Symbol):
        yield from (op.lifted(exponent), op.result)


@formula("masked_fill")
def masked_fill(op: Op, input: Symbol, mask: Symbol, value: Any) -> Kept:
    yield mask


@formula("where")
def where(op: Op, *args: Any, **kwargs: Any) -> Kept:
    return [a for a in (*args, *kwargs.values()) if isinstance(a, Symbol) and a.dtype == "bool"]


@formula("index_select")
def index_select(op: Op, input: Symbol, dim: int, index: Symbol) -> Kept:
    yield index


@formula("gather")
def gather(op: Op, input: Symbol, dim: int, index: Symbol, **_: Any) -> Kept:
    return input, index


@formula("getitem setitem")
def indexing(op: Op, input: Symbol, key: Any, *_: Any) -> Kept:
    for index in key if isinstance(key, list) else [key]:
        if isinstance(index, list):
            raise NotCoveredError
        if isinstance(index, Symbol) and (index.ndim or index.dtype == "bool"):
            yield index
