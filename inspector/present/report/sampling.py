"""Choosing the moments of a step that its chart shows, and where."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from inspector.results.trace import Trace

_MAX_SAMPLES = 1500


def sampled(trace: Trace, marked: int) -> dict[str, Any]:
    """The chart's data at `marked` and at each stretch's highest moment, so no spike is lost."""
    totals, phases = trace.total, [row["phase"] for row in trace.event_rows]
    positions = _positions(totals)
    stretches = pd.Series(totals).groupby((positions * _MAX_SAMPLES).astype(int))
    moments = sorted({0, marked, *stretches.idxmax().tolist(), len(totals) - 1})
    return {
        "moments": moments,
        "positions": positions[moments].round(6).tolist(),
        "peak": moments.index(trace.peak),
        "marked": moments.index(marked),
        "bands": {
            name: band[moments].tolist() for name, band in trace.by_category.items() if band.any()
        },
        "phases": _starts(phases, positions),
        "steps": _starts([trace.step_at(time) for time in range(trace.end)], positions),
    }


def _starts(labels: Sequence[Any], positions: NDArray[np.float64]) -> list[tuple[float, Any]]:
    """Where each run of equal labels begins."""
    starts = (at for at, label in enumerate(labels) if not at or label != labels[at - 1])
    return [(round(positions[max(at - 1, 0) : at + 1].mean(), 6), labels[at]) for at in starts]


def _positions(totals: NDArray[np.int64]) -> NDArray[np.float64]:
    """Each moment's place from 0 to 1, mostly by bytes moved, so tiny events take little room."""
    moved = np.abs(np.diff(totals)).astype(float)
    distances = np.concatenate([[0], (moved + moved.sum() / len(totals) / 4 + 1).cumsum()])
    return distances / max(distances[-1], 1)
