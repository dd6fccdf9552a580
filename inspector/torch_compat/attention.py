"""Torch's copy of FlashAttention 2, called directly, for tensors of (batch, tokens, heads, size).

With cumulative lengths, the first two dimensions are one.
"""

from __future__ import annotations

import torch
from torch import Tensor

# The queries' and the keys' cumulative lengths, and the largest of each.
Lengths = tuple[Tensor | None, Tensor | None, int, int]


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    dropout: float,
    is_causal: bool,
    window: list[int],
    wants_probabilities: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, each query's log-sum-exp, the probabilities, and the random state."""
    out, lse, state, _, probabilities = torch.ops.aten._flash_attention_forward.default(
        q, k, v, *lengths, dropout, is_causal, wants_probabilities, **_window(window)
    )
    return out, lse, probabilities, state.view(torch.int64)


def flash_attention_gradients(
    gradient: Tensor,
    saved: tuple[Tensor, ...],
    lengths: Lengths,
    dropout: float,
    is_causal: bool,
    window: list[int],
    is_deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`saved` has the queries, keys, values, output, log-sum-exp and random state."""
    *operands, state = saved
    state = state.view(torch.uint64)
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        # The kernel has no argument for it, and it multiplies the scratch space.
        torch._C._set_deterministic_algorithms(is_deterministic)
        return torch.ops.aten._flash_attention_backward.default(
            gradient, *operands, *lengths, dropout, is_causal, state, state, **_window(window)
        )
    finally:
        torch._C._set_deterministic_algorithms(was_deterministic, warn_only=only_warned)


def _window(window: list[int]) -> dict[str, int]:
    return {"window_size_left": window[0], "window_size_right": window[1]}
