"""When a pipeline's stage sends and receives, on the clock of its emulated GPU."""

from __future__ import annotations

from collections.abc import Iterable

from inspector import emulation
from inspector.emulation.catalogue import find_gpu
from inspector.emulation.timing.links import collective_seconds
from inspector.emulation.timing.rates import rates_of
from inspector.emulation.timing.stopwatch import Lap, Stopwatch
from inspector.emulation.timing.work import NcclCall
from inspector.simulation.pipeline import OWN_GPU, Action, StageEvent, StageStep, StageSteps


class StageTimes:
    """Add `note` to the listeners of `Messages` for as long as the stopwatch runs."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._events: list[tuple[int, Action, str, NcclCall]] = []

    def note(self, action: Action, message: str, work: NcclCall) -> None:
        self._events.append((self._stopwatch.mark(), action, message, work))

    def step_in(self, lap: Lap, also_on: Iterable[str] = ()) -> StageSteps:
        """Call it once the stopwatch has stopped."""
        gpus = {OWN_GPU: emulation.clock().gpu} | {g.name: g for g in map(find_gpu, also_on)}
        steps = {}
        for name, gpu in gpus.items():
            if readings := self._stopwatch.readings_on(gpu):
                start, rates = readings[lap.start].seconds, rates_of(gpu)
                events = [
                    StageEvent(
                        action,
                        message,
                        readings[mark].seconds - start,
                        collective_seconds(work, rates),
                    )
                    for mark, action, message, work in self._events
                    if lap.start < mark < lap.end
                ]
                steps[name] = StageStep(events, readings[lap.end].seconds - start)
        return steps
