"""The settings of CUDA's caching allocator, and the size of cuBLAS's workspace in it."""

from __future__ import annotations

import os
import re

import torch

from inspector.results.schema import AllocatorRecord
from inspector.simulation.allocator import Allocator
from inspector.torch_compat.allocator import cuda_allocator_settings

_KIB, _MIB = 2**10, 2**20
_LARGE_WORKSPACE_CAPABILITIES = (9, 10, 12)


def allocator_record(device: torch.device) -> AllocatorRecord:
    settings = cuda_allocator_settings()
    divisions = settings["roundup_power2_divisions"]
    # The snapshot has no fields for these two.
    given = dict(re.findall(r"(\w+_mb)\s*:\s*(\d+)", settings["PYTORCH_CUDA_ALLOC_CONF"]))
    segment = int(given.get("large_segment_size_mb", 0)) * _MIB or Allocator().large_segment_bytes
    rounding = int(given.get("max_non_split_rounding_mb", 0)) * _MIB or segment
    return AllocatorRecord(
        roundup_divisions=tuple(divisions[key] for key in sorted(divisions, key=int)),
        expandable_segments=settings["expandable_segments"],
        max_split_bytes=settings["max_split_size"] if settings["max_split_size"] > 0 else None,
        max_non_split_rounding_bytes=rounding,
        large_segment_bytes=segment,
        workspace_bytes=_workspace_bytes(device),
    )


def _workspace_bytes(device: torch.device) -> int:
    """The size of cuBLAS's workspace, and of cuBLASLt's unless that is known to share it."""
    backend = torch.backends.cuda
    if hasattr(backend, "cublas_workspace_size"):
        is_shared = os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE") != "0"
        with torch.cuda.device(device):
            own = 0 if is_shared else backend.cublaslt_workspace_size()
            return backend.cublas_workspace_size() + own
    # Before torch 2.13, it follows from the rules in CublasHandlePool.cpp.
    parts = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    if parts:
        size = sum(int(kib) * int(count) for kib, count in parts) * _KIB
    elif torch.cuda.get_device_capability(device)[0] in _LARGE_WORKSPACE_CAPABILITIES:
        size = 32 * _MIB
    else:
        size = 8 * _MIB + 128 * _KIB
    own_kib = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    return size + (int(own_kib) * _KIB if own_kib.isdecimal() else _MIB)
