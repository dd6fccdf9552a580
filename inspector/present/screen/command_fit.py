"""The answers of `fit` for a command, on one screen. The verdict is shown before the rest."""

from __future__ import annotations

from inspector.present.screen import text
from inspector.present.screen.command_remedies import remedy_parts
from inspector.present.screen.fit import largest_text, outside_meaning, stages_table
from inspector.present.screen.holders import holders_table
from inspector.present.screen.peak import category_cells, line_cells
from inspector.present.screen.script import PAGED_MEANING, routing_rows, shown_moment
from inspector.present.screen.step_time import fit_time_text
from inspector.present.screen.verdict import fit_headline, moment_cells
from inspector.results.fit_schema import FitDocument
from inspector.results.gpu_rows import doubts
from inspector.results.result import document_of
from inspector.results.run import Run, holders_of, trace_of
from inspector.results.sizes import format_size


def verdict_parts(document: FitDocument, run: Run | None = None) -> text.Parts:
    """With the `run`, the tensors of the worst moment have their lines."""
    preface = [
        text.warnings(document),
        *text.notes_among(document, doubts(document)),
    ]
    tables = stages_table(document) | {"The peak of each moment": moment_cells(document["moments"])}
    if run is None:
        sizes = sorted((document["at_peak"] or {}).items(), key=lambda pair: -pair[1])
        total = sum(size for _, size in sizes)
        cells = [{**text.size_cells("size", n, total), "category": name} for name, n in sizes if n]
        tables["Alive at the peak"] = cells
    else:
        time, when = shown_moment(document_of(run), trace_of(run))
        tables |= holders_table(holders_of(run), document_of(run))
        tables[f"Alive {when}"] = category_cells(trace_of(run), time)
        tables["By the line that made it"] = line_cells(trace_of(run), time)
    return [
        fit_headline(document),
        text.Figures("", figure_rows(document), preface=preface),
        fit_time_text(document),
        tables,
    ]


def figure_rows(document: FitDocument) -> list[text.Row]:
    capacity = (text.Figure.CAPACITY, format_size(document["capacity_bytes"]), "of the GPU")
    needed, outside = document["needed_bytes"], document["outside_bytes"]
    allocated, reserved = document["allocated_bytes"] or 0, document["reserved_bytes"] or 0
    if needed is None:
        least = format_size(document["at_least_bytes"] or document["capacity_bytes"])
        return [capacity, ("needs", "more", f"than {least}")]
    terms = [
        (text.Figure.ALLOCATED, allocated, "at the peak: tensors, and cuBLAS's workspaces"),
        ("cached", reserved - allocated, "reserved by torch's allocator beyond that"),
        ("foreseen", needed - reserved - outside, "what grows later, and what other ranks add"),
        ("outside", outside, outside_meaning(document["environment"])),
    ]
    rows: list[text.Row] = [capacity, ("needs", format_size(needed), "at its worst:")]
    rows += (text.Term(name, format_size(size), meaning) for name, size, meaning in terms if size)
    rows += routing_rows(document["environment"])
    if paged := document["environment"].get("paged_bytes"):
        rows.append(("paged", format_size(int(paged)), PAGED_MEANING))
    return rows


def answer_parts(document: FitDocument) -> text.Parts:
    return [
        largest_text(document),
        *remedy_parts(document),
        text.notes(document, but=doubts(document)),
    ]
