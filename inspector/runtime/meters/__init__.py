"""The meters by name. To add one, subclass `base.Meter` and give it a row in `METERS`.

`--help` lists the names, so this module imports torch only once a meter is chosen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from inspector.results.errors import InspectorError, listed
from inspector.results.notices import Notice, notice

if TYPE_CHECKING:
    import torch

    from inspector.runtime.meters.base import Meter

_Choice = tuple["Meter", list[Notice]]  # a meter, and what the user should be told about it


def _auto(device: torch.device) -> _Choice:
    import torch

    try:
        return _allocator(device)
    except InspectorError:
        if device.type == "cuda":
            raise
    meter, notices = _process(device)
    return meter, [notice("process_meter_used", torch=str(torch.__version__)), *notices]


def _allocator(device: torch.device) -> _Choice:
    import torch

    from inspector.emulation import emulated_at
    from inspector.runtime.meters.cpu import CpuAllocatorMeter
    from inspector.runtime.meters.cuda import CudaAllocatorMeter, EmulatedMeter

    if device.type == "cuda":
        cuda = (EmulatedMeter if emulated_at(device) else CudaAllocatorMeter)(device)
        cuda.check_counters()
        return cuda, []
    if not (cpu := CpuAllocatorMeter(device)).works():
        raise InspectorError(
            f"torch {torch.__version__} does not report its CPU allocations here. Use the meter "
            "'process', or torch 2.11 to 2.14."
        )
    return cpu, []


def _process(device: torch.device) -> _Choice:
    from inspector.runtime.meters.process import ProcessMeter

    if device.type == "cuda":
        raise InspectorError(
            f"The process meter sees only host memory, not {device}. Use the meter 'auto'."
        )
    meter = ProcessMeter(device)
    return meter, [] if meter.sees_frees() else [notice("frees_unseen")]


METERS: dict[str, Callable[[torch.device], _Choice]] = {
    "auto": _auto,
    "allocator": _allocator,
    "process": _process,
}


def check_meter(name: str) -> None:
    if not (isinstance(name, str) and name in METERS):
        raise InspectorError(f"Unknown meter {name!r}. Use {listed(map(repr, METERS), 'or')}.")


def choose_meter(name: str, device: torch.device) -> _Choice:
    from inspector.torch_compat.allocator import profiler_is_running

    check_meter(name)
    if profiler_is_running():
        raise InspectorError(
            "A torch profiler is running, and an inspection would disturb it and be disturbed by "
            "it. Inspect before or after the profiler's block."
        )
    return METERS[name](device)
