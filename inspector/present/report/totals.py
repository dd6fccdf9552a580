"""The figures at the top of a report. They are the command line's, and no name is used twice."""

from __future__ import annotations

from typing import NamedTuple

from inspector.present.report.contents import Contents
from inspector.present.screen.fit import job_lines, verdict_parts
from inspector.present.screen.profile import profile_totals
from inspector.present.screen.run import run_totals
from inspector.present.screen.text import Figure, Figures, Term
from inspector.results.provenance import is_from_snapshot
from inspector.results.schema import Environment, RunDocument
from inspector.results.sizes import format_size
from inspector.results.trace import Trace


class GpuUse(NamedTuple):
    """The fullest measure of the step that is known, against the GPU's memory."""

    name: str
    nbytes: int
    capacity_bytes: int
    left_out: str


def totals_of(contents: Contents) -> list[Figures]:
    """A group of figures for each result. Where two have a figure, the earlier one's is shown."""
    groups = []
    if contents.fit:
        verdict = next(part for part in verdict_parts(contents.fit) if isinstance(part, Figures))
        terms = [row.name for row in verdict.rows if isinstance(row, Term)]
        footer = f"needs = {' + '.join(terms)}" if terms else ""
        # The page has its own places for warnings.
        groups.append(verdict._replace(footer=footer, preface=job_lines(contents.fit)))
    if contents.run:
        groups.append(_run_figures(contents.run, contents.traces["run"], bool(contents.fit)))
    if contents.profile:
        figures = profile_totals(contents.profile, contents.traces.get("profile"))
        if contents.run:  # these are of another span than the run's
            figures = _without(figures, {Figure.PEAK, Figure.RESIDENT, Figure.RISE})
            figures = figures._replace(footer="")
        groups.append(figures)
    if capacity := capacity_of(contents):
        groups = [_without(group, {Figure.CAPACITY}) for group in groups]
        row = Figure.CAPACITY, format_size(capacity), "of the GPU"
        groups[0] = groups[0]._replace(rows=[*groups[0].rows, row])
    return groups


def _run_figures(run: RunDocument, trace: Trace, has_fit: bool) -> Figures:
    figures = run_totals(run, trace)
    if has_fit:  # the verdict has the allocator's figures, from all of its steps
        rows = _without(figures, {Figure.ALLOCATED, Figure.RESERVED}).rows
        return Figures("The tensors of one step, tracked as a block", rows)
    if "script" in run or is_from_snapshot(run["environment"]):
        return figures
    return figures._replace(heading=f"The tracked block, {figures.heading}")


def _without(figures: Figures, keys: set[Figure]) -> Figures:
    return figures._replace(rows=[row for row in figures.rows if row[0] not in keys])


def _environment(contents: Contents) -> Environment:
    step = contents.fit or contents.run or contents.profile
    assert step
    return step["environment"]


def capacity_of(contents: Contents) -> int | None:
    if contents.fit:
        return contents.fit["capacity_bytes"]
    return int(_environment(contents).get("gpu_total_bytes") or 0) or None


def reserved_of(contents: Contents) -> int | None:
    step = contents.fit or contents.run
    return step["reserved_bytes"] if step else None


def gpu_use(contents: Contents) -> GpuUse | None:
    if not (capacity := capacity_of(contents)):
        return None
    if contents.fit:
        needed = contents.fit["needed_bytes"]
        return None if needed is None else GpuUse("what the job needs", needed, capacity, "")
    if contents.run:
        total = sum(contents.run["at_peak"].values())
        if (reserved := reserved_of(contents)) and reserved >= total:
            return GpuUse("reserved memory", reserved, capacity, "CUDA's context comes on top.")
        left_out = "The allocator's cache and CUDA's context come on top."
    else:
        assert contents.profile
        total = contents.profile["resident_bytes"] + contents.profile["peak_bytes"]
        left_out = "An optimizer's state, the allocator's cache and CUDA's context come on top."
    return GpuUse("the peak", total, capacity, left_out)
