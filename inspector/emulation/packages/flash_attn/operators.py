"""flash_attn's operators, on torch's own copy of the same kernels.

The copy makes the same allocations, and refuses the same GPUs and dtypes in the same words. As in
the package, they are custom operators, which `torch.compile` and checkpointing policies take whole.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.torch_compat.attention import flash_attention, flash_attention_gradients

_BLOCK = 128  # of queries and keys, in the attention's probabilities


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=(), device_types="cuda")
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    causal: bool,
    window_size: list[int],
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, each query's log-sum-exp, the probabilities if asked, and the random state."""
    caveats.current().note_stand_in("flash_attn_stand_in")
    q, k, v = map(_with_dense_rows, (q, k, v))
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return flash_attention(q, k, v, lengths, dropout_p, causal, window_size, return_softmax)


@forward.register_fake
def _forward_shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    causal: bool,
    window_size: list[int],
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    caveats.current().note_stand_in("flash_attn_stand_in")
    heads, tokens = q.shape[-2], q.shape[-3]
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    blocks = [(each + _BLOCK - 1) // _BLOCK * _BLOCK for each in (max_seqlen_q, max_seqlen_k)]
    return (
        torch.empty_like(_with_dense_rows(q)),
        q.new_empty((*q.shape[:-3], heads, tokens), dtype=torch.float32),
        q.new_empty((batch, heads, *blocks) if return_softmax else (0,)),
        q.new_empty(2, dtype=torch.int64),
    )


@torch.library.custom_op("flash_attn::_flash_attn_backward", mutates_args=(), device_types="cuda")
def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    rng_state: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    causal: bool,
    window_size: list[int],
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dout, q, k, v = map(_with_dense_rows, (dout, q, k, v))
    # Torch would copy these two unless they are contiguous, and the package does not. No kernel
    # reads them here, so a view of the same size will do.
    out = out.as_strided([out.numel()], [1]).view(out.shape)
    given = dout if dout.is_contiguous() else out
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    saved = (q, k, v, out, softmax_lse, rng_state)
    return flash_attention_gradients(
        given, saved, lengths, dropout_p, causal, window_size, deterministic
    )


@backward.register_fake
def _backward_shapes(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(_with_dense_rows(each)) for each in (q, k, v))


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
