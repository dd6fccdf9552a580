"""`inspector sweep`."""

from __future__ import annotations


def sweep() -> None:
    """Measure every point of a grid, into a CSV file."""
