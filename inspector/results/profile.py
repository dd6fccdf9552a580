"""The result of an inspection: its totals and tables."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any

from inspector.results import schema
from inspector.results.advised import Advised
from inspector.results.errors import InspectorError
from inspector.results.files import csv_files, json_text
from inspector.results.frames import frame_of
from inspector.results.result import MeasuredResult
from inspector.results.trace import Trace

if TYPE_CHECKING:
    import pandas as pd


class Profile(Advised, MeasuredResult[schema.ProfileDocument]):
    """What one training step keeps in memory. Made by `inspect` or `load`.

    Sizes are in bytes. An unknown value is missing, never zero.
    """

    @property
    def held_bytes(self) -> int:
        """Allocated during forward and alive at its end, with only the loss kept."""
        self._warn_if_estimated()
        return self._document["held_bytes"]

    @property
    def peak_bytes(self) -> int:
        """The most bytes allocated during the step that are alive at one time."""
        self._warn_if_estimated()
        return self._document["peak_bytes"]

    @property
    def resident_bytes(self) -> int:
        """Weights, buffers and inputs: what was there before the step."""
        return self._document["resident_bytes"]

    @functools.cached_property
    def _trace(self) -> Trace | None:
        from inspector.simulation.prediction import predicted_trace

        return predicted_trace(self._document) if self._document["graph"] else None

    @property
    def at_peak(self) -> dict[str, int] | None:
        """Bytes by category at the peak, resident memory included. None in format 1."""
        self._warn_if_estimated()
        return self._trace.at_peak if self._trace else None

    @property
    def peak_event(self) -> dict[str, Any] | None:
        """The `event` that sets the peak, with its `phase`, `op`, `module` and `source`."""
        return self._trace.peak_event if self._trace else None

    @functools.cached_property
    def nodes(self) -> pd.DataFrame:
        """A row per call, in execution order."""
        return frame_of(self._document["nodes"], schema.NodeRow)

    @functools.cached_property
    def saved(self) -> pd.DataFrame:
        """A row per storage that backward keeps, largest first."""
        return frame_of(self._document["saved"], schema.SavedRow)

    @functools.cached_property
    def modules(self) -> pd.DataFrame:
        """A row per module, children included."""
        return frame_of(self._document["modules"], schema.ModuleRow)

    @property
    def meter(self) -> str:
        """'cpu-allocator', 'cuda-allocator' or 'process'."""
        return self._document["meter"]

    @property
    def resolution_bytes(self) -> int:
        """The smallest difference that the meter can tell."""
        return self._document["resolution_bytes"]

    @property
    def verification(self) -> schema.Verification | None:
        """`held_bytes` and `peak_bytes` of a plain step, if `verify=True` ran one."""
        return self._document["verification"]

    @property
    def unmeasured(self) -> list[str]:
        """Each region that could not be measured, and why. If any, the totals are estimates."""
        return list(self._document["unmeasured"])

    def _as_json(self) -> dict[str, Any]:
        at_peak = self._trace and self._trace.at_peak
        derived = {"at_peak": at_peak, "peak_event": self.peak_event, "advice": self._advice_rows}
        return {**self._document, **derived}

    def _warn_if_estimated(self) -> None:
        if unmeasured := self._document["unmeasured"]:
            warnings.warn(
                f"This total is an estimate. Not measured: {unmeasured[0]} See profile.unmeasured.",
                stacklevel=3,
            )


def trace_of(profile: Profile) -> Trace | None:
    return profile._trace


def graph_of(document: schema.ProfileDocument) -> schema.GraphRecord:
    if document["graph"] is None:
        raise InspectorError(
            "This profile was saved in format 1, which has the tables but not the graph. Measure "
            "the model again."
        )
    return document["graph"]


def files_of(profile: Profile) -> dict[str, str]:
    tables = {"nodes": profile.nodes, "saved": profile.saved, "modules": profile.modules}
    return {**csv_files(tables), "profile.json": json_text(profile._document)}
