"""How many storages of which size are alive in each stage of a CUDA step, as polynomials.

A block's size is no polynomial, so the requests are predicted, and then rounded.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy

from inspector.results.budget import BudgetCoverage
from inspector.results.names import pattern
from inspector.results.optimizers import OptimizerMemory
from inspector.simulation.allocator import BlockSizes, in_granules
from inspector.simulation.budgeted import with_cuda_overheads
from inspector.studies.scaling.samples import Census, Sample, matched_places

_Series = tuple[int, ...]  # a value for each sample
_Sizing = Callable[[int], int]
_LAST_ROWS = (-3, -2, -1)  # of a `Census`


class FootprintLaw:
    """A CUDA step's storages as polynomials. Its methods take their values at one point."""

    def __init__(self, samples: Sequence[Sample], column: Callable[[Iterable[int]], int]) -> None:
        """Enter the samples' series. `column` has one fitted, and gives its polynomial's index."""
        censuses = [sample.census for sample in samples if sample.census]
        sizes, groups = _matched_storages(samples, censuses)
        places = matched_places(samples)
        tables = [
            _table(census, own, len(sizes))[[*(each[index].stage for each in places), *_LAST_ROWS]]
            for index, (census, own) in enumerate(zip(censuses, groups, strict=True))
        ]
        cells = numpy.stack(tables, axis=-1)
        columns = numpy.full(cells.shape[:2], column([0] * len(samples)))
        is_filled = cells.any(axis=-1)
        columns[is_filled] = list(map(column, cells[is_filled].tolist()))
        self._cells = numpy.concatenate([numpy.unique(columns[:-3], axis=0), columns[-3:]])
        self._sizes = list(map(column, sizes))
        totals = list(map(collections.Counter, groups))
        self._totals = [column(own[group] for own in totals) for group in range(len(sizes))]
        self._allocator = censuses[-1].blocks.allocator

    def peak_bytes(self, values: numpy.ndarray) -> int:
        return max(self._levels(values, in_granules, in_granules)[:-3])

    def needed_bytes(
        self, values: numpy.ndarray, coverage: BudgetCoverage, optimizer: OptimizerMemory
    ) -> int:
        requests: collections.Counter[int] = collections.Counter()
        for size, count in zip(values[self._sizes], values[self._totals], strict=True):
            requests[max(size, 0)] += max(count, 0)
        blocks = BlockSizes(self._allocator, requests)
        *peaks, left, resident, trained = self._levels(
            values, blocks.counted, functools.cache(blocks.counted_unknown)
        )
        plain = coverage.overheads(resident, trained, left, optimizer)
        return with_cuda_overheads(plain, coverage, blocks).needed(max(peaks))

    def _levels(self, values: numpy.ndarray, of_tensor: _Sizing, of_rest: _Sizing) -> list[int]:
        """The highest level of each row, given what a tensor takes and what other bytes take."""
        cells, sizes = values[self._cells], numpy.maximum(values[self._sizes], 0)
        alive, made = numpy.hsplit(cells[:, 2:], 2)
        # A call can reach its peak before it has made its results.
        made = numpy.where((made @ sizes <= cells[:, 1])[:, None], made, 0)
        tensors = (alive + made) @ numpy.array(list(map(of_tensor, sizes)), dtype=object)
        rests = zip(tensors, cells[:, 0] - alive @ sizes, cells[:, 1] - made @ sizes, strict=True)
        return [size + of_rest(lasting) + of_rest(scratch) for size, lasting, scratch in rests]


def _table(census: Census, groups: list[int | None], count: int) -> numpy.ndarray:
    """By row: its two levels, how many of each group are alive, and how many are being made."""
    changes, made = numpy.zeros((2, len(census.levels) + 1, count), "int64")
    for entry, group in zip(census.entries, groups, strict=True):
        if group is not None:
            changes[entry.start, group] += 1
            changes[entry.stop, group] -= 1
            made[entry.start - 1, group] += entry.maker is not None
    return numpy.column_stack([census.levels, changes.cumsum(axis=0)[:-1], made[:-1]])


def _matched_storages(
    samples: Sequence[Sample], censuses: Sequence[Census]
) -> tuple[list[_Series], list[list[int | None]]]:
    """The distinct series of sizes, and for each sample's entries, which of them each follows."""
    origins = [_by_origin(*each) for each in zip(samples, censuses, strict=True)]
    sizes: dict[_Series, int] = {}
    groups: list[list[int | None]] = [[None] * len(census.entries) for census in censuses]
    for key in origins[0]:
        members = [own.get(key, []) for own in origins]
        if len(set(map(len, members))) == 1:
            matches = [[[number] for number in row] for row in zip(*members, strict=True)]
        else:  # a loop that runs more often in some samples
            matches = [members]
        for match in matches:
            pairs = zip(censuses, match, strict=True)
            found = [{census.entries[n].nbytes for n in numbers} for census, numbers in pairs]
            if all(len(own) == 1 for own in found):
                group = sizes.setdefault(tuple(map(max, found)), len(sizes))
                for own_groups, numbers in zip(groups, match, strict=True):
                    for number in numbers:
                        own_groups[number] = group
    return list(sizes), groups


def _by_origin(sample: Sample, census: Census) -> dict[Hashable, list[int]]:
    """The entries, by their site and their position among the storages that one node makes."""
    made: collections.Counter[Hashable] = collections.Counter()
    entries: dict[Hashable, list[int]] = collections.defaultdict(list)
    for number, entry in enumerate(census.entries):
        made[entry.maker, entry.label] += 1
        site = None if entry.maker is None else sample.sites[entry.maker]
        entries[site, pattern(entry.label), made[entry.maker, entry.label]].append(number)
    return entries
