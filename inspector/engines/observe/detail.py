"""Choosing what is recorded in detail, which takes several times as long as reading counters."""

from __future__ import annotations

from inspector.engines.observe.counters import Usage
from inspector.engines.observe.steps import WINDOW
from inspector.jobs.launching.following import Extent

MAX_CALLS = 1_200_000  # in detail, over the whole script
_MAX_EVALUATION_CALLS = 100_000
_ALL_IN_DETAIL = 10
_MAX_WINDOWS = 6
_BACK_OFF = 4


class DetailChoice:
    """Windows are whole steps, in which leaks are looked for: the first, the last if they are
    known, and a few more whenever memory has grown, at ever longer intervals. Between them, only
    what may be the peak is in detail."""

    def __init__(self, extent: Extent) -> None:
        total = None if extent.looks_ahead else extent.steps
        self._total, self._is_wanted = total, extent.in_detail
        self._end = total if total and total <= _ALL_IN_DETAIL else WINDOW
        self._windows, self._most_blocks = 1, 0
        self._evaluation_ends: int | None = None  # at so many calls
        self.is_window = True  # the running step is in detail from its start
        self.may_be_peak = False
        self.calls = 0
        self.has_run_out = False  # of calls, while more was wanted

    def is_on(self) -> bool:
        is_peak = self.may_be_peak and self._is_wanted
        is_wanted = self.is_window or is_peak or self.calls < (self._evaluation_ends or 0)
        self.has_run_out |= is_wanted and self.calls > MAX_CALLS
        return is_wanted and self.calls <= MAX_CALLS

    def begins_first_evaluation(self) -> bool:
        if is_first := self._evaluation_ends is None:
            self._evaluation_ends = self.calls + _MAX_EVALUATION_CALLS
        return is_first

    def on_update(self) -> None:
        self._evaluation_ends, self.may_be_peak = self._evaluation_ends and -1, False

    def on_step(self, rows: list[Usage | None], by_bytes: bool) -> None:
        """Decide on the step after these. Unless `by_bytes`, only more tensors are growth."""
        done, latest = len(rows), [row for row in rows[-WINDOW - 1 :] if row]
        if done <= self._end and latest:
            self._most_blocks = max(self._most_blocks, latest[-1].end_blocks)
        self.is_window = done < self._end or bool(self._total and done >= self._total - WINDOW)
        self.is_window &= self._is_wanted or self._windows > 1
        is_due = self._windows < _MAX_WINDOWS and done >= _BACK_OFF * self._end
        if is_due and latest and not self.is_window:
            sizes = [row.end_bytes for row in latest]
            is_rising = by_bytes and sizes == sorted(set(sizes))
            if latest[-1].end_blocks > self._most_blocks or is_rising:
                self._end, self._windows, self.is_window = done + WINDOW, self._windows + 1, True
