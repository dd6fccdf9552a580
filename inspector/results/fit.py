"""Whether a job fits a GPU, and what to change."""

from __future__ import annotations

import functools
import json
from typing import TYPE_CHECKING

from inspector.results.files import csv_files, json_text
from inspector.results.fit_schema import FitDocument, GpuRow, LayoutRow, RemedyRow
from inspector.results.frames import frame_of
from inspector.results.result import MeasuredResult
from inspector.results.schema import Moment, PipelineRow, StepTime

if TYPE_CHECKING:
    import pandas as pd


class Fit(MeasuredResult[FitDocument]):
    """Whether a job fits, as `inspector fit --out` wrote it. Sizes are in bytes."""

    @property
    def fits(self) -> bool | None:
        """None if what could not be measured could decide it."""
        return self._document["fits"]

    @property
    def needed_bytes(self) -> int | None:
        """What the allocator reserves, and what is outside it. None if a real GPU ran out."""
        return self._document["needed_bytes"]

    @property
    def capacity_bytes(self) -> int:
        return self._document["capacity_bytes"]

    @property
    def at_peak(self) -> dict[str, int] | None:
        at_peak = self._document["at_peak"]
        return at_peak and dict(at_peak)

    @property
    def recommended(self) -> int | None:
        """The largest batch, or sequence, that leaves the margin free. 0 if none does."""
        return self._document["recommended"]

    @property
    def largest(self) -> int | None:
        """The largest batch, or sequence, that fits with no remedy. 0 if none does."""
        return self._document["largest"]

    @property
    def command(self) -> list[str] | None:
        """The words of the command that was run. None for a target."""
        command = self._document["command"]
        return command and list(command)

    @property
    def not_reached(self) -> list[str]:
        """What a command's job will do, and was not seen, such as `evaluation` or `saving`."""
        return list(self._document["not_reached"])

    @functools.cached_property
    def moments(self) -> pd.DataFrame:
        """A row for the peak of each kind of thing that a command's job does, highest first."""
        return frame_of(self._document["moments"], Moment)

    @property
    def step_seconds(self) -> float | None:
        """The time of a steady optimizer step. On an emulated GPU it is an estimate."""
        return self._document["step_seconds"]

    @property
    def step_time(self) -> StepTime | None:
        """That estimate with its expected error, and where the time goes."""
        return self._document["step_time"]

    @property
    def job_seconds(self) -> float | None:
        """The time of all of a command's optimizer steps, if their number is known."""
        return self._document["job_seconds"]

    @functools.cached_property
    def remedies(self) -> pd.DataFrame:
        """A row per remedy that fits. The cheapest of those that keep the results comes first."""
        return frame_of(self._document["remedies"], RemedyRow).astype({"step_seconds": "float64"})

    @functools.cached_property
    def layouts(self) -> pd.DataFrame:
        """A row per layout that `--shard auto` has found to fit, quickest first."""
        return frame_of(self._document["layouts"], LayoutRow)

    @functools.cached_property
    def gpus(self) -> pd.DataFrame:
        """A row per GPU, if several were asked about or one has a price."""
        return frame_of(self._document["gpus"], GpuRow)

    @functools.cached_property
    def stages(self) -> pd.DataFrame:
        """A row per stage of a pipeline."""
        return frame_of(self._document["stages"], PipelineRow)

    def _as_json(self) -> FitDocument:
        return self._document


def files_of(fit: Fit) -> dict[str, str]:
    table = fit.remedies.drop(columns="settings")
    for name in ("command", "launch_line", "changes", "caveats"):  # lists, which a program reads
        table[name] = [json.dumps(each) if each else None for each in table[name]]
    tables = {"remedies": table}
    if rows := fit._document["gpus"]:
        tables["gpus"] = fit.gpus.assign(borrowed_from=[" ".join(r["borrowed_from"]) for r in rows])
    if fit._document["layout_search"]:
        cells = {name: [*map(json.dumps, fit.layouts[name])] for name in ("shard_set", "flags")}
        tables["layouts"] = fit.layouts.assign(**cells)
    return {**csv_files(tables), "fit.json": json_text(fit._document)}
