"""A watched script on one screen."""

from __future__ import annotations

from inspector.present.screen import text
from inspector.present.screen.failure import failure_rows
from inspector.present.screen.peak import category_cells, line_cells
from inspector.present.screen.rank_tables import spread_tables
from inspector.present.screen.text import Cells, Figure, Numeric
from inspector.present.screen.verdict import moment_cells, unreached_text
from inspector.results.names import line_text, op_text, plural
from inspector.results.places import explained_time, place_text
from inspector.results.provenance import device_text, rank_text
from inspector.results.schema import UNKNOWN, Environment, LeakRow, RunDocument, StepRow
from inspector.results.sizes import format_size
from inspector.results.trace import Trace
from inspector.results.verdict import verdict_of

_ENDINGS = {
    "finished": "finished",
    "stopped": "stopped",
    "interrupted": "interrupted",
    "raised": "failed",
    "out_of_memory": "ran OUT OF MEMORY",
}
NCCL_MEANING = "an allowance for its buffers, which are outside the allocator"
PAGED_MEANING = "optimizer state on top of that, which moves to the host if there is no room"
_RESIDENT_MEANING = "weights from outside torch's allocator, included"
_CAPACITY_MEANING = "of the GPU, of which CUDA's context also takes a part"
_STEPS_FOR_LEAKS = 3
_STEPS_AT_EACH_END = 3


def script_parts(document: RunDocument, trace: Trace) -> text.Parts:
    time, when = shown_moment(document, trace)
    steps, leaks = document.get("steps", []), document["leaks"]
    on_host = [leak for leak in leaks if leak["device"] != document["environment"].get("device")]
    return [
        script_totals(document, trace),
        spread_tables(document),
        {
            f"Alive {when}": category_cells(trace, time),
            "By the line that made it": line_cells(trace, time),
            "The peak of each moment": moment_cells(document["script"].get("moments", [])),
            "Steps": _step_cells(steps),
            "Leaks": _leak_cells([leak for leak in leaks if leak not in on_host]),
            "Leaks into the host's RAM": _leak_cells(on_host),
        },
        leaks_text(document),
        _unreached_text(document),
        text.notes(document),
    ]


def script_totals(document: RunDocument, trace: Trace) -> text.Figures:
    script, count = document["script"], _last_step(document)
    steps = plural(count, "optimizer step")
    ending = _ENDINGS[script["ending"]] + (
        f" after {steps}" if count else ", with no optimizer step"
    )
    if skipped := script.get("skipped_steps"):
        ending += f", with {skipped:,} skipped"
    rows = failure_rows(document, trace)
    peak, when = int(trace.total[trace.peak]), when_text(document, trace, trace.peak)
    rows.append((Figure.PEAK, format_size(peak), f"all tensors, {when}"))
    environment = document["environment"]
    rows += routing_rows(environment)
    for name, nbytes, meaning in (
        (Figure.RESIDENT, document["resident_bytes"], _RESIDENT_MEANING),
        (
            Figure.RESERVED,
            document["reserved_bytes"],
            "at most, with the allocator's cached blocks",
        ),
        ("paged", environment.get("paged_bytes"), PAGED_MEANING),
        ("NCCL", environment.get("nccl_bytes"), NCCL_MEANING),
        ("allowed", environment.get("gpu_allowed_bytes"), "by `set_per_process_memory_fraction`"),
        (Figure.CAPACITY, environment.get("gpu_total_bytes"), _CAPACITY_MEANING),
    ):
        if nbytes:
            rows.append((name, format_size(int(nbytes)), meaning))
    device = device_text(environment) + rank_text(environment)
    return text.Figures(f"{script['name']} on {device}: {ending}", rows)


def routing_rows(environment: Environment) -> list[tuple[str, str, str]]:
    if not (peak := environment.get("even_peak_bytes")):
        return []
    factor = environment["imbalance"]
    meaning = f"of tensors at the peak, with even routing. The rest has an imbalance of {factor:g}"
    return [("even", format_size(int(peak)), meaning)]


