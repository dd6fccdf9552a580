"""Whether a job fits a GPU, and what to change."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from inspector.results.files import csv_files, json_text
from inspector.results.fit_schema import FitDocument, RemedyRow
from inspector.results.frames import frame_of
from inspector.results.result import MeasuredResult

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

    @functools.cached_property
    def remedies(self) -> pd.DataFrame:
        """A row per remedy that fits. The cheapest of those that keep the results comes first."""
        return frame_of(self._document["remedies"], RemedyRow)

    def _as_json(self) -> FitDocument:
        return self._document


def files_of(fit: Fit) -> dict[str, str]:
    table = fit.remedies.drop(columns="settings")
    return {**csv_files({"remedies": table}), "fit.json": json_text(fit._document)}
