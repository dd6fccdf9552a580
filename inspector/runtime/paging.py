"""The state of bitsandbytes' paged optimizers, which is in CUDA's managed memory.

It looks like a tensor on the CPU, and no counter of torch's allocator has it. The driver keeps it
on the GPU while there is room, and moves it to the host when anything else needs that room.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from inspector.results.notices import Notice, notice
from inspector.torch_compat.tensors import overrides_off


class PagedState:
    """The paged tensors that optimizers have shown. One that wraps another shows the same."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[int, int], int] = {}  # by the GPU's index and the address

    def note(self, optimizer: Optimizer) -> None:
        with overrides_off():
            for state in optimizer.state.values():
                for value in state.values() if isinstance(state, dict) else ():
                    if isinstance(value, Tensor) and getattr(value, "is_paged", False):
                        index = getattr(value, "page_deviceid", None) or 0
                        self._sizes[index, value.data_ptr()] = value.nbytes

    def bytes_on(self, device: torch.device) -> int:
        own = (size for (index, _), size in self._sizes.items() if index == (device.index or 0))
        return sum(own) if device.type == "cuda" else 0


def paging_notices(paged_bytes: int, free_bytes: int) -> list[Notice]:
    """What paged state means for a job that leaves so much of the GPU free without it."""
    if not paged_bytes:
        return []
    if paged_bytes <= free_bytes:
        return [notice("paged_state", bytes=paged_bytes)]
    moved = paged_bytes - max(free_bytes, 0)
    return [notice("paged_out", bytes=paged_bytes, moved_bytes=moved)]
