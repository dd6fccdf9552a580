"""Asking torch which kernel an attention call uses on CUDA. That depends on the GPU and version."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from inspector.torch_compat.dispatcher import attention_choice

_ALIGNMENT = 16  # elements


def attention_kernel(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The kernel that torch picks for a call. The call's contexts must still be in force."""
    choose = _CHOICES.get(op)
    try:
        return choose(*args, **kwargs) if choose else None
    except (TypeError, RuntimeError):  # a custom operator of that name, or a nested tensor
        return None


def _of_scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> str | None:
    q, k, v = map(_like, (query, key, value))
    mask = None if attn_mask is None else _like(attn_mask)
    return _choice(q, k, v, mask, dropout_p, is_causal, **options)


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
    training: bool,
    need_weights: bool,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    **options: Any,
) -> str | None:
    """The kernel for the projections and the joined masks that this function passes on."""
    has_more_keys = bias_k is not None or add_zero_attn or options.get("static_k") is not None
    if need_weights or query.ndim != 3 or in_weight is None or has_more_keys:
        return None
    (rows, batch, _width), columns = query.shape, len(key)

    def projected(source: Tensor) -> Tensor:
        needs_grad = any(x is not None and x.requires_grad for x in (source, in_weight, in_bias))
        shape = (batch, heads, len(source), width // heads)
        return _probe(source, shape, (width, width // heads, batch * width, 1), needs_grad)

    is_causal = is_causal and key_padding_mask is None
    masks = [x for x in (key_padding_mask, None if is_causal else attn_mask) if x is not None]
    mask = None
    if masks:
        groups = (batch, heads) if key_padding_mask is not None or masks[0].ndim == 3 else (1, 1)
        shape = (*groups, 1 if attn_mask is None else rows, columns)
        mask = _probe(query, shape, (0, 0, 0, 1), any(x.requires_grad for x in masks))
    q, k, v = map(projected, (query, key, value))
    return _choice(q, k, v, mask, dropout_p if training else 0.0, is_causal)


_CHOICES: dict[str, Any] = {
    "scaled_dot_product_attention": _of_scaled_dot_product,
    "multi_head_attention_forward": _of_multi_head,
}


def _choice(*args: Any, **options: Any) -> str | None:
    name = attention_choice(*args, **options)
    if name == "EFFICIENT_ATTENTION" and torch.__version__ < (2, 14):  # type: ignore[operator]
        return "EFFICIENT_WITH_SEED_ON_HOST"
    is_narrow = name == "MATH" and torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    return "MATH_IN_INPUT_DTYPE" if is_narrow else name


def _like(tensor: Tensor) -> Tensor:
    return _probe(tensor, tensor.shape, tensor.stride(), tensor.requires_grad)


def _probe(
    source: Tensor, shape: tuple[int, ...], stride: tuple[int, ...], needs_grad: bool
) -> Tensor:
    """The operand after autocast. Its elements overlap, to take little memory at any size."""
    dtype = source.dtype
    if torch.is_autocast_enabled("cuda") and dtype.is_floating_point and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    steps = [min(step, _ALIGNMENT + step % _ALIGNMENT) for step in stride]
    probe = torch.empty_strided(shape, steps, dtype=dtype, device=source.device)
    return probe.requires_grad_(needs_grad)
