"""The time of a step, from moments on the emulated GPU's clock."""

from __future__ import annotations

import collections
import contextlib
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from inspector.emulation.catalogue import GpuSpec, find_gpu
from inspector.emulation.timing.clock import Clock
from inspector.emulation.timing.rates import Rates, rates_of
from inspector.emulation.timing.timeline import ClockReading, LaunchLog
from inspector.emulation.timing.trust import (
    expected_error,
    has_unknown_links,
    host_error,
    lenders_for,
    sampling_error,
)
from inspector.emulation.timing.work import Attention, Convolution, Matmul, Precision, Work
from inspector.results.schema import GpuStepTime, StepTime


class Lap(NamedTuple):
    """The time between two marks, which counts `weight` times in a step."""

    start: int
    end: int
    weight: float = 1


class Stopwatch:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._origin = clock, clock.position()
        self._positions: list[int] = []  # in the log, from `_origin`
        self._readings: list[ClockReading] = []
        self._recording: LaunchLog | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[Stopwatch]:
        """Marks are made in the block, and estimates after it."""
        with self._clock.logging() as self._origin:
            try:
                yield self
            finally:
                self._recording = self._clock.recording_since(self._origin)

    @property
    def entries(self) -> int:
        """How many the log has gained."""
        return self._clock.position() - self._origin

    def mark(self) -> int:
        self._positions.append(self.entries)
        self._readings.append(self._clock.read())
        return len(self._positions) - 1

    def estimate(
        self, steps: Sequence[Sequence[Lap]], also_on: Iterable[str] = ()
    ) -> StepTime | None:
        """The mean of these steps, or None if they launched nothing.

        Args:
            also_on: The names of other GPUs, on which to time the same kernels.
        """
        gpu, works = self._clock.gpu, self._clock.works
        own = self._times_on(gpu, steps)
        launches = self._recording.launches() if self._recording else []
        if not (time := _mean_time(own, works, launches, gpu)):
            return None
        specs = map(find_gpu, also_on)
        others = {
            each.name: _mean_time(self._times_on(each, steps), works, launches, each)
            for each in specs
        }
        return {**time, "on_gpus": {name: each for name, each in others.items() if each}}

    def readings_on(self, gpu: GpuSpec) -> list[ClockReading]:
        """One for each mark. A replay starts on an idle GPU, so no earlier work hides the host's
        time. If the log was too long to keep, only the clock's own GPU has any."""
        if self._recording:
            return self._recording.replay(rates_of(gpu), self._positions)
        return self._readings if gpu == self._clock.gpu else []

    def _times_on(self, gpu: GpuSpec, steps: Sequence[Sequence[Lap]]) -> list[ClockReading]:
        readings = self.readings_on(gpu)
        return [_total(readings, laps) for laps in steps] if readings else []


def _mean_time(
    steps: list[ClockReading], works: list[Work], launches: list[tuple[Work, int]], gpu: GpuSpec
) -> GpuStepTime | None:
    if not steps:
        return None
    # A lap's weight can be negative.
    mean = ClockReading(*(max(statistics.fmean(each), 0) for each in zip(*steps, strict=True)))
    if not mean.seconds:
        return None
    # Streams that run side by side can be busy for longer, together, than the step takes.
    parts = mean.computation + mean.throttling, mean.memory, mean.idle
    computation, memory, idle = (x * min(mean.seconds / (sum(parts) or 1), 1) for x in parts)
    waiting = min(max(mean.seconds - sum(parts), 0), mean.communication_work)
    errors = [expected_error(works), sampling_error([each.seconds for each in steps])]
    errors.append(host_error(works, idle / mean.seconds))
    if has_unknown_links(works, rates := rates_of(gpu)):
        errors.append(mean.communication_work / mean.seconds)
    return GpuStepTime(
        seconds=mean.seconds,
        error_percent=round(100 * math.hypot(*errors), 1),
        computation_seconds=computation,
        memory_seconds=memory,
        host_seconds=max(mean.seconds - computation - memory - waiting, idle),
        communication_seconds=waiting,
        slow_precision=_slow_precision(launches, rates) if computation > mean.seconds / 3 else None,
        borrowed_from=lenders_for(works, rates),
    )


def _slow_precision(launches: list[tuple[Work, int]], rates: Rates) -> str | None:
    """The precision in which multiplying takes longest, if that has no tensor cores."""
    seconds: dict[Precision, float] = collections.defaultdict(float)
    for work, count in launches:
        if isinstance(work, Matmul | Attention | Convolution):
            seconds[work.precision] += count * work.flops / rates.peak_flops(work.precision)
    longest = max(seconds, key=seconds.__getitem__, default=None)
    return None if longest is None or rates.uses_tensor_cores(longest) else longest


def weighted_mean(times: Sequence[StepTime], weights: Sequence[float]) -> StepTime:
    """Its error is their mean too. The other facts are of the one that counts most."""

    def mean(each: Sequence[Any]) -> Any:
        main = max(range(len(each)), key=lambda at: weights[at] * each[at]["seconds"])
        names = [name for name in each[main] if name.endswith(("seconds", "percent"))]
        means = {name: statistics.fmean([x[name] for x in each], weights) for name in names}
        return each[main] | means

    gpus = [name for name in times[0]["on_gpus"] if all(name in x["on_gpus"] for x in times)]
    return mean(times) | {"on_gpus": {n: mean([x["on_gpus"][n] for x in times]) for n in gpus}}


def _total(readings: Sequence[ClockReading], laps: Sequence[Lap]) -> ClockReading:
    parts = ([lap.weight * x for x in readings[lap.end].since(readings[lap.start])] for lap in laps)
    return ClockReading(*map(sum, zip(*parts, strict=True)))
