"""The private pools in which CUDA graphs keep their tensors."""

from __future__ import annotations

import torch

from inspector.results.notices import Notice, notice

_DEFAULT_POOL = (0, 0)


def pool_notices(device: torch.device) -> list[Notice]:
    """A notice of what the pools hold now. A replay reuses it without telling the allocator."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return []
    segments = [
        segment
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == (device.index or 0)
        and tuple(segment.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL
    ]
    reserved = sum(segment["total_size"] for segment in segments)
    allocated = sum(segment["allocated_size"] for segment in segments)
    return [notice("graph_pools", bytes=reserved, allocated_bytes=allocated)] if reserved else []
