"""The saved tensors as the items of a knapsack, for the solvers of PyTorch's partitioner."""

from __future__ import annotations

from typing import Any

from inspector.export.dataflow import Dataflow
from inspector.export.source import Source
from inspector.loading import ProfileOrPath


def knapsack(profile: ProfileOrPath) -> dict[str, list[Any]]:
    """Parallel lists with an entry for each saved activation, in the order they were made.

    `memory` sums to 1, as torch's solvers expect: `dp_knapsack(memory, runtime, 0.5)` keeps half.
    """
    source = Source(profile)
    flow = Dataflow(source)
    numbers = [n for made in source.made for n in made if n in source.kept and source.size([n])]
    items = [flow.contents[number] for number in numbers]
    rows = [source.rows[source.storages[number]["maker"] or 0] for number in numbers]
    saved, total = {item["id"] for item in items}, source.size(numbers)
    return {
        "memory": [item["bytes"] / total for item in items],
        "runtime": [_time_to_remake(flow, item["id"], saved) for item in items],
        "bytes": [item["bytes"] for item in items],
        "node": [row["node"] for row in rows],
        "module": [row["module"] for row in rows],
        "data": [item["id"] for item in items],
    }


def _time_to_remake(flow: Dataflow, item: int, saved: set[int]) -> float:
    """The time to recompute an item from the other saved tensors, through unsaved results."""
    steps, due = set(), [item]
    while due:
        maker = flow.data[due.pop()]["maker"]
        if maker is not None and maker not in steps:
            steps.add(maker)
            due += (data for data in flow.compute[maker]["inputs"] if data not in saved)
    return sum(flow.compute[step]["time_ms"] for step in sorted(steps))
