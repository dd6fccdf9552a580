"""The grid's keys that make each point a whole training step, which is tracked."""

from collections.abc import Collection
from typing import Any

from inspector.jobs.layout import sizes_in
from inspector.jobs.placement import MAX_RANKS
from inspector.results.errors import InspectorError
from inspector.results.optimizers import find_optimizer
from inspector.studies.sweep.grid import Grid

TRAINING_KEYS = ("optimizer", "ranks", "shard")  # each is a field of `Job`


def training_keys(grid: Grid, taken: Collection[str]) -> list[str]:
    """Those of the grid that no target has `taken` as its own, with their values checked."""
    keys = [key for key in TRAINING_KEYS if key in grid.axes and key not in taken]
    if "shard" in keys and "ranks" not in keys:
        raise InspectorError("The grid's shard needs a number of ranks, as in ranks = 8.")
    for key in keys:
        for value in grid.axes[key]:
            job_field(key, value)
    return keys


def job_field(key: str, value: Any) -> Any:
    """A training key's value as a `Job` has it."""
    if key == "optimizer":
        return find_optimizer(str(value)).name
    if key == "shard":
        if "pp" in sizes_in(kind := str(value).strip().lower()):
            raise InspectorError(
                f"A sweep's point is one rank, and the stages of {kind} differ. Use `inspector "
                "track` or `inspector fit`, which play them all."
            )
        return kind
    if not (type(value) is int and 1 <= value <= MAX_RANKS):
        raise InspectorError(f"ranks cannot be {value!r}. Give a whole number up to {MAX_RANKS:,}.")
    return value
