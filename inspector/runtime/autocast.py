"""Reading autocast's cache of weights, and stepping out of an autocast block for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def has_open_block() -> bool:
    """Whether an autocast block is open, enabled or not. The outermost's end clears the cache."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def cached_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The cache's entry for a weight, which is made now if there is none. Needs an open block."""
    # The cache cannot be read, but an op that autocasts its input and saves it reveals the entry.
    saved: list[Tensor] = []
    with (
        torch.enable_grad(),
        torch.autocast(weight.device.type, dtype, cache_enabled=True),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: weight),
    ):
        torch.prelu(weight, weight.new_zeros(1))
    copy = next((tensor for tensor in saved if tensor.requires_grad), weight)
    saved.clear()
    return copy


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield


@contextlib.contextmanager
def blocks_closed() -> Iterator[None]:
    """Leave all autocast blocks, so that one opened in here clears the cache when it ends."""
    with contextlib.ExitStack() as stack:
        while has_open_block():
            stack.callback(torch.autocast_increment_nesting)
            torch.autocast_decrement_nesting()
        yield
