"""What keeps an attention call from a fused kernel.

The rules are those of sdp_utils.cpp and sdp_utils_cpp.h in torch. Torch itself could only be asked
with the operands that autocast makes, and a tracked step must not allocate for us.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspector.results.schema import AttentionObstacle

ATTENTION_BACKENDS = {
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
}


class AttentionCall(NamedTuple):
    rows: int  # of one head's weights
    columns: int
    heads: int  # of all examples
    obstacles: tuple[AttentionObstacle, ...]


def attention_backends() -> list[str]:
    return [name for name, is_on in ATTENTION_BACKENDS.items() if is_on()]


def _of_scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> AttentionCall:
    found = list(_of_any_call(query, attn_mask, dropout_p))
    if any(each.ndim != 4 for each in (query, key, value)):
        found.append("dimensions")
    if any(each.stride(-1) != 1 for each in (query, key, value)):
        found.append("strided")
    if query.is_cpu and value.shape[-1] != query.shape[-1]:
        found.append("value_size")
    # Which of these a GPU's kernels take depends on the GPU, so the trace has to confirm them.
    is_confirmable = attn_mask is None or attn_mask.shape[:-2] != query.shape[:-2]
    if not found and query.is_cuda and is_confirmable:
        is_grouped = key.shape[1] != query.shape[1]
        found.append("grouped_heads" if is_grouped else _by_size(query.shape[-1], value.shape[-1]))
    return AttentionCall(query.shape[-2], key.shape[-2], query.shape[:-2].numel(), tuple(found))


def _of_multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    *_: Any,
    training: bool = True,
    need_weights: bool = True,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    **__: Any,
) -> AttentionCall:
    found: list[AttentionObstacle] = ["need_weights"] if need_weights else []
    found += _of_any_call(query, attn_mask, dropout_p if training else 0.0)
    has_whole_mask = attn_mask is not None and (attn_mask.ndim == 3 or key_padding_mask is not None)
    if not found and query.is_cuda and not has_whole_mask:
        found.append(_by_size(width // heads))
    columns = len(key) + (bias_k is not None) + add_zero_attn
    return AttentionCall(len(query), columns, heads * query.shape[1:-1].numel(), tuple(found))


def _of_any_call(query: Tensor, mask: Tensor | None, dropout: float) -> Iterator[AttentionObstacle]:
    enabled = attention_backends()
    if enabled == ["MATH"] or (query.is_cpu and "FLASH_ATTENTION" not in enabled):
        yield "switched_off"
    if query.is_cuda and query.dtype is torch.float64:
        yield "float64"
    if query.is_cpu and dropout:
        yield "dropout"
    if query.is_cpu and mask is not None and mask.requires_grad:
        yield "mask_gradient"


def _by_size(*head_sizes: int) -> AttentionObstacle:
    return "head_size" if any(size % 8 for size in head_sizes) else "other"


DESCRIBERS: dict[str, Callable[..., AttentionCall]] = {
    "scaled_dot_product_attention": _of_scaled_dot_product,
    "multi_head_attention_forward": _of_multi_head,
}
