"""Counting steps, and choosing those that are recorded in detail."""

from __future__ import annotations

from collections.abc import Iterable

from inspector.engines.observe.counters import Usage
from inspector.results.schema import StepRow

WINDOW = 3  # steps in detail at a time: the fewest that tell a leak from a first step's state
_ALL_IN_DETAIL = 10
_MAX_WINDOWS = 6
_BACK_OFF = 4


class Steps:
    """Counts steps: rounds in which each optimizer updates once, as a GAN's two do."""

    def __init__(self) -> None:
        self.rows: list[Usage | None] = []  # None where nothing could be measured
        self._round: set[int] = set()  # ids of the optimizers
        self._expected: set[int] | None = None
        self._so_far: Usage | None = None

    @property
    def current(self) -> int:
        """The running step, numbered from 1."""
        return len(self.rows) + 1

    def begins_anew(self, updated: Iterable[int]) -> bool:
        """Whether the round had ended, unnoticed, with the update before this one."""
        return not self._round.isdisjoint(updated)

    def note_update(self, updated: Iterable[int], known: set[int], usage: Usage | None) -> bool:
        """Says whether the round is complete. The first waits for all `known` optimizers."""
        self._round.update(updated)
        self._so_far = self._so_far.followed_by(usage) if self._so_far and usage else usage
        return self._round >= (known if self._expected is None else self._expected)

    def end_round(self) -> None:
        if self._round:
            self.rows.append(self._so_far)
            self._expected, self._round, self._so_far = self._round, set(), None

    def table(self) -> list[StepRow]:
        return [
            StepRow(step=step, peak_bytes=row and row.peak_bytes, end_bytes=row and row.end_bytes)
            for step, row in enumerate(self.rows, 1)
        ]


class Schedule:
    """The first steps are in detail, and the last if they are known. In between, a few more are
    whenever memory has grown, at ever longer intervals."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._end = total if total and total <= _ALL_IN_DETAIL else WINDOW
        self._windows = 1
        self._most_blocks = 0

    def wants_detail(self, rows: list[Usage | None]) -> bool:
        """Whether the step after these is recorded in detail."""
        done, latest = len(rows), [row for row in rows[-WINDOW - 1 :] if row]
        if done <= self._end and latest:
            self._most_blocks = max(self._most_blocks, latest[-1].end_blocks)
        if done < self._end or (self._total and done >= self._total - WINDOW):
            return True
        if self._windows < _MAX_WINDOWS and done >= _BACK_OFF * self._end and latest:
            sizes = [row.end_bytes for row in latest]
            if latest[-1].end_blocks > self._most_blocks or sizes == sorted(set(sizes)):
                self._end, self._windows = done + WINDOW, self._windows + 1
                return True
        return False
