"""Reference-counted allocations, with their total and its peak."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(slots=True)
class Allocation:
    nbytes: int
    node: int
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    references: int = 1


class Heap:
    """Numbers that were never allocated here stand for resident storages, and count for nothing."""

    def __init__(self, first_free_number: int, block_size: Callable[[int], int]) -> None:
        self._numbers = itertools.count(first_free_number)
        self._block_size = block_size
        self.alive: dict[int, Allocation] = {}
        self.used = 0
        self.peak = 0
        self.levels: list[tuple[int, int]] = []  # where `note_peak` writes; one list per node

    def allocate(self, allocation: Allocation, number: int | None = None) -> int:
        """The caller owns the first reference."""
        number = next(self._numbers) if number is None else number
        self.alive[number] = allocation
        self.used += self._block_size(allocation.nbytes)
        return number

    def note_peak(self, transient: int = 0) -> None:
        self.levels.append((self.used, transient))
        self.peak = max(self.peak, self.used + transient)

    def acquire(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if allocation := self.alive.get(number):
                allocation.references += 1

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if allocation := self.alive.get(number):
                allocation.references -= 1
                if allocation.references == 0:
                    self.used -= self._block_size(self.alive.pop(number).nbytes)
