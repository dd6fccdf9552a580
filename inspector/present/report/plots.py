"""Plots, which need the extra `plot`."""

from __future__ import annotations

import io
from typing import Any

import pandas as pd

from inspector.results.errors import InspectorError, describe


def new_figure() -> Any:
    """An empty figure, made without pyplot, which would choose a backend for the whole process."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InspectorError(
            f"A plot needs matplotlib ({describe(error)}). Install it with: pip install matplotlib"
        ) from error
    return Figure(figsize=(7, 4.2), layout="constrained")


def frontier_png(frontier: pd.DataFrame, model: str) -> bytes:
    figure, image = new_figure(), io.BytesIO()
    axes = figure.subplots()
    axes.plot(frontier["needed_bytes"] / 2**20, frontier["extra_time_percent"], marker="o")
    axes.set(xlabel="Memory needed (MiB)", ylabel="Extra time (% of a step)")
    axes.set_title(model, parse_math=False)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.savefig(image, format="png", dpi=150)
    return image.getvalue()
