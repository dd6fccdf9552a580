"""A tracked run on one screen."""

from __future__ import annotations

from inspector.present.screen import text
from inspector.present.screen.failure import failure_rows
from inspector.present.screen.peak import peak_tables
from inspector.present.screen.rank_tables import spread_tables
from inspector.present.screen.script import (
    NCCL_MEANING,
    PAGED_MEANING,
    routing_rows,
    script_parts,
    script_totals,
    size_text,
)
from inspector.present.screen.snapshot import snapshot_gap, snapshot_totals
from inspector.present.screen.text import Cells, Figure, Numeric, Term
from inspector.results.names import line_text, op_text
from inspector.results.places import place_text
from inspector.results.provenance import device_text, is_emulated, is_from_snapshot, rank_text
from inspector.results.schema import EventRow, RunDocument
from inspector.results.sizes import format_size
from inspector.results.trace import Trace

_ENDINGS = {  # by the code of a notice
    "out_of_memory": ", until it ran OUT OF MEMORY",
    "block_raised": ", until the block raised",
}


def run_parts(document: RunDocument, trace: Trace) -> text.Parts:
    if "script" in document:
        return script_parts(document, trace)
    return [
        run_totals(document, trace),
        spread_tables(document),
        {"The peak of each phase": _phase_cells(trace), **peak_tables(trace)},
        gap_figures(document),
        text.notes(document, rest_in="the run's 'notices'"),
    ]


def run_totals(document: RunDocument, trace: Trace) -> text.Figures:
    if is_from_snapshot(document["environment"]):
        return _adding_up(snapshot_totals(document, trace), document)
    if "script" in document:
        return script_totals(document, trace)
    total = sum(document["at_peak"].values())
    peak, resident = document["peak_bytes"], document["resident_bytes"]
    event = document["peak_event"]
    when = (
        f"in {place_text(trace.event_rows[event], document['module_types'])}"
        if event
        else "as the block began"
    )
    environment, tensors = document["environment"], len(trace.storages)
    device = device_text(environment) + rank_text(environment)
    rows = [
        *failure_rows(document, trace),
        (Figure.PEAK, format_size(total), f"everything alive, {when}"),
        *routing_rows(environment),
        (Figure.RESIDENT, format_size(resident), "there before the block"),
        (
            Figure.RISE,
            format_size(peak),
            "the most that the block itself had allocated at one time",
        ),
    ]
    if (allocated := document["allocated_bytes"]) is not None:
        meaning = "max_memory_allocated: with cuBLAS's workspaces and any other tensors"
        rows.append((Figure.ALLOCATED, format_size(allocated), meaning))
    if (reserved := document["reserved_bytes"]) is not None:
        meaning = "max_memory_reserved: with the blocks that the allocator has cached"
        rows.append((Figure.RESERVED, format_size(reserved), meaning))
    if paged := environment.get("paged_bytes"):
        rows.append(("paged", format_size(int(paged)), PAGED_MEANING))
    codes = {each["code"] for each in document["notice_codes"]}
    ending = next((words for code, words in _ENDINGS.items() if code in codes), "")
    heading = f"{document['model']} on {device}{ending}: {tensors:,} storages"
    return _adding_up(text.Figures(heading, rows), document)


def _adding_up(figures: text.Figures, run: RunDocument) -> text.Figures:
    """With the term that is missing if resident memory was freed, so the peak is below the sum."""
    reused = run["resident_bytes"] + run["peak_bytes"] - sum(run["at_peak"].values())
    names = [row[0] for row in figures.rows]
    if reused <= 0 or Figure.RISE not in names:
        return figures
    meaning = "of the rise took the place of resident memory that was freed"
    rows = list(figures.rows)
    rows.insert(names.index(Figure.RISE) + 1, ("reused", format_size(reused), meaning))
    return figures._replace(rows=rows, footer="peak = resident + rise - reused")


def _phase_cells(trace: Trace) -> list[Cells]:
    highest: dict[str, tuple[int, EventRow]] = {}
    for total, event in zip(trace.total[1:].tolist(), trace.event_rows[1:], strict=True):
        if event["phase"] not in highest or total > highest[event["phase"]][0]:
            highest[event["phase"]] = (total, event)
    return [
        {
            Numeric("peak"): format_size(total),
            "phase": phase,
            "op": op_text(event["op"]),
            "module": "" if event["module"] is None else text.folded([event["module"]]),
            "line": line_text(event["source"]),
        }
        for phase, (total, event) in highest.items()
    ]


def gap_figures(document: RunDocument) -> text.Figures:
    if is_from_snapshot(document["environment"]):
        return snapshot_gap(document)
    gap = document["gap"]
    rows = [("tensors", size_text(gap["tensor_bytes"]), "tracked above")]
    if document["environment"].get("device") == "cpu":
        rest = "Python, libraries, other tensors, and freed memory that malloc keeps"
        rows += [
            ("rest", size_text(gap["rest_bytes"]), rest),
            ("RSS", size_text(gap["system_bytes"]), "as in top"),
        ]
    else:
        other = size_text(gap["other_tensor_bytes"])
        rows += [
            ("other tensors", other, "unused by the block, and workspaces"),
            ("reserve", size_text(gap["reserve_bytes"]), "freed, and cached by torch's allocator"),
            *_outside_the_allocator(document),
        ]
    return text.Figures("At the end of the block", rows)


def _outside_the_allocator(document: RunDocument) -> list[tuple[str, str, str]]:
    gap, nccl = document["gap"], int(document["environment"].get("nccl_bytes") or 0)
    if is_emulated(document["environment"]):
        context = format_size((gap["context_bytes"] or 0) - nccl)
        return [
            ("context", context, "the allowance for the CUDA context and libraries"),
            *([("NCCL", format_size(nccl), NCCL_MEANING)] if nccl else []),
            ("device", size_text(gap["system_bytes"]), "about what nvidia-smi would show"),
        ]
    return [
        ("rest", size_text(gap["rest_bytes"]), "outside torch's allocator:"),
        Term("this process", size_text(gap["context_bytes"]), "the CUDA context and libraries"),
        Term("others", size_text(gap["other_process_bytes"]), "other processes"),
        ("device", size_text(gap["system_bytes"]), "as in nvidia-smi"),
        *([("NCCL", format_size(nccl), f"on top: {NCCL_MEANING}")] if nccl else []),
    ]
