"""Attention, which torch either fuses or spells out in matmuls and a softmax."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import Any

from inspector.analysis.estimators.formulas.layers import dropout_mask
from inspector.analysis.estimators.formulas.matmuls import kept_by_matmul, kept_by_product
from inspector.analysis.estimators.formulas.registry import Kept, NotCoveredError, Op, formula
from inspector.analysis.estimators.symbols import Symbol
from inspector.results.sizes import round_up

_Keeping = Generator[Symbol | None, None, Symbol]  # gives what is kept, and returns the result
_EFFICIENT_ROWS = 32  # CUDA's memory-efficient kernel pads its log-sum-exp to a multiple
_ALIGNMENT = 8  # elements: of the flash kernel's heads, and of the rows of the efficient one's mask


@formula("scaled_dot_product_attention")
def scaled_dot_product_attention(
    op: Op,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    attn_mask: Symbol | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    enable_gqa: bool = False,
    **__: Any,
) -> Kept:
    query, key, value = map(op.cast, (query, key, value))
    mask = attn_mask and op.cast(attn_mask)
    return _attend(op, query, key, value, mask, dropout_p, op.result, enable_gqa)


def _attend(
    op: Op,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    mask: Symbol | None,
    dropout_p: float,
    result: Symbol,
    grouped: bool = False,
) -> _Keeping:
    """What attention's kernel keeps. `result` is the output that a fused kernel would have."""
    if mask and mask.dtype == "bool":
        mask = mask.copy(q.dtype)
    kernel = op.attention_kernel if q.on_cuda else _kernel_on_cpu(op, q, k, v, mask, dropout_p)
    if kernel in ("MATH", "MATH_IN_INPUT_DTYPE"):
        dtype = q.wide_dtype if kernel == "MATH" else q.dtype
        q, k, v = q.copy(dtype), k.copy(dtype), v.to(dtype)  # torch scales both factors
        if grouped and k.shape[-3] < q.shape[-3]:
            k, v = (x.new([*x.shape[:-3], q.shape[-3], *x.shape[-2:]]) for x in (k, v))
        return (yield from _unfused(q, k, v, mask, dropout_p, result))
    *groups, rows, _ = q.shape
    if kernel in ("EFFICIENT_ATTENTION", "EFFICIENT_WITH_SEED_ON_HOST"):
        rows = round_up(rows, _EFFICIENT_ROWS)
        mask = mask and _aligned(mask)
        swap = (*range(result.ndim - 3), -2, -3, -1)  # it writes each row's heads together
        result = result.view(result.shape, result.permute(*swap).new().permute(*swap).stride)
        if kernel == "EFFICIENT_ATTENTION" and not dropout_p:
            yield q.new([2], "int64")  # a seed and an offset, which are otherwise on the host
    elif kernel == "FLASH_ATTENTION" and q.on_cuda:
        if q.shape[-1] % _ALIGNMENT:
            q, k, v = (x.new([*x.shape[:-1], round_up(x.shape[-1], _ALIGNMENT)]) for x in (q, k, v))
            padded = q.new()  # the result is a slice of it
            result = dataclasses.replace(padded, shape=result.shape, storage=result.storage)
        yield q.new([3], "int64")  # the generator's state, even without dropout
    elif kernel == "CUDNN_ATTENTION":
        yield q.new([2], "int64")  # a seed and an offset
    elif kernel != "FLASH_ATTENTION":
        raise NotCoveredError
    yield from (q, k, v, mask, result, q.new([*groups, rows], q.wide_dtype))
    return result


def _aligned(mask: Symbol) -> Symbol:
    """The mask that the efficient kernel broadcasts: a padded copy, unless it is aligned."""
    *outer, last = mask.stride
    if last == 1 and not any(step % _ALIGNMENT for step in outer):
        return mask
    return mask.new([*mask.shape[:-1], round_up(mask.shape[-1] + 1, _ALIGNMENT)])


