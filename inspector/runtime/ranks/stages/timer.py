"""The latest step of a target's stage, as the events from which a pipeline's time follows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from inspector import emulation
from inspector.emulation.timing.stopwatch import Lap, Stopwatch
from inspector.runtime.ranks.playing import played_rank
from inspector.runtime.ranks.stage_times import StageTimes
from inspector.simulation.pipeline import StageSteps


class StageTimer:
    """Enter it for each step. It times only a played rank on an emulated GPU."""

    def __init__(self, device: torch.device) -> None:
        self._played = played_rank() if emulation.emulated_at(device) else None
        self._running = contextlib.ExitStack()
        self._latest: tuple[StageTimes, Lap] | None = None

    def __enter__(self) -> None:
        if self._played:
            self._stopwatch = self._running.enter_context(Stopwatch(emulation.clock()).running())
            self._times, listeners = StageTimes(self._stopwatch), self._played.messages.listeners
            listeners.append(self._times.note)
            self._running.callback(listeners.remove, self._times.note)
            self._start = self._stopwatch.mark()

    def __exit__(self, *_: object) -> None:
        with self._running:
            if self._played:
                self._latest = self._times, Lap(self._start, self._stopwatch.mark())

    def steps(self, also_on: Sequence[str] = ()) -> StageSteps:
        return self._latest[0].step_in(self._latest[1], also_on) if self._latest else {}
