"""What lies between the tensors that were tracked and the figure that the system shows."""

from __future__ import annotations

from typing import NamedTuple

import psutil
import torch

from inspector.emulation import emulated_at
from inspector.results.schema import Gap
from inspector.runtime.meters import nvml
from inspector.runtime.ranks.playing import played_rank


class SystemReading(NamedTuple):
    system: int | None  # as top or nvidia-smi shows it
    allocated: int | None = None  # by torch, for any tensor
    reserved: int | None = None  # by torch's allocator, in use or cached
    process: int | None = None  # this process's part of `system`


def read_system(device: torch.device) -> SystemReading:
    if device.type == "cpu":
        return SystemReading(psutil.Process().memory_info().rss)
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    if gpu := emulated_at(device):
        played = played_rank()
        total = reserved + gpu.context_bytes + (played.nccl_bytes if played else 0)
        return SystemReading(total, allocated, reserved, total)
    used, own = nvml.memory_in_use(str(torch.cuda.get_device_properties(device).uuid))
    return SystemReading(used, allocated, reserved, own)


def gap_between(tensor_bytes: int, reading: SystemReading) -> Gap:
    explained = tensor_bytes if reading.reserved is None else reading.reserved
    return Gap(
        system_bytes=reading.system,
        tensor_bytes=tensor_bytes,
        other_tensor_bytes=_excess(reading.allocated, tensor_bytes),
        reserve_bytes=_excess(reading.reserved, reading.allocated),
        rest_bytes=_excess(reading.system, explained),
        context_bytes=_excess(reading.process, reading.reserved),
        other_process_bytes=_excess(reading.system, reading.process),
    )


def _excess(whole: int | None, part: int | None) -> int | None:
    """The whole less its part, or None. A part with unwritten pages can exceed the RSS."""
    return None if whole is None or part is None or part > whole else whole - part
