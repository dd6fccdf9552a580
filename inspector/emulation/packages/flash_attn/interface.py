"""flash_attn's functions, with its arguments and its memory.

Backward keeps the queries, the keys and the values as they came, so grouped heads are not
repeated. It also keeps the output, a float32 for each query and head, and 16 bytes of random state.
The scale, `softcap` and ALiBi change only values, which an emulated GPU makes up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inspector.emulation.packages.flash_attn import operators

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_HEAD_MULTIPLE = 8
_PAGE_MULTIPLE = 256
_PACKED = -3  # the dimension along which queries, keys and values are packed
_WHOLE = (-1, -1)


class _Options(NamedTuple):
    dropout_p: float
    causal: bool
    window_size: Sequence[int]
    softcap: float
    deterministic: bool
    return_attn_probs: bool


class _Lengths(NamedTuple):
    """Of sequences that follow each other along one dimension. A batch has only the largest."""

    cumulative_q: Tensor | None
    cumulative_k: Tensor | None
    max_q: int
    max_k: int


class FlashAttnFunc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor | None,
        third: Tensor | None,
        cumulative_q: Tensor | None,
        cumulative_k: Tensor | None,
        max_q: int,
        max_k: int,
        options: _Options,
    ) -> Any:
        """The operands are `qkv`, or `q` and `kv`, or `q`, `k` and `v`."""
        if options.softcap > 0 and options.dropout_p > 0:
            raise RuntimeError("Softcapping does not support dropout for now")
        if second is None:
            unpacked = first.detach().unbind(_PACKED)
        elif third is None:
            unpacked = (first, *second.detach().unbind(_PACKED))
        else:
            unpacked = (first, second, third)
        q, k, v = map(_padded, unpacked)
        ctx.settings = (max_q, max_k, options.dropout_p, options.causal, list(options.window_size))
        wants_probabilities = options.return_attn_probs and options.dropout_p > 0
        out, lse, probabilities, rng_state = operators.forward(
            q, k, v, cumulative_q, cumulative_k, *ctx.settings, wants_probabilities
        )
        ctx.save_for_backward(q, k, v, out, lse, rng_state, cumulative_q, cumulative_k)
        ctx.deterministic = options.deterministic
        ctx.operand_count = 1 + (second is not None) + (third is not None)
        out = out[..., : first.shape[-1]]
        return (out, lse, probabilities) if options.return_attn_probs else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = list(
            operators.backward(_padded(dout), *saved, *ctx.settings, ctx.deterministic)
        )
        if (first_packed := ctx.operand_count - 1) < 2:
            # The package writes straight into one tensor, so the parts must go before it is made.
            # They have no values to lose, and the operands have their shapes.
            del gradients[first_packed:]
            gradients.append(torch.stack(saved[first_packed:3], _PACKED))
        unpadded = [each[..., : dout.shape[-1]] for each in gradients]
        return (*unpadded, *[None] * (8 - len(unpadded)))


def _padded(tensor: Tensor) -> Tensor:
    lacking = -tensor.shape[-1] % _HEAD_MULTIPLE
    return functional.pad(tensor, (0, lacking)) if lacking else tensor


def _batch_lengths(q: Tensor, k: Tensor) -> _Lengths:
    return _Lengths(None, None, q.shape[1], k.shape[1])


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _WHOLE,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = _Options(dropout_p, causal, window_size, softcap, deterministic, return_attn_probs)
    return FlashAttnFunc.apply(q, k, v, *_batch_lengths(q, k), options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _WHOLE,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = _Options(dropout_p, causal, window_size, softcap, deterministic, return_attn_probs)
    return FlashAttnFunc.apply(q, kv, None, *_batch_lengths(q, kv), options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _WHOLE,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = _Options(dropout_p, causal, window_size, softcap, deterministic, return_attn_probs)
    return FlashAttnFunc.apply(qkv, None, None, *_batch_lengths(qkv, qkv), options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _WHOLE,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    options = _Options(dropout_p, causal, window_size, softcap, deterministic, return_attn_probs)
    if block_table is not None:
        _check_pages(k)
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    lengths = _Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return FlashAttnFunc.apply(q, k, v, *lengths, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _WHOLE,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = _Options(dropout_p, causal, window_size, softcap, deterministic, return_attn_probs)
    lengths = _Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return FlashAttnFunc.apply(q, kv, None, *lengths, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _WHOLE,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = _Options(dropout_p, causal, window_size, softcap, deterministic, return_attn_probs)
    lengths = _Lengths(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return FlashAttnFunc.apply(qkv, None, None, *lengths, options)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _WHOLE,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """The package rotates and appends in place, and sizes its scratch space by the cache's room."""
    room = k_cache.shape[1]
    if block_table is not None:
        _check_pages(k_cache)
        room *= block_table.shape[1]
    keys, values = (
        _padded(cache)[:1, :1].expand(q.shape[0], room, -1, -1) for cache in (k_cache, v_cache)
    )
    out, lse, *_ = operators.forward(
        _padded(q), keys, values, *_batch_lengths(q, keys), 0.0, causal, list(window_size), False
    )
    out = out[..., : q.shape[-1]]
    return (out, lse) if return_softmax_lse else out


def _check_pages(cache: Tensor) -> None:
    if cache.shape[1] % _PAGE_MULTIPLE:
        raise RuntimeError(f"Paged KV cache block size must be divisible by {_PAGE_MULTIPLE}")
