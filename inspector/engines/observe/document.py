"""What was recorded about a script, as a run."""

from __future__ import annotations

from typing import NamedTuple

from inspector.engines.observe.allocations import StepLog
from inspector.engines.observe.counters import FailedAllocation, Usage
from inspector.engines.observe.device_recording import DeviceRecording
from inspector.engines.observe.devices import add_other_device, device_figures
from inspector.engines.observe.endings import Terminated
from inspector.engines.observe.gap import read_system
from inspector.engines.observe.models import FoundOwners
from inspector.engines.observe.origins import COMPILING
from inspector.engines.observe.recording import ScriptRecording
from inspector.engines.observe.script import causes_of
from inspector.results import schema
from inspector.results.errors import describe
from inspector.results.notices import Notice, add_notices, notice
from inspector.results.provenance import cpu_notices
from inspector.results.run import Run
from inspector.results.trace import Trace
from inspector.runtime.environment import describe_environment
from inspector.runtime.headroom import is_out_of_memory, refused_bytes
from inspector.runtime.ranks.joining import describe_rank
from inspector.runtime.source_text import texts_at
from inspector.torch_compat.source_lines import line_of


class Findings(NamedTuple):
    script: str
    steps: list[Usage | None]
    leaks: list[schema.LeakRow]
    notices: list[Notice]
    was_stopped: bool
    settings: schema.AdviceFacts


def is_memory_error(error: BaseException | None) -> bool:
    """Also if the script has caught it, and then failed in a way of its own."""
    return _ending(error) == "out_of_memory"


def assemble(
    recording: ScriptRecording,
    owners: FoundOwners,
    findings: Findings,
    error: BaseException | None,
    refusal: FailedAllocation | None,
    step: int,
) -> Run | None:
    """`step` is the one that was running at the end."""
    log, device = recording.replay.finish(), recording.device
    ending = "stopped" if findings.was_stopped else _ending(error)
    if not log.blocks and recording.may_profile and ending != "out_of_memory":
        return None
    figures, trace = _figures(recording.main, log)
    environment = describe_environment(device, on_meta=False) | describe_rank(device)
    document = schema.RunDocument(
        format="inspector-run",
        version=2,
        model=owners.model_type or findings.script,
        environment=environment,
        **figures,
        notices=[],
        module_types=owners.module_types,
        script=schema.ScriptRecord(name=findings.script, ending=ending),
        steps=[
            schema.StepRow(
                step=number,
                peak_bytes=usage.peak_bytes if usage else None,
                end_bytes=usage.end_bytes if usage else None,
            )
            for number, usage in enumerate(findings.steps, 1)
        ],
        leaks=findings.leaks,
        settings=findings.settings,
    )
    notices = []
    if ending == "out_of_memory":
        cause = next(filter(is_out_of_memory, causes_of(error)))
        time, source = recording.replay.refused_at or (trace.end - 1, None)
        reserved = refusal.reserved_bytes if refusal else None
        document["out_of_memory"] = schema.OutOfMemory(
            requested_bytes=(refusal and refusal.requested_bytes) or refused_bytes(cause),
            source=source or line_of(cause) or None,
            step=step,
            reserved_unusable_bytes=refusal
            and reserved
            and reserved - sum(refusal.blocks.values()),
            event=time,
        )
        notices.append(notice("out_of_memory"))
    elif ending == "raised" and error:
        notices.append(notice("script_raised", error=describe(error)))
    places = [*findings.leaks, *filter(None, [document.get("out_of_memory")])]
    sources = [span.source for span in trace.spans] + [place["source"] for place in places]
    document["lines"] = texts_at(sources)
    if trace.peak_event["phase"] == schema.UNKNOWN and ending != "out_of_memory":
        notices.append(notice("peak_without_detail"))
    if trace.peak_event["op"] == COMPILING:
        notices.append(notice("peak_in_compiling"))
    # A leak's row says that better.
    has_cycles = any("cycle" in leak["held_by"] for leak in findings.leaks)
    notices += (each for each in log.notices if each.code != "collected_cycles" or not has_cycles)
    makers = (block.maker.name for block in log.blocks if block.maker)
    add_notices(document, [*notices, *findings.notices, *cpu_notices(environment, makers)])
    log.clear()
    for other in recording.others():
        log = other.replay.finish()
        add_other_device(document, other.device, _figures(other, log)[0], log)
        log.clear()
    return Run(document)


def _figures(recording: DeviceRecording, log: StepLog) -> tuple[schema.DeviceFigures, Trace]:
    device = recording.device
    allocated = recording.allocated_bytes if device.type == "cuda" else None
    return device_figures(log, device, read_system(device), allocated, recording.reserved_bytes)


def _ending(error: BaseException | None) -> schema.Ending:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    causes = causes_of(error)
    if any(isinstance(each, KeyboardInterrupt | Terminated) for each in causes):
        return "interrupted"
    return "out_of_memory" if any(map(is_out_of_memory, causes)) else "raised"
