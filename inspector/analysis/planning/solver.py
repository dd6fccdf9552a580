"""Solving for the lowest peak, or for the least time under a limit.

A deep stack is solved as a `Chain`, and any other step with HiGHS. A step has thousands of ticks
and few of them matter. So HiGHS starts with one, and is given more wherever its answer, simulated
exactly, turns out too high.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy
from scipy import optimize, sparse

from inspector.analysis.planning.chain import Chain
from inspector.analysis.planning.options import Option
from inspector.results.files import STDERR, STDOUT, redirected
from inspector.results.names import pattern
from inspector.simulation.linear import LinearLevels
from inspector.simulation.step import Simulation

_TIME_GAP, _PEAK_GAP = 0.01, 0.001  # how far from the best an answer may be
# Limits on work, and not on seconds, so that a profile always gives the same plan.
_MAX_BRANCHES, _MAX_ROUNDS = 50, 40
_STRETCHES = 12  # the highest tick of each is added in one round
_UNITS_IN_PEAK = 10_000
_FEW_OPTIONS = 16  # among these HiGHS is quick, whatever the step
_MANY_OPTIONS = 100  # above these it can take minutes, and a chain that is nearly right is better
_CHAIN_GAP = 0.02  # the share of a peak that a chain may fail to account for
_MAX_CORRECTIONS = 4


class Solver:
    def __init__(self, step: Simulation, options: Sequence[Option]) -> None:
        self._step, self._options = step, options
        self._linear = LinearLevels(step, options)
        self._structure = functools.cache(self._linear.structure)
        unplanned = step.levels_under([])
        self._unit = max(unplanned.max(), 1) / _UNITS_IN_PEAK
        self._first_row = int(unplanned.argmax())
        self._level = functools.cache(self._linear.level)
        self._numbers = {id(option): number for number, option in enumerate(options)}
        self._kinds = [
            (pattern(each.module), each.keep, each.offload, bool(each.inner))
            for each in (option.choice for option in options)
        ]
        self._times = numpy.zeros(self._linear.width)
        self._times[: len(options)] = [option.time_ms for option in options]

    def peak(self, chosen: Sequence[Option]) -> int:
        return int(self._step.levels_under(chosen).max())

    @functools.cached_property
    def by_depth(self) -> list[Option]:
        """The lowest of the plans that checkpoint all modules of one depth, without solving."""
        plain = [option for option in self._options if not option.keep]
        plans: list[list[Option]] = [[]]
        plain.sort(key=lambda option: option.module.count("."))
        depths = [option.module.count(".") for option in plain]
        for depth in dict.fromkeys(depths):
            chosen, covered = [], set[int]()
            for option in plain[depths.index(depth) :]:
                if all(map(covered.isdisjoint, option.calls)):
                    chosen.append(option)
                    covered.update(*option.calls)
            plans.append(chosen)
        return min(plans, key=self.peak)

    @functools.cached_property
    def _chains(self) -> list[Chain]:
        """The chains, if one predicts its own lowest plan and they omit no large option."""
        single = [option for option in self._options if len(option.calls) == 1]
        if len(single) <= _FEW_OPTIONS:
            return []
        chains = [Chain(self._step, single, holds_shared=False)]
        peak = self.peak(chains[0].lowest())
        if error := abs(peak - chains[0].least_bytes):
            if len(self._options) <= _MANY_OPTIONS:
                return []
            # This one comes first, because its answers seldom need correcting.
            chains.insert(0, chain := Chain(self._step, single, holds_shared=True))
            error = min(error, abs(self.peak(chain.lowest()) - chain.least_bytes))
        left_out = sum(max(o.freed_bytes(self._step), 0) for o in self._options if len(o.calls) > 1)
        return chains if max(error, left_out) <= _CHAIN_GAP * peak else []

    def _along(self, chain: Chain, limit: int) -> list[Option] | None:
        """A chain's quickest plan. It is asked again for less while its answer is too high."""
        asked = limit
        for _ in range(_MAX_CORRECTIONS):
            chosen = chain.quickest(asked)
            if (excess := self.peak(chosen) - limit) <= 0:
                return self._pruned(chosen, limit)
            asked -= excess
        return None

    @functools.cached_property
    def lowest(self) -> list[Option]:
        if plans := [chain.lowest() for chain in self._chains]:
            is_exact = len(plans) == 1
            return plans[0] if is_exact else min(self.by_depth, *plans, key=self.peak)
        best = self.by_depth
        rows = {self._first_row: 0, int(self._step.levels_under(best).argmax()): 0}
        for _ in range(_MAX_ROUNDS if self._options else 0):
            if (chosen := self._solve(rows, None)) is None:
                break
            levels = self._step.levels_under(chosen)
            best, bound = min(best, chosen, key=self.peak), int(levels[list(rows)].max())
            if self.peak(best) <= bound * (1 + _PEAK_GAP):
                break
            rows.update(dict.fromkeys(self._above(levels, bound), 0))
        return best

    @functools.cached_property
    def least_bytes(self) -> int:
        return self.peak(self.lowest)

    def quickest(self, limit: int) -> list[Option] | None:
        """The quickest plan under a limit, or None if even `lowest` is above it."""
        if self._chains and limit < self.least_bytes:
            return None
        for chain in self._chains:
            if (chosen := self._along(chain, limit)) is not None:
                return chosen
        fallback = self.by_depth if self.peak(self.by_depth) <= limit else self.lowest
        if self.peak(fallback) > limit:
            return None
        if self._chains and len(self._options) > _MANY_OPTIONS:
            return self._pruned(fallback, limit)
        rows = {self._first_row: 0}  # each with the margin that it is given
        for _ in range(_MAX_ROUNDS):
            if (chosen := self._solve(rows, limit)) is None:
                break
            levels = self._step.levels_under(chosen)
            if not (higher := self._above(levels, limit)):
                return self._pruned(chosen, limit)
            for row in higher:  # one that the solver knew is too high by its tolerance
                rows[row] = 2 * rows[row] + int(levels[row]) - limit if row in rows else 0
        return self._pruned(fallback, limit)

    def _above(self, levels: numpy.ndarray, limit: int) -> list[int]:
        """The highest tick of each stretch of `levels` that passes the limit."""
        stretches = numpy.array_split(numpy.arange(len(levels)), 2 * _STRETCHES)
        highest = [int(rows[levels[rows].argmax()]) for rows in stretches if len(rows)]
        return [row for row in highest if levels[row] > limit]

    def _solve(self, rows: dict[int, int], limit: int | None) -> list[Option] | None:
        """Solve with HiGHS. The last variable is the peak, minimised or fixed at the limit."""
        levels = numpy.array([self._level(row) for row in rows]) / self._unit
        margins = numpy.array(list(rows.values())) / self._unit
        memory = numpy.column_stack([levels[:, :-1], -numpy.ones(len(rows))])
        structure, limits = self._structure()
        structure = sparse.hstack([structure, sparse.csr_array((len(limits), 1))])
        width, count = self._linear.width, len(self._options)
        if limit is None:
            costs = numpy.append(numpy.zeros(width), 1)
            low, high = 0.0, numpy.inf
        else:
            costs = numpy.append(self._times, 0)
            low = high = (limit + 0.5) / self._unit
        constraints = [
            optimize.LinearConstraint(memory, ub=-levels[:, -1] - margins),
            optimize.LinearConstraint(structure, ub=limits),
        ]
        gap = _PEAK_GAP if limit is None else _TIME_GAP

        def solve(allowed: list[bool], whole: bool) -> optimize.OptimizeResult:
            highs = [*allowed, *[1] * (width - count), high]
            with redirected(STDOUT, STDERR):  # HiGHS sometimes prints a line, whatever its options
                return optimize.milp(
                    costs,
                    integrality=(numpy.arange(width + 1) < count) & whole,
                    bounds=optimize.Bounds([0] * width + [low], highs),
                    constraints=constraints,
                    options={"mip_rel_gap": gap, "node_limit": _MAX_BRANCHES},
                )

        # Among many equal blocks, the kinds of option that a fractional answer uses nearly always
        # give a whole one that is as good, and much sooner.
        relaxed = solve([True] * count, whole=False)
        if relaxed.x is None:
            return None
        used = {kind for kind, x in zip(self._kinds, relaxed.x, strict=False) if x > 0}
        result = solve([kind in used for kind in self._kinds], whole=True)
        if result.x is None or result.fun > relaxed.fun * (1 + 2 * gap):
            answers = (result, solve([True] * count, whole=True))
            result = min(answers, key=lambda each: numpy.inf if each.x is None else each.fun)
        if result.x is None:
            return None
        return [option for option, x in zip(self._options, result.x, strict=False) if x > 0.5]

    def _pruned(self, chosen: list[Option], limit: int) -> list[Option]:
        """The plan without the needless options that the solver's gap let it leave in.

        A few rows show that nearly all are needed, so the whole step is seldom added up again.
        """
        linear, numbers = self._linear, [self._numbers[id(option)] for option in chosen]
        values = linear.values(numbers)
        levels = linear.levels(values)
        tight = [int(levels.argmax())]
        for number in sorted(numbers, key=lambda number: -self._times[number]):
            steps = linear.leaving_out(number, values)
            rises = (sum(self._level(row)[v] * by for v, by in steps.items()) for row in tight)
            if any(levels[row] + rise > limit for row, rise in zip(tight, rises, strict=True)):
                continue
            fewer = values.copy()
            fewer[list(steps)] += list(steps.values())
            if (higher := linear.levels(fewer)).max() <= limit:
                values, levels = fewer, higher
            else:
                tight.insert(0, int(higher.argmax()))
        needed = [self._options[number] for number in numbers if values[number]]
        return needed if len(needed) == len(chosen) or self.peak(needed) <= limit else chosen