def _unfused(
    q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None, dropout_p: float, result: Symbol
) -> _Keeping:
    yield from kept_by_matmul(q, k.transposed())
    weights = q.new([*result.shape[:-1], k.shape[-2]]).needing_grad(q, k, mask)
    weights = yield from _softmax_and_dropout(weights, dropout_p)
    yield from kept_by_matmul(weights, v)
    return result.new()


def _kernel_on_cpu(
    op: Op, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None, dropout_p: float
) -> str:
    fuses = (
        all(x.ndim == 4 and x.shape[0] == q.shape[0] and x.stride[-1] == 1 for x in (q, k, v))
        and q.shape[-1] == v.shape[-1]
        and (not mask or (mask.ndim in (2, 4) and not mask.requires_grad))
        and not dropout_p
    )
    return "FLASH_ATTENTION" if fuses and "FLASH_ATTENTION" in op.attention_backends else "MATH"


def _softmax_and_dropout(weights: Symbol, dropout_p: float) -> _Keeping:
    if weights.requires_grad:
        yield weights
        yield dropout_mask(weights) if dropout_p else None
    return weights.new() if dropout_p else weights


def _for_each_head(padding: Symbol, heads: int, dtype: str) -> Symbol:
    """A mask of the keys for each head: a view if that will do, or else a copy."""
    padding = padding.copy(dtype) if padding.dtype == "bool" else padding
    (batch, keys), (outer, inner) = padding.shape, padding.stride
    return padding.view((batch, heads, 1, keys), (outer, 0, keys * inner, inner)).merged(0, 2)


@formula("multi_head_attention_forward")
def multi_head_attention(
    op: Op,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    width: int,
    heads: int,
    in_weight: Symbol,
    in_bias: Symbol | None,
    bias_k: Symbol | None,
    bias_v: Symbol | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Symbol,
    out_bias: Symbol | None,
    *,
    training: bool,
    need_weights: bool,
    key_padding_mask: Symbol | None,
    attn_mask: Symbol | None,
    is_causal: bool,
    **options: Any,
) -> Kept:
    unusual = ("use_separate_proj_weight", "static_k", "static_v")
    if query.ndim != 3 or bias_k or add_zero_attn or any(map(options.get, unusual)):
        raise NotCoveredError
    rows, batch, _ = query.shape
    dropout_p *= training

    # Inputs that are one tensor share a projection, and then its storage.
    inputs = [[query], [key], [value]]
    if key is value:
        inputs = [[query] * 3] if query is key else [[query], [key] * 2]
    projected = []
    for group in inputs:
        source = op.cast(group[0])
        weight = op.cast(in_weight.view((len(group) * width, width), in_weight.stride))
        yield from kept_by_matmul(source, weight.transposed())
        packed = source.new([len(group), *source.shape]).needing_grad(source, in_weight, in_bias)
        shape = (batch, heads, source.shape[0], width // heads)
        projected += [packed.view(shape, (width, width // heads, batch * width, 1))] * len(group)
    q, k, v = projected

    if need_weights:
        yield op.tensor(1.0) if q.requires_grad else None  # the scale
        yield from kept_by_product(q.copy(), k)
        dtype = q.wide_dtype if op.autocast and q.on_cuda else q.dtype  # of the softmax
        weights = q.new([batch, heads, rows, k.shape[2]], dtype).needing_grad(q, k, attn_mask)
        weights = yield from _softmax_and_dropout(weights, dropout_p)
        yield from kept_by_product(weights.to(v.dtype), v)
        attended = q.new()
    else:
        mask = attn_mask if key_padding_mask or not is_causal else None
        if key_padding_mask and mask:
            mask = q.new([batch, heads, rows, k.shape[2]]).needing_grad(mask, key_padding_mask)
        elif key_padding_mask:
            mask = _for_each_head(key_padding_mask, heads, query.dtype)
        elif mask and mask.ndim == 3:
            mask = mask.view((1, *mask.shape), (mask.shape[0] * mask.stride[0], *mask.stride))
        attended = yield from _attend(op, q, k, v, mask and op.cast(mask), dropout_p, q.copy())
    joined = attended.permute(2, 0, 1, 3).contiguous().needing_grad(q, k, v)
    yield from kept_by_product(joined, op.cast(out_weight))
