"""Dropout, norms, pools, embeddings and losses."""

from __future__ import annotations

import math
from typing import Any

from inspector.analysis.estimators.formulas.registry import Kept, NotCoveredError, Op, formula
from inspector.analysis.estimators.symbols import Symbol


def dropout_mask(input: Symbol, in_place: bool = False) -> Symbol:
    """Dropout's mask: one byte an element in CUDA's fused kernel, or else the scaled noise."""
    return input.new(dtype="bool" if input.on_cuda and not in_place else None)


@formula("dropout")
def dropout(op: Op, input: Symbol, p: float = 0.5, *args: Any, **kwargs: Any) -> Kept:
    if p and next(iter(args), kwargs.get("training", kwargs.get("train", True))):
        yield input.new(()) if p == 1 else dropout_mask(input, op.in_place)


@formula("native_dropout")
def native_dropout(op: Op, input: Symbol, p: float, train: bool | None) -> Kept:
    yield input.new(dtype="bool")


@formula("dropout2d")
def channel_dropout(op: Op, input: Symbol, p: float, training: bool, inplace: bool) -> Kept:
    if p and training:
        yield input.new(input.shape[:2])


def _statistics(input: Symbol, weight: Symbol | None, count: int) -> Kept:
    """The mean and the inverse deviation of each group."""
    dtype = input.wide_dtype if input.on_cuda else (weight or input).dtype
    return input.new([count], dtype), input.new([count], dtype)


def _lifted(op: Op, weight: Symbol | None) -> Symbol | None:
    return weight and op.lifted(weight)


def _is_channels_last(input: Symbol) -> bool:
    return input.ndim > 3 and input.permute(0, *range(2, input.ndim), 1).is_contiguous


@formula("layer_norm")
def layer_norm(
    op: Op,
    input: Symbol,
    normalized_shape: list[int],
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    *_: Any,
    **__: Any,
) -> Kept:
    input, weight, bias = op.lifted(input), _lifted(op, weight), _lifted(op, bias)
    rows = math.prod(input.shape[: -len(normalized_shape)])
    return input, weight, bias, *_statistics(input, weight, rows)


@formula("group_norm")
def group_norm(
    op: Op, input: Symbol, num_groups: int, weight: Symbol | None = None, *_: Any, **__: Any
) -> Kept:
    input, weight = op.lifted(input), _lifted(op, weight)
    yield input if _is_channels_last(input) and not input.on_cuda else input.contiguous()
    yield weight
    groups = input.shape[0] * num_groups
    yield from (input.new([groups], (weight or input).dtype) for _ in range(2))


@formula("batch_norm")
def batch_norm(
    op: Op,
    input: Symbol,
    running_mean: Symbol | None,
    running_var: Symbol | None,
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    training: bool = False,
    **_: Any,
) -> Kept:
    uses_cudnn = input.on_cuda and _suits_cudnn(input, weight, bias)
    yield input.contiguous() if uses_cudnn and not _is_channels_last(input) else input
    yield from (weight, running_mean, running_var)
    if training or (input.on_cuda and not uses_cudnn):
        yield from _statistics(input, weight or running_mean, input.shape[1])


def _suits_cudnn(input: Symbol, weight: Symbol | None, bias: Symbol | None) -> bool:
    is_wide = weight is not None and weight.dtype == input.wide_dtype
    return is_wide and bias is not None and input.ndim > 2 and input.dtype != "bfloat16"


@formula("rms_norm")
def rms_norm(
    op: Op, input: Symbol, normalized_shape: list[int], weight: Symbol | None = None, eps: Any = 0
) -> Kept:
    inverse_root = input.new(input.shape[: -len(normalized_shape)], input.wide_dtype)
    if input.on_cuda:
        input, weight = op.lifted(input), _lifted(op, weight)
        has_usual_order = input.is_contiguous or not _is_channels_last(input)
        if has_usual_order and (weight or input).dtype == input.dtype:
            yield from (input, weight, inverse_root)
            return
    # Without that kernel it is x * rsqrt(mean(x²) + eps) * weight, in the wide dtype.
    if input.requires_grad:
        yield from (input.to(input.wide_dtype), inverse_root, weight)
    if weight and weight.requires_grad:
        yield input.copy(input.wide_dtype)


@formula(
    "max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
)
def max_pool(op: Op, input: Symbol, *_: Any, **__: Any) -> Kept:
    return op.lifted(input), op.result.new(dtype="int64")


@formula("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(op: Op, input: Symbol, *_: Any, **__: Any) -> Kept:
    """The input is kept, since backward is handed it for its shape."""
    yield op.lifted(input)


@formula("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def adaptive_average_pool(op: Op, input: Symbol, output_size: Any) -> Kept:
    sides = output_size if isinstance(output_size, list) else [output_size]
    if set(sides) != {1}:  # else it is a mean
        yield op.lifted(input)


@formula("pad")
def pad(op: Op, input: Symbol, pad: list[int], mode: str = "constant", value: Any = None) -> Kept:
    yield op.lifted(input) if mode in ("reflect", "replicate") else None


@formula("interpolate")
def interpolate(op: Op, input: Symbol, *_: Any, mode: str = "nearest", **__: Any) -> Kept:
    if mode == "area":
        raise NotCoveredError
    return ()


@formula("embedding")
def embedding(op: Op, input: Symbol, weight: Symbol, max_norm: Any = None, **_: Any) -> Kept:
    yield input if max_norm is None else input.contiguous()


@formula("cross_entropy")
def cross_entropy(
    op: Op,
    input: Symbol,
    target: Symbol,
    weight: Symbol | None = None,
    label_smoothing: float = 0.0,
    **_: Any,
) -> Kept:
    """The log-probabilities, and for `nll_loss` the targets and their total weight."""
    if label_smoothing or "float" in target.dtype or input.ndim > 2:
        raise NotCoveredError
    # CUDA's autocast converts the log-probabilities, and the CPU's the input.
    logs = (input if input.on_cuda else op.lifted(input)).new()
    return logs, op.lifted(logs), target, _lifted(op, weight), op.result.new(())


@formula("nll_loss")
def nll_loss(op: Op, input: Symbol, target: Symbol, weight: Symbol | None = None, **_: Any) -> Kept:
    if input.ndim > 2:
        input, target = input.contiguous(), target.contiguous()
    return op.lifted(input), target, weight, op.result.new(())


@formula("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def pointwise_loss(op: Op, input: Symbol, target: Symbol, **options: Any) -> Kept:
    if any(isinstance(option, Symbol) for option in options.values()):
        raise NotCoveredError
    return op.lifted(input), op.lifted(target)
