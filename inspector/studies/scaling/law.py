"""The polynomials of one code path, checked on points that they were not fitted to."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy

from inspector.results.budget import BudgetCoverage
from inspector.results.optimizers import OptimizerMemory
from inspector.studies.scaling.footprints import FootprintLaw
from inspector.studies.scaling.polynomials import Point, approximate, interpolate
from inspector.studies.scaling.samples import Sample, matched_levels


class Law:
    def __init__(
        self, axes: Sequence[Sequence[int]], checks: Sequence[Point], known: Mapping[Point, Sample]
    ) -> None:
        fitted = list(itertools.product(*axes))
        samples = [known[point] for point in (*fitted, *checks)]
        self.fitted, self.checks = fitted, list(checks)

        # Each quantity is a series of values, one for each sample. Equal ones share a column.
        columns: dict[tuple[int, ...], int] = {}

        def column(series: Iterable[int]) -> int:
            return columns.setdefault(tuple(series), len(columns))

        self._held = column(sample.held_bytes for sample in samples)
        places = {
            (column(alive for alive, _ in levels), column(scratch for _, scratch in levels))
            for levels in matched_levels(samples)
        }
        self._alive, self._scratch = map(list, zip(*places, strict=True))
        self._sums = list(map(column, zip(*(sample.sums for sample in samples), strict=True)))
        self._optimizers = {
            name: list(map(column, zip(*(s.optimizers[name] for s in samples), strict=True)))
            for name in samples[0].optimizers
        }
        self._footprints = FootprintLaw(samples, column) if samples[0].census else None
        by_site = {site: column(s.held[site] for s in samples) for site in samples[-1].held}
        shared = set(samples[0].shapes).intersection(*(sample.shapes for sample in samples))
        sizes = {column(sample.shapes[key] for sample in samples) for key in shared}

        values = numpy.array(list(columns), dtype=object).T
        self._polynomials = polynomials = interpolate(axes, values[: len(fitted)])
        misses = polynomials.fall()
        for point, truth in zip(checks, values[len(fitted) :], strict=True):
            misses |= polynomials.scaled_at(point) != truth * polynomials.denominator
        self.is_exact = not misses[self._held]
        # Sizes that are rounded up to pages can meet one check by chance, and then have fractions.
        self.needs_second_check = self.is_exact and polynomials.has_fractions(self._held)
        # Where the weights grow, 8-bit state is no polynomial, for example.
        self.rough_optimizers = {n for n, own in self._optimizers.items() if misses[own].any()}
        self._is_rough = misses[self._scratch]  # by place
        self._sizes = [each for each in sizes if not misses[each]]
        irregular = [site for site, each in by_site.items() if misses[each]]
        self.culprit = max(irregular, key=samples[-1].held.__getitem__, default=None)
        if misses.any():
            approximate(
                polynomials, numpy.flatnonzero(misses).tolist(), fitted, values[: len(fitted)]
            )
        self.held_error = max(
            (abs(self.held_bytes(p) / known[p].held_bytes - 1) for p in checks), default=0.0
        )
        self.peak_error = max(
            (abs(self.peak_bytes(p) / known[p].peak_bytes - 1) for p in checks), default=0.0
        )

    def held_bytes(self, point: Point) -> int:
        return self._polynomials.at(point)[self._held]

    def peak_bytes(self, point: Point) -> int:
        values = self._polynomials.at(point)
        if self._footprints:  # what is rounded is no polynomial, so sizes are rounded afterwards
            return self._footprints.peak_bytes(values)
        return (values[self._alive] + values[self._scratch]).max()

    def needed_bytes(self, point: Point, coverage: BudgetCoverage) -> int:
        values = self._polynomials.at(point)
        optimizer = OptimizerMemory(*values[self._optimizers[coverage.optimizer]])
        if self._footprints:
            return self._footprints.needed_bytes(values, coverage, optimizer)
        resident, trained, left = values[self._sums]
        return coverage.overheads(resident, trained, left, optimizer).needed(self.peak_bytes(point))

    def rests_on_workspace(self, point: Point) -> bool:
        """Whether the peak would be too low if scratch space that is no polynomial were double."""
        values = self._polynomials.at(point)
        levels = values[self._alive] + values[self._scratch]
        return (levels + values[self._scratch] * self._is_rough).max() > 1.02 * levels.max()

    def has_whole_shapes(self, point: Point) -> bool:
        """Whether the predicted shapes are whole. If not, the model rounds, as a stride does."""
        return bool(self._polynomials.are_whole_at(point)[self._sizes].all())

    def formula(self, names: Sequence[str]) -> str:
        return self._polynomials.text(self._held, names)

    @property
    def places(self) -> int:
        return len(self._alive)
