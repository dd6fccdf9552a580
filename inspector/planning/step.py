"""The unplanned step, laid out along its places: the moments at which the peak could fall."""

from __future__ import annotations

import bisect
import collections
import itertools

import numpy

from inspector.profile import graph_of
from inspector.schema import Document


class StepModel:
    """A storage is alive from the place `born` up to, but not at, the place of its death."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.graph = graph = graph_of(document)
        self.nodes, self.storages = nodes, storages = graph["nodes"], graph["storages"]
        self.calls = [graph["calls"][node["call"]] for node in nodes]
        self.times = [row["time_fwd_ms"] or 0.0 for row in document["nodes"]]

        self._order = [*range(len(nodes)), *graph["backward_order"]]
        levels = [node["forward_levels"] for node in nodes]
        levels += [nodes[index]["backward_levels"] for index in graph["backward_order"]]
        # The first place of each node's forward, and then of each backward.
        self.starts = [0, *itertools.accumulate(map(len, levels))]
        self.backward_starts = dict(
            zip(graph["backward_order"], self.starts[len(nodes) :], strict=False)
        )
        self.end = self.starts[-1]
        self.used, self.scratch = numpy.array([*itertools.chain(*levels)], dtype="int64").T

        granule = graph["granule_bytes"]
        self.sizes = [-(-storage["bytes"] // granule) * granule for storage in storages]
        self.born = {n: s["born"] for n, s in enumerate(storages) if s["born"] is not None}
        self.made: list[list[int]] = [[] for _ in nodes]
        for number in self.born:
            self.made[storages[number]["maker"] or 0].append(number)

        # What no checkpoint changes, and by node, the keeps that one would drop with their ends.
        self.least_death = {n: self.place_or_end(storages[n]["dropped"]) for n in self.born}
        self.droppable: list[dict[int, int]] = [{} for _ in nodes]
        self.keepers: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for index, node in enumerate(nodes):
            for number, until, is_droppable in node["keeps"]:
                if is_droppable:
                    end = max(self.place_or_end(until), self.droppable[index].get(number, 0))
                    self.droppable[index][number] = self.keepers[number][index] = end
                elif number in self.born:
                    self.least_death[number] = max(
                        self.least_death[number], self.place_or_end(until)
                    )
        self.death = {
            number: max([least, *self.keepers[number].values()])
            for number, least in self.least_death.items()
        }

    def place_or_end(self, place: int | None) -> int:
        return self.end if place is None else min(place, self.end)

    def is_cast(self, number: int) -> bool:
        """Whether a storage is autocast's cached copy of a weight."""
        maker = self.storages[number]["maker"]
        return maker is not None and self.calls[maker]["op"] == "autocast"

    def node_at(self, place: int) -> tuple[int, bool]:
        """The node that runs at a place, and whether it is in backward."""
        position = bisect.bisect_right(self.starts, place) - 1
        return self._order[position], position >= len(self.nodes)