def _last_step(document: RunDocument) -> int:
    """Looking ahead leaves steps out, so there may be fewer rows."""
    return steps[-1]["step"] if (steps := document.get("steps")) else 0


def shown_moment(document: RunDocument, trace: Trace) -> tuple[int, str]:
    """The time whose tensors the summary lists, and the words for it."""
    time = explained_time(document, trace)
    if (failure := document["out_of_memory"]) and not failure.get("on_host"):
        return time, "when memory ran out"
    if time != trace.peak:
        size = format_size(int(trace.total[time]))
        return time, f"at {size}, the highest in detail, {when_text(document, trace, time)}"
    return time, "at the peak"


def when_text(document: RunDocument, trace: Trace, time: int) -> str:
    event, step, count = trace.event_rows[time], trace.step_at(time), _last_step(document)
    place = place_text(event, document["module_types"])
    if event["phase"] == "setup" or not count:
        return f"in {place}"
    is_over = step > count and document["script"]["ending"] == "finished"
    prefix = "after the last step" if is_over else f"in step {step:,}"
    if event["phase"] == UNKNOWN:
        return f"{prefix}, without detail"
    return f"{prefix}, in {place}"


def size_text(nbytes: int | None) -> str:
    return "unknown" if nbytes is None else format_size(nbytes)


def _step_cells(steps: list[StepRow]) -> list[Cells]:
    """Rows for the first steps, the highest and the last."""
    ends = [*range(_STEPS_AT_EACH_END), *range(len(steps) - _STEPS_AT_EACH_END, len(steps))]
    highest = max(range(len(steps)), key=lambda at: steps[at]["peak_bytes"] or 0, default=0)
    cells: list[Cells] = []
    shown = sorted({*ends, highest}.intersection(range(len(steps))))
    for before, at in zip([-1, *shown], shown, strict=False):
        row = steps[at]
        if row["step"] > (steps[before]["step"] if before >= 0 else 0) + 1:
            cells.append({"step": "..."})
        cells.append(
            {
                Numeric("step"): str(row["step"]),
                Numeric("peak"): size_text(row["peak_bytes"]),
                Numeric("at its end"): size_text(row["end_bytes"]),
            }
        )
    return cells


def _leak_cells(leaks: list[LeakRow]) -> list[Cells]:
    cells = [
        {
            Numeric("each step"): format_size(leak["bytes_per_step"]),
            "line": line_text(leak["source"]),
            "category": leak["category"],
            "made by": op_text(leak["op"]),
            "held by": leak["held_by"],
        }
        for leak in leaks[: text.ROWS]
    ]
    if rest := leaks[text.ROWS :]:
        size = format_size(sum(leak["bytes_per_step"] for leak in rest))
        cells.append({"each step": size, "line": f"{len(rest):,} others"})
    return cells


def _unreached_text(document: RunDocument) -> str:
    if not document["not_reached"] or verdict_of(document):  # whose line has them
        return ""
    return f"Not reached, so the job may need more: {unreached_text(document['not_reached'])}."


def leaks_text(document: RunDocument) -> str:
    count = len(document.get("steps", []))
    codes = {each["code"] for each in document["notice_codes"]}
    if document["leaks"] and document["script"]["ending"] == "stopped":
        return "A cache that is still filling looks the same. --steps all tells them apart."
    if document["leaks"] or not count or "script_killed" in codes:
        return ""
    if count < _STEPS_FOR_LEAKS:
        return f"Finding leaks takes {_STEPS_FOR_LEAKS} optimizer steps."
    device = document["environment"].get("device")
    where = "" if device == "cpu" else f" on {device}"
    if codes & {"too_many_calls", "own_profiler", "own_profiler_on_cpu", "unexplained_growth"}:
        return f"No leak was found{where} in the part that was recorded in detail."
    if document["script"].get("searched_host"):
        return (
            f"No leak was found{where}. Nor did the host's tensors pile up in the steps in detail."
        )
    return f"No leak was found{where}."
