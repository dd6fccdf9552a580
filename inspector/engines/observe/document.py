"""What was recorded about a block or a script, as a run's document."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from inspector.engines.observe.allocations import StepLog
from inspector.engines.observe.counters import FailedAllocation
from inspector.engines.observe.gap import SystemReading, gap_between, read_system
from inspector.engines.observe.recording import MemoryRecording
from inspector.engines.observe.tracing import apply_origins, notices_on_origins, observed_trace
from inspector.jobs.process import Signalled
from inspector.results import schema
from inspector.results.errors import causes_of
from inspector.results.notices import Notice, add_notices, notice
from inspector.results.provenance import cpu_notices
from inspector.results.trace import Trace
from inspector.runtime.compiled.pools import pool_notices
from inspector.runtime.environment import describe_environment
from inspector.runtime.headroom import is_out_of_memory, refused_bytes
from inspector.runtime.meters.cuda import pinned_bytes
from inspector.runtime.paging import paging_notices
from inspector.runtime.ranks.joining import describe_rank
from inspector.runtime.ranks.playing import played_rank
from inspector.runtime.settings import SettingsLog
from inspector.torch_compat.source_lines import line_of


def ending_of(error: BaseException | None) -> schema.Ending:
    """Memory has also run out if the code has caught that, and then failed in a way of its own."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    causes = causes_of(error)
    if isinstance(error, Signalled) and error.stack:
        return "raised"
    if any(isinstance(each, KeyboardInterrupt | Signalled) for each in causes):
        return "interrupted"
    return "out_of_memory" if any(map(is_out_of_memory, causes)) else "raised"


class DeviceResult:
    """The finished replay of one device. Without a `reading`, the system is read now."""

    def __init__(self, log: StepLog, device: torch.device, reading: SystemReading | None) -> None:
        self.log, pools = log, pool_notices(device)
        apply_origins(log)
        record = observed_trace(log, str(device))
        self.trace = trace = Trace(record)
        log.notices.update(dict.fromkeys([*pools, *notices_on_origins(log, trace)]))
        self.figures = schema.DeviceFigures(
            **trace.totals(),
            gap=gap_between(int(trace.total[-1]), reading or read_system(device)),
            allocated_bytes=log.allocated_bytes if device.type == "cuda" else None,
            reserved_bytes=log.reserved_bytes if device.type == "cuda" else None,
            trace=record,
        )


def assemble(
    recording: MemoryRecording,
    results: dict[torch.device, DeviceResult],
    settings: SettingsLog,
    error: BaseException | None,
    first_notices: Iterable[Notice],
    last_notices: Iterable[Notice],
) -> schema.RunDocument:
    """The document of the recording's main device, with the others' records. It empties the logs.

    The notices go before and after those of the replay.
    """
    device, types = recording.device, recording.owners.module_types
    main, played = results[device], played_rank()
    environment = describe_environment(device, on_meta=False) | describe_rank(device)
    if paged_bytes := recording.owners.paged.bytes_on(device):
        environment["paged_bytes"] = paged_bytes
    document = schema.RunDocument(
        format="inspector-run",
        version=2,
        model=types.get("", ""),
        environment=environment,
        **main.figures,
        notices=[],
        notice_codes=[],
        out_of_memory=None,
        leaks=[],
        lines={},
        other_devices=[],
        ranks=[],
        module_types=types,
        settings=settings.on(device, recording.replay.baseline.reserved_bytes),
    )
    add_notices(document, first_notices)
    if ending_of(error) == "out_of_memory":
        cause = next(filter(is_out_of_memory, causes_of(error)))
        document["out_of_memory"] = _out_of_memory(main, cause, recording.failure)
    add_notices(document, [*main.log.notices, *last_notices, *(played.notices() if played else [])])
    if paged_bytes:
        outside = sum(int(environment.get(f"{key}_bytes") or 0) for key in ("gpu_context", "nccl"))
        free = torch.cuda.mem_get_info(device)[1] - outside - main.log.reserved_bytes
        add_notices(document, paging_notices(paged_bytes, free))
    makers = (block.maker.name for block in main.log.blocks if block.maker)
    add_notices(document, cpu_notices(environment, makers))
    for other, result in results.items():
        if other != device:
            _add_other_device(document, other, result)
        result.log.clear()
    return document


def _out_of_memory(
    result: DeviceResult, cause: BaseException, failure: FailedAllocation | None
) -> schema.OutOfMemory:
    time, source = result.log.failed_at or (result.trace.end - 1, None)
    reserved = failure.reserved_bytes if failure else None
    return schema.OutOfMemory(
        requested_bytes=(failure and failure.requested_bytes) or refused_bytes(cause),
        source=source or line_of(cause) or None,
        step=None,
        reserved_unusable_bytes=failure and reserved and reserved - sum(failure.blocks.values()),
        event=time,
    )


def _add_other_device(
    document: schema.RunDocument, device: torch.device, result: DeviceResult
) -> None:
    record = schema.OtherDevice(**result.figures, device=str(device), notices=[], notice_codes=[])
    add_notices(record, result.log.notices)
    if device.type == "cpu" and (pinned := pinned_bytes()):
        record["pinned_bytes"] = pinned
        add_notices(document, [notice("pinned_memory", bytes=pinned)])
    document["other_devices"].append(record)
