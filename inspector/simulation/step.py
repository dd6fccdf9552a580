"""The one simulation: playing a profile's actions in order, to learn what is alive when."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy

from inspector.results.profile import graph_of
from inspector.results.schema import ProfileDocument, StorageRecord
from inspector.results.sizes import allocated_size

Direction = Literal["forward", "backward"]


class LiveRange(NamedTuple):
    """Bytes that are alive from the tick `start` up to, but not at, `stop`."""

    start: int
    stop: int
    nbytes: int


@dataclass
class Change:
    """How a schedule differs from the measured one."""

    calls: list[range] = field(default_factory=list)  # of nodes, whose droppable keeps it drops
    holds: dict[int, int] = field(default_factory=dict)  # by storage: until which tick
    extras: list[LiveRange] = field(default_factory=list)  # memory that only this schedule has
    # Each runs just before a tick, and peaks so many bytes above what is alive there.
    recomputations: list[tuple[int, int]] = field(default_factory=list)

    def hold(self, number: int, until: int) -> None:
        self.holds[number] = max(until, self.holds.get(number, 0))


class Simulation:
    """A step's storages over ticks: one as each stage begins, and one after each of its actions.

    A storage is alive from the tick `born` up to, but not at, its `death`.
    """

    def __init__(self, document: ProfileDocument) -> None:
        self.document, self.rows = document, document["nodes"]
        self.graph = graph = graph_of(document)
        self.nodes, self.storages = nodes, storages = graph["nodes"], graph["storages"]
        self.calls = [graph["calls"][node["call"]] for node in nodes]
        self.schedule: list[tuple[int, Direction]] = [(i, "forward") for i in range(len(nodes))]
        self.schedule += [(index, "backward") for index in graph["backward_order"]]

        self.starts: list[int] = []  # of each entry of the schedule, and then the end
        self.stage_starts: list[int] = []
        ticks: dict[str, dict[int, int]] = {"allocate": {}, "drop": {}, "release": {}}
        tick = 0
        for index, direction in self.schedule:
            self.starts.append(tick)
            for stage in nodes[index][direction]:
                self.stage_starts.append(tick)
                for verb, number in stage:
                    ticks[verb][number] = tick = tick + 1
                tick += 1
        self.starts.append(tick)
        self.forward_end, self.end = self.starts[len(nodes)], tick
        self.backward_starts = dict(
            zip(graph["backward_order"], self.starts[len(nodes) :], strict=False)
        )
        self.born = ticks["allocate"]
        self.dropped = {number: ticks["drop"].get(number, tick) for number in self.born}

        # By node, what its forward allocates.
        self.made: list[list[int]] = [[] for _ in nodes]
        self.temporaries: list[list[int]] = [[] for _ in nodes]
        for number in sorted(self.born):
            storage = storages[number]
            if storage["kind"] == "activation":
                self.made[storage["maker"] or 0].append(number)
            elif storage["kind"] == "temporary" and self.born[number] < self.forward_end:
                self.temporaries[storage["maker"] or 0].append(number)

        # By node, each keep's storage and end: all, and those that a checkpoint would drop.
        self.keeps: list[list[tuple[int, int, bool]]] = [[] for _ in nodes]
        self.droppable: list[dict[int, int]] = [{} for _ in nodes]
        self.keepers: dict[int, dict[int, int]] = collections.defaultdict(dict)
        self.least_death = dict(self.dropped)  # whatever is checkpointed
        for keep, (index, number, is_droppable) in enumerate(graph["keeps"]):
            end = ticks["release"].get(keep, tick)
            self.keeps[index].append((number, end, is_droppable))
            if is_droppable:
                end = max(end, self.droppable[index].get(number, 0))
                self.droppable[index][number] = self.keepers[number][index] = end
            elif number in self.born:
                self.least_death[number] = max(self.least_death[number], end)
        self.death = self.least_death | {
            number: self.death_without(number, ()) for number in self.keepers.keys() & self.born
        }

    def size_of(self, storage: StorageRecord) -> int:
        return allocated_size(storage, self.graph)

    def size_of_unlisted(self, nbytes: int) -> int:
        """What bytes take that are not among the graph's storages."""
        return nbytes

    @functools.cached_property
    def sizes(self) -> list[int]:
        return list(map(self.size_of, self.storages))

    @functools.cached_property
    def used(self) -> list[set[int]]:
        """By node, the storages of its operands."""
        return [{n for numbers, _ in node["operands"] for n in numbers} for node in self.nodes]

    @functools.cached_property
    def casts(self) -> set[int]:
        """The storages that are autocast's cached copies of weights."""
        makers = ((number, storage["maker"]) for number, storage in enumerate(self.storages))
        return {n for n, i in makers if i is not None and self.calls[i]["op"] == "autocast"}

    @functools.cached_property
    def levels(self) -> numpy.ndarray:
        """The bytes that the step has allocated, at each tick."""
        lives = (LiveRange(born, self.death[n], self.sizes[n]) for n, born in self.born.items())
        return levels_of(lives, range(self.end))

    def levels_under(self, changes: Iterable[Change]) -> numpy.ndarray:
        """The levels of a changed schedule, and then again with each tick's recomputation."""
        joint, recomputing = Change(), numpy.zeros(self.end, "int64")
        for change in changes:
            joint.calls += change.calls
            joint.extras += change.extras
            for number, until in change.holds.items():
                joint.hold(number, until)
            for tick, nbytes in change.recomputations:
                recomputing[tick] += nbytes
        levels = self.levels + levels_of(self.differences(joint), range(self.end))
        return numpy.concatenate([levels, levels + recomputing])

    def differences(self, change: Change) -> list[LiveRange]:
        """What a change adds to the levels. A range that stops before it starts takes away."""
        covered = set[int]().union(*change.calls)
        lives = list(change.extras)
        for number in {*change.holds, *(n for index in covered for n in self.droppable[index])}:
            if number in self.born:
                death = max(self.death_without(number, covered), change.holds.get(number, 0))
                lives.append(LiveRange(self.death[number], death, self.sizes[number]))
        return lives

    def death_without(self, number: int, checkpointed: Container[int]) -> int:
        """When a storage would die if these nodes dropped what they save."""
        others = (end for end, index in self._last_first[number] if index not in checkpointed)
        return max(self.least_death[number], next(others, 0))

    @functools.cached_property
    def _last_first(self) -> dict[int, list[tuple[int, int]]]:
        """`keepers` by their ends, because a mask may have one in every block."""
        ordered = collections.defaultdict(list)
        for number, ends in self.keepers.items():
            ordered[number] = sorted(((end, index) for index, end in ends.items()), reverse=True)
        return ordered

    def position_at(self, tick: int) -> int:
        """The entry of the schedule that is running at a tick."""
        return bisect.bisect_right(self.starts, tick) - 1

    def stage_at(self, tick: int) -> int:
        return bisect.bisect_right(self.stage_starts, tick) - 1


def levels_of(lives: Iterable[LiveRange], ticks: range) -> numpy.ndarray:
    """The bytes of these ranges at each of these ticks."""
    return sum_of(numpy.fromiter(itertools.chain(*lives), "int64").reshape(-1, 3), ticks)


def sum_of(table: numpy.ndarray, ticks: range) -> numpy.ndarray:
    """`levels_of` for a table with a row for each range."""
    starts, stops = table[:, :2].clip(ticks.start, ticks.stop).T - ticks.start
    changes = numpy.zeros(len(ticks) + 1, "int64")
    numpy.add.at(changes, starts, table[:, 2])
    numpy.subtract.at(changes, stops, table[:, 2])
    return changes.cumsum()[:-1]
