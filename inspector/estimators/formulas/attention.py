"""Attention, which torch either fuses or spells out in products and a softmax."""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import Any

from inspector.estimators.formulas.layers import dropout_mask
from inspector.estimators.formulas.products import kept_by_matmul, kept_by_product
from inspector.estimators.formulas.registry import Kept, NotCoveredError, Op, formula
from inspector.estimators.symbols import HALVES, Symbol

_Keeping = Generator[Symbol | None, None, Symbol]  # gives what is kept, and returns the result
_EFFICIENT_ROWS = 32  # CUDA's memory-efficient kernel pads its log-sum-exp to a multiple


@formula("scaled_dot_product_attention")
def scaled_dot_product_attention(
    op: Op,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    attn_mask: Symbol | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> Kept:
    query, key, value = map(op.cast, (query, key, value))
    return _attend(op, query, key, value, attn_mask and op.cast(attn_mask), dropout_p, op.result)


def _attend(
    op: Op, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None, dropout_p: float, result: Symbol
) -> _Keeping:
    """`result` is the output that a fused kernel would have."""
    if mask and mask.dtype == "bool":
        mask = mask.new(dtype=q.dtype)
    if kernel := _fused_kernel(op, q, k, v, mask, dropout_p):
        *groups, rows = q.shape[:-1]
        if kernel == "EFFICIENT_ATTENTION":
            rows = math.ceil(rows / _EFFICIENT_ROWS) * _EFFICIENT_ROWS
        yield from (q, k, v, mask, result, q.new([*groups, rows], q.wide_dtype))
        return result
    # Torch scales both factors, and computes in the wide dtype.
    q, k, v = q.copy(q.wide_dtype), k.copy(q.wide_dtype), v.to(q.wide_dtype)
    if q.ndim > 2 and k.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (x.new([*x.shape[:-3], q.shape[-3], *x.shape[-2:]]) for x in (k, v))
    yield from kept_by_matmul(q, k.transposed())
    weights = q.new([*result.shape[:-1], k.shape[-2]]).needing_grad(q, k, mask)
    weights = yield from _softmax_and_dropout(weights, dropout_p)
    yield from kept_by_matmul(weights, v)
    return result.new()


def _fused_kernel(
    op: Op, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None, dropout_p: float
) -> str | None:
    if not all(x.ndim == 4 and x.shape[0] == q.shape[0] and x.stride[-1] == 1 for x in (q, k, v)):
        return None
    same_width = q.shape[-1] == v.shape[-1]
    if q.on_cuda:
        usable = {
            "FLASH_ATTENTION": q.dtype in HALVES and same_width and not mask,
            "EFFICIENT_ATTENTION": q.dtype != "float64" and q.shape[1] == k.shape[1],
        }
    else:
        plain_mask = not mask or (mask.ndim in (2, 4) and not mask.requires_grad)
        usable = {"FLASH_ATTENTION": same_width and plain_mask and not dropout_p}
    return next((name for name in usable if usable[name] and name in op.attention_backends), None)


def _softmax_and_dropout(weights: Symbol, dropout_p: float) -> _Keeping:
    if weights.requires_grad:
        yield weights
        yield dropout_mask(weights) if dropout_p else None
    return weights.new() if dropout_p else weights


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
        weights = q.new([batch, heads, rows, k.shape[2]]).needing_grad(q, k)
        weights = yield from _softmax_and_dropout(weights, dropout_p)
        yield from kept_by_product(weights, v)
        attended = q.new()
    else:
        mask = attn_mask if key_padding_mask or not is_causal else None
        if key_padding_mask:
            mask = q.new([batch, heads, rows if mask else 1, k.shape[2]]).needing_grad()
        elif mask and mask.ndim == 3:
            mask = mask.view((1, *mask.shape), (0, *mask.stride))
        attended = yield from _attend(op, q, k, v, mask and op.cast(mask), dropout_p, q.copy())
    joined = attended.permute(2, 0, 1, 3).contiguous().needing_grad(q, k, v)
    yield from kept_by_product(joined, op.cast(out_weight))
