"""`Simulation.levels_under` as linear functions of which changes are chosen, for a solver.

There is a 0/1 variable for each change. A storage that several holders could each keep alive gets
a further variable, which is at least as large as each of theirs.

Say that blocks A and B both save one mask of 4 MiB, and `a` and `b` checkpoint them. B's backward
comes first. After it only A holds the mask, which takes 4 MiB * (1 - a). Before it, either does:
that is 4 MiB * j, with a joint variable j >= 1 - a and j >= 1 - b.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy
from scipy import sparse

from inspector.simulation.step import Change, Simulation, sum_of

# What holds a storage, as 0 or 1: the sum of these changes' variables, or if negated, 1 less that.
_Holder = tuple[bool, frozenset[int]]


class LinearLevels:
    def __init__(self, step: Simulation, changes: Sequence[Change]) -> None:
        self._step, self._changes = step, changes
        self._covering: list[list[int]] = [[] for _ in step.nodes]
        self._holding: dict[int, list[int]] = collections.defaultdict(list)
        # A term is bytes times a variable, over a stretch of ticks. Variable -1 is the constant.
        self._terms: list[tuple[int, int, int, int]] = []
        self._joint: dict[frozenset[_Holder], int] = {}
        for variable, change in enumerate(changes):
            for index in itertools.chain(*change.calls):
                self._covering[index].append(variable)
            for number in change.holds:
                self._holding[number].append(variable)
            self._terms += [(*life, variable) for life in change.extras]
        for number in itertools.chain(*step.made):
            self._add_storage(number)
        self.width = len(changes) + len(self._joint)
        table = numpy.array(self._terms, dtype="int64").reshape(-1, 4)
        self._starts, self._stops, self._bytes, self._variables = table.T
        recomputations = [
            (step.end + tick, nbytes, variable)
            for variable, change in enumerate(changes)
            for tick, nbytes in change.recomputations
        ]
        self._recomputing = numpy.array(recomputations, dtype="int64").reshape(-1, 3)
        self._joint_of: dict[int, list[frozenset[_Holder]]] = collections.defaultdict(list)
        for holders in self._joint:
            for variable in frozenset().union(*(members for _, members in holders)):
                self._joint_of[variable].append(holders)

    def level(self, row: int) -> numpy.ndarray:
        """The bytes for each variable, and last the constant, of one of `levels_under`."""
        step, tick = self._step, row % self._step.end
        active = (self._starts <= tick) & (tick < self._stops)
        variables = self._variables[active] % (self.width + 1)
        level = numpy.bincount(variables, self._bytes[active], self.width + 1).astype(float)
        level[-1] += step.levels[tick]
        for _, nbytes, variable in self._recomputing[self._recomputing[:, 0] == row]:
            level[variable] += nbytes
        return level

    def levels(self, values: numpy.ndarray) -> numpy.ndarray:
        """All of `levels_under`, given the variables."""
        step, rows = self._step, self._recomputing
        nbytes = self._bytes * numpy.append(values, 1)[self._variables]
        lives = numpy.column_stack([self._starts, self._stops, nbytes])
        levels = numpy.tile(step.levels + sum_of(lives, range(step.end)), 2)
        numpy.add.at(levels, rows[:, 0], rows[:, 1] * values[rows[:, 2]])
        return levels

    def values(self, chosen: Iterable[int]) -> numpy.ndarray:
        """All variables, given the changes that are chosen."""
        values = numpy.zeros(self.width, "int64")
        values[list(chosen)] = 1
        for holders, variable in self._joint.items():
            values[variable] = _is_held(holders, values)
        return values

    def leaving_out(self, change: int, values: numpy.ndarray) -> dict[int, int]:
        """What would be added to each variable that depends on a chosen change."""
        steps = {change: -1}
        for holders in self._joint_of[change]:
            variable = self._joint[holders]
            steps[variable] = _is_held(holders, values, without=change) - values[variable]
        return steps

    def structure(self) -> tuple[sparse.csr_array, numpy.ndarray]:
        """Rows with their upper limits: no two changes cover one node, and the joint variables."""
        rows: list[tuple[dict[int, int], int]] = [
            (dict.fromkeys(around, 1), 1) for around in dict.fromkeys(map(tuple, self._covering))
        ]
        for holders, variable in self._joint.items():
            for is_negated, members in sorted(holders, key=lambda each: (each[0], sorted(each[1]))):
                row = dict.fromkeys(members, -1 if is_negated else 1) | {variable: -1}
                rows.append((row, -is_negated))
        cells = [(n, *cell) for n, (row, _) in enumerate(rows) for cell in row.items()]
        *places, entries = numpy.array(cells, dtype="int32").reshape(-1, 3).T
        matrix = sparse.csr_array((entries, places), (len(rows), self.width), float)
        return matrix, numpy.array([limit for _, limit in rows], dtype=float)

    def _add_storage(self, number: int) -> None:
        step, size = self._step, self._step.sizes[number]
        for start, stop, holders in reversed(list(self._stretches(number)) if size else []):
            if len(holders) > 1:
                variable = self._joint.setdefault(holders, len(self._changes) + len(self._joint))
                counted = size if start < step.death[number] else 0  # in `step.levels`
                self._terms += [(start, stop, size, variable), (start, stop, -counted, -1)]
            else:
                ((is_negated, members),) = holders
                self._terms += [(start, stop, -size if is_negated else size, v) for v in members]

    def _stretches(self, number: int) -> Iterator[tuple[int, int, frozenset[_Holder]]]:
        """A storage's stretches of ticks and their holders, back to where it lives in any case.

        Going back only adds holders, so a storage that every block keeps is passed over once.
        """
        least, holding = self._step.least_death[number], set(self._holding[number])
        ending: dict[int, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
        for variable in holding:
            ending[self._changes[variable].holds[number]][0].append(variable)
        for index, end in self._step.keepers[number].items():
            ending[end][1].append(index)
        active: set[int] = set()  # the changes that hold it
        beyond: set[int] = set()  # those of them that cover no node which still keeps it
        covering: set[int] = set()
        dropping: set[frozenset[int]] = set()  # for each such node, the changes that free it
        ticks = sorted((end for end in ending if end > least), reverse=True)
        for stop, start in itertools.pairwise([*ticks, least]):
            variables, keepers = ending[stop]
            active.update(variables)
            beyond.update(variable for variable in variables if variable not in covering)
            for index in keepers:
                covering.update(self._covering[index])
                beyond.difference_update(self._covering[index])
                dropping.add(frozenset(self._covering[index]))
            dropping = {own - active for own in dropping}
            if frozenset() in dropping:
                return
            dropping = {own for own in dropping if not any(other < own for other in dropping)}
            holders = {(True, own) for own in dropping}
            yield start, stop, frozenset(holders | {(False, g) for g in self._exclusive(beyond)})

    def _exclusive(self, variables: Iterable[int]) -> Iterable[frozenset[int]]:
        """The variables in groups that cover one node, so that at most one of each is chosen."""
        left = set(variables)
        while left:
            calls = (nodes for variable in sorted(left) for nodes in self._changes[variable].calls)
            innermost = min(filter(None, calls), key=len)
            yield (group := frozenset(left.intersection(self._covering[innermost.start])))
            left -= group


def _is_held(holders: frozenset[_Holder], values: numpy.ndarray, without: int = -1) -> bool:
    return any(
        is_negated != any(values[variable] for variable in members if variable != without)
        for is_negated, members in holders
    )
