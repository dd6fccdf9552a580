"""The layouts of `--shard auto`: their table, and a plot of their time against their memory."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from inspector.present.screen import layouts
from inspector.present.screen.step_time import duration_text
from inspector.present.screen.text import Numeric
from inspector.results.fit_schema import FitDocument, LayoutRow
from inspector.results.sizes import format_size

_TICKS = 5
_PADDING = 0.08  # of an axis, beyond its outermost points


class PlotPoint(NamedTuple):
    """Its place is in percent of the plot, from the left and from the bottom."""

    x: float
    y: float
    label: str  # its number in the table, if it is there
    words: str
    fits: bool


class PlotAxis(NamedTuple):
    low: float
    high: float

    @staticmethod
    def around(values: list[float]) -> PlotAxis:
        room = _PADDING * max(max(values) - min(values), max(values) / 4)
        return PlotAxis(max(min(values) - room, 0), max(values) + room)

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self, unit: float) -> list[float]:
        """Round numbers of the unit."""
        least = (self.high - self.low) / unit / _TICKS
        power = 10 ** math.floor(math.log10(least))
        step = unit * next(n * power for n in (1, 2, 5, 10) if n * power >= least)
        return [step * n for n in range(math.ceil(self.low / step), int(self.high / step) + 1)]


def layout_section(fit: FitDocument) -> dict[str, Any]:
    cells = layouts.layout_cells(fit)
    return {
        "title": layouts.table_title(fit),
        "cells": cells,
        "numeric": [name for name in cells[0] if isinstance(name, Numeric)],
        "rows": layouts.shown_rows(fit),
        "remarks": layouts.layout_remarks(fit),
        "code": layouts.search_of(fit)["code"],
        "plot": _plot(fit),
    }


def _plot(fit: FitDocument) -> dict[str, Any] | None:
    shown, capacity = layouts.shown_rows(fit), fit["capacity_bytes"]
    rows = [*(layouts.search_of(fit)["others"] if fit["layouts"] else []), *shown]
    figures = [(row, row["needed_bytes"], row["step_seconds"]) for row in rows]
    known = [(row, need, seconds) for row, need, seconds in figures if need and seconds]
    if not known:
        return None
    x = PlotAxis.around([capacity, *(need for _, need, _ in known)])
    y = PlotAxis.around([seconds for *_, seconds in known])
    points = [
        PlotPoint(
            x.percent(need),
            y.percent(seconds),
            str(shown.index(row) + 1) if row in shown else "",
            f"{_name(row)}: {format_size(need)}, {duration_text(seconds)}",
            row["fits"] is not False,
        )
        for row, need, seconds in known
    ]
    return {
        "points": points,
        "x_ticks": [(x.percent(each), f"{each / 2**30:,g} GiB") for each in x.ticks(2**30)],
        "y_ticks": [(y.percent(each), duration_text(each)) for each in y.ticks(1)],
        "capacity": x.percent(capacity),
        "limit": max(x.percent(layouts.limit_bytes(fit)), 0),
    }


def _name(row: LayoutRow) -> str:
    facts = row["shard"], row["batch"] and f"batch {row['batch']}", row["schedule"], row["remedy"]
    return ", ".join(str(each) for each in facts if each)
