"""How much of a job is run in full before it is hurried, and when looking ahead ends.

Work is counted in allocations, so that a job gets the same answer on a slow machine and on a quick
one. The clock only bounds what they do not show, such as loading data.
"""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

from inspector.engines.observe.steps import WINDOW
from inspector.jobs.launching.meeting import own_seconds
from inspector.runtime import interrupts

_STEP_WORK = 40  # what the loop and our counters cost, as so many allocations
_WORK_BEFORE_SKIPS = 30_000
_FULL_WORK = 300_000
_MAX_WORK = 3_000_000
_FULL_SECONDS, _MAX_SECONDS, _GRACE_SECONDS = 15, 60, 10
_MAX_HURRIED_STEPS = 2_000
_MAX_BACKWARDS = 4_096  # before the third step
_ALARM = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else None


def _now() -> tuple[float, float]:
    return time.process_time(), own_seconds()


def _seconds_since(start: tuple[float, float]) -> float:
    """Waiting counts half, because on a busy machine it is mostly for a core."""
    working, passed = (now - then for now, then in zip(_now(), start, strict=True))
    return max(min(working, passed), passed / 2)


class JobPace:
    def __init__(self) -> None:
        self.work = 0
        self._allocations: int | None = None
        self._steps = self._backwards = self.step_work = self._work_at_step = 0
        self._first_forward_at, self._seconds_allowed = _now(), 0.0
        self._third_step_at = math.inf
        self._began_at: tuple[float, float] | None = None  # after the first steps, which always run
        self._hurried_at: int | None = None
        self.keeps_order = False  # all of the job's work is run as it comes, until time is up
        self.count_stages: Callable[[], int] = lambda: 1  # which share this machine
        self._has_run_enough = False

    def note(self, allocations: int) -> None:
        if self._allocations is None:
            self._first_forward_at = _now()
        else:
            self.work += allocations - self._allocations
        self._allocations = allocations

    def on_backward(self) -> None:
        """A script whose optimizer never steps must still come to an end."""
        self._backwards += 1
        if self._backwards == _MAX_BACKWARDS and self._began_at is None:
            self._began_at, self._seconds_allowed = _now(), _FULL_SECONDS

    def on_step(self, steps_left: int | None, has_trainer: bool, order_matters: bool) -> None:
        """A trainer's long job is hurried at once, as its schedule names all that will happen.

        If the order of the batches may decide whether the job fits, more of it is run.
        """
        self._steps += 1
        self.work += _STEP_WORK
        self.step_work, self._work_at_step = self.work - self._work_at_step, self.work
        if self._steps == WINDOW:
            self._began_at, self._third_step_at = _now(), time.monotonic()
            self._seconds_allowed = max(_MAX_SECONDS, 4 * _seconds_since(self._first_forward_at))
        whole = self.work + (steps_left or 0) * self.step_work
        if self.keeps_order:
            self._has_run_enough = self._steps >= WINDOW and self._is_spent(steps_left, whole)
            return
        times = 3 if order_matters and steps_left is not None and whole < 3 * _FULL_WORK else 1
        is_long = (whole if has_trainer else self.work) > times * _FULL_WORK
        if (
            self._began_at
            and not self.is_hurried
            and (is_long or self._seconds > times * _FULL_SECONDS)
        ):
            self._hurried_at = self._steps

    def _is_spent(self, steps_left: int | None, whole: int) -> bool:
        """A job that is nearly short enough runs to its end, where it evaluates and saves."""
        stages = self.count_stages()
        if steps_left is not None and stages * whole < 3 * _FULL_WORK:
            return time.monotonic() - self._third_step_at > 3 * _MAX_SECONDS
        is_late = time.monotonic() - self._third_step_at > _MAX_SECONDS
        return is_late or stages * self.work > _FULL_WORK

    @property
    def _seconds(self) -> float:
        return _seconds_since(self._began_at) if self._began_at else 0

    @property
    def may_skip(self) -> bool:
        return self.work > _WORK_BEFORE_SKIPS or self.is_hurried

    @property
    def is_hurried(self) -> bool:
        return self._hurried_at is not None and not self.keeps_order

    @property
    def has_sampled(self) -> bool:
        """Whether batches that can only be seen by running them have had their share."""
        return self.work > 2 * _FULL_WORK or self._seconds > 2 * _FULL_SECONDS

    @property
    def is_over(self) -> bool:
        if self._hurried_at is not None and self._steps > self._hurried_at + _MAX_HURRIED_STEPS:
            return self.has_sampled
        is_spent = self.work > max(_MAX_WORK, 20 * self.step_work) and self._began_at is not None
        return self._has_run_enough or is_spent or self._seconds > self._seconds_allowed

    @contextlib.contextmanager
    def bounded(self, stop: Callable[[], object]) -> Iterator[None]:
        """Call `stop` on the main thread if time runs out while no model is called."""
        assert _ALARM
        has_ended = threading.Event()

        def ring() -> None:
            while not has_ended.wait(1):
                if self._seconds > self._seconds_allowed + _GRACE_SECONDS:
                    signal.pthread_kill(threading.main_thread().ident or 0, _ALARM)

        before = signal.signal(_ALARM, lambda *_: stop())
        alarm = threading.Thread(target=ring, daemon=True)
        try:
            with interrupts.deferred(catchable=True, number=_ALARM):  # type: ignore[arg-type]
                alarm.start()
                try:
                    yield
                finally:
                    has_ended.set()
                    alarm.join()
        finally:
            signal.signal(_ALARM, before)
