"""A replayed step as the record of one device, and the records of several as a run's."""

from __future__ import annotations

import torch

from inspector.engines.observe.allocations import StepLog
from inspector.engines.observe.gap import SystemReading, gap_between
from inspector.engines.observe.origins import apply_origins, notices_on_origins
from inspector.engines.observe.tracing import observed_trace
from inspector.results import schema
from inspector.results.notices import add_notices, notice
from inspector.results.trace import Trace
from inspector.runtime.compiled.pools import pool_notices
from inspector.runtime.meters.base import Meter
from inspector.runtime.meters.cpu import CpuAllocatorMeter
from inspector.runtime.meters.cuda import CudaAllocatorMeter, pinned_bytes


def meter_of(device: torch.device) -> Meter:
    return CpuAllocatorMeter(device) if device.type == "cpu" else CudaAllocatorMeter(device)


def device_figures(
    log: StepLog,
    device: torch.device,
    reading: SystemReading,
    allocated_bytes: int | None,
    reserved_bytes: int | None,
) -> tuple[schema.DeviceFigures, Trace]:
    pools = pool_notices(device)
    apply_origins(log)
    record = observed_trace(log, str(device))
    trace = Trace(record)
    log.notices.update(dict.fromkeys([*pools, *notices_on_origins(log, trace)]))
    figures = schema.DeviceFigures(
        **trace.totals(),
        gap=gap_between(int(trace.total[-1]), reading),
        allocated_bytes=allocated_bytes,
        reserved_bytes=reserved_bytes,
        trace=record,
    )
    return figures, trace


def add_other_device(
    document: schema.RunDocument, device: torch.device, figures: schema.DeviceFigures, log: StepLog
) -> None:
    record: schema.OtherDevice = {**figures, "device": str(device), "notices": []}
    add_notices(record, log.notices)
    if device.type == "cpu" and (pinned := pinned_bytes()):
        record["pinned_bytes"] = pinned
        add_notices(document, [notice("pinned_memory", bytes=pinned)])
    document.setdefault("other_devices", []).append(record)
