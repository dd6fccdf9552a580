"""A tracked run on one screen."""

from __future__ import annotations

from typing import cast

from inspector.present.screen import text
from inspector.present.screen.peak import peak_tables, place_text
from inspector.present.screen.rank_tables import spread_tables
from inspector.present.screen.script import NCCL_MEANING, script_parts, script_totals
from inspector.present.screen.snapshot import snapshot_gap, snapshot_totals
from inspector.present.screen.text import Cells
from inspector.results.names import line_text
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
        {"Highest total in each phase": _phase_cells(trace), **peak_tables(trace)},
        gap_figures(document),
        text.messages("Note", document["notices"], "the run's 'notices'"),
    ]


def run_totals(document: RunDocument, trace: Trace) -> text.Figures:
    if is_from_snapshot(document["environment"]):
        return snapshot_totals(document, trace)
    if "script" in document:
        return script_totals(document, trace)
    total = sum(document["at_peak"].values())
    peak, resident = document["peak_bytes"], document["resident_bytes"]
    event = document["peak_event"]
    when = f"in {place_text(trace.event_rows[event])}" if event else "as the block began"
    freed = "; less than the sum, as resident memory was freed" if total < peak + resident else ""
    environment, tensors = document["environment"], len(trace.storages)
    device = device_text(environment) + rank_text(environment)
    rows = [
        ("resident", format_size(resident), "there before the block"),
        ("peak", format_size(peak), "the most that the block had allocated at one time"),
        ("total", format_size(total), f"{when}{freed}"),
    ]
    for name, meaning in (
        ("allocated", "max_memory_allocated: with cuBLAS's workspaces and any other tensors"),
        ("reserved", "max_memory_reserved: with the blocks that the allocator has cached"),
    ):
        if (size := document.get(f"{name}_bytes")) is not None:
            rows.append((name, format_size(cast(int, size)), meaning))
    codes = {each["code"] for each in document.get("notice_codes", ())}
    ending = next((words for code, words in _ENDINGS.items() if code in codes), "")
    return text.Figures(f"{document['model']} on {device}{ending}: {tensors:,} storages", rows)


def _phase_cells(trace: Trace) -> list[Cells]:
    highest: dict[str, tuple[int, EventRow]] = {}
    for total, event in zip(trace.total[1:].tolist(), trace.event_rows[1:], strict=True):
        if event["phase"] not in highest or total > highest[event["phase"]][0]:
            highest[event["phase"]] = (total, event)
    return [
        {
            "total": format_size(total),
            "phase": phase,
            "op": text.op_text(event["op"]),
            "module": "" if event["module"] is None else text.folded([event["module"]]),
            "line": line_text(event["source"]),
        }
        for phase, (total, event) in highest.items()
    ]


def gap_figures(document: RunDocument) -> text.Figures:
    if is_from_snapshot(document["environment"]):
        return snapshot_gap(document)
    gap = document["gap"]
    rows: list[tuple[str, int | None, str]] = [("tensors", gap["tensor_bytes"], "tracked above")]
    if document["environment"].get("device") == "cpu":
        rest = "Python, libraries, other tensors, and freed memory that malloc keeps"
        rows += [("rest", gap["rest_bytes"], rest), ("RSS", gap["system_bytes"], "as in top")]
    else:
        rows += [
            ("other tensors", gap["other_tensor_bytes"], "unused by the block, and workspaces"),
            ("reserve", gap["reserve_bytes"], "freed, and cached by torch's allocator"),
            *_outside_the_allocator(document),
        ]
    shown = [(n, "unknown" if size is None else format_size(size), why) for n, size, why in rows]
    return text.Figures("At the end of the block", shown)


def _outside_the_allocator(document: RunDocument) -> list[tuple[str, int | None, str]]:
    gap, nccl = document["gap"], document["environment"].get("nccl_bytes")
    if is_emulated(document["environment"]):
        return [
            (
                "context",
                (gap["context_bytes"] or 0) - int(nccl or 0),
                "the allowance for the CUDA context and libraries",
            ),
            *([("NCCL", int(nccl), NCCL_MEANING)] if nccl else []),
            ("device", gap["system_bytes"], "about what nvidia-smi would show"),
        ]
    return [
        ("rest", gap["rest_bytes"], "outside torch's allocator:"),
        ("  this process", gap["context_bytes"], "the CUDA context and libraries"),
        ("  others", gap["other_process_bytes"], "other processes"),
        ("device", gap["system_bytes"], "as in nvidia-smi"),
        *([("NCCL", int(nccl), f"on top: {NCCL_MEANING}")] if nccl else []),
    ]
