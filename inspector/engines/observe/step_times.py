"""How long a script's optimizer step takes on an emulated GPU.

A real GPU's steps are not timed: recording them in detail slows them down.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Sequence

from inspector import emulation
from inspector.emulation.timing.stopwatch import Lap, Stopwatch, weighted_mean
from inspector.emulation.timing.work import NcclCall
from inspector.engines.observe.lookahead.typical import EpochScores, weights_for
from inspector.engines.observe.model_calls import ModelCall
from inspector.results.schema import RunDocument
from inspector.runtime.ranks.stage_times import StageTimes
from inspector.simulation.pipeline import Action, StageSteps

_FEWEST_STEPS = 3  # every way of watching runs these. The first also loads, and is left out
_MAX_STEPS, _MAX_HURRIED, _MAX_ENTRIES = 100, 8, 500_000
_MAX_PHASES = _MAX_STAGE_STEPS = 8


class _Phase:
    """The steps from one on, in which the same models train the same weights."""

    def __init__(self, first_step: int) -> None:
        self.first_step, self._running = first_step, contextlib.ExitStack()
        self.stopwatch = self._running.enter_context(Stopwatch(emulation.clock()).running())
        self.is_over = False
        self.sizes = [0]  # for each step, the elements that its training calls got
        self._ends: list[int] = []  # marks
        self._hurried: set[int] = set()  # these steps have the largest batches
        self._mixed: set[int] = set()  # these had more than training, or uneven routing
        self.stage_times = StageTimes(self.stopwatch)

    def note_end(self, *, is_hurried: bool, is_mixed: bool) -> None:
        step = len(self._ends)
        self._hurried |= {step} if is_hurried else set()
        self._mixed |= {step} if is_mixed else set()
        self._ends.append(self.stopwatch.mark())
        self.sizes.append(0)
        has_enough = len(self._ends) >= _MAX_STEPS or self.stopwatch.entries > _MAX_ENTRIES
        if len(self._ends) >= _FEWEST_STEPS and (len(self._hurried) >= _MAX_HURRIED or has_enough):
            self.stop()

    def stop(self) -> None:
        self.is_over = True
        self._running.close()

    def laps(self) -> dict[int, Lap]:
        """The steps that only train, if there are any. The first, which is 0, has none."""
        laps = dict(enumerate((Lap(*ends) for ends in itertools.pairwise(self._ends)), 1))
        return {step: lap for step, lap in laps.items() if step not in self._mixed} or laps

    def typical_steps(self, size: float | None) -> list[list[Lap]]:
        """One of that size, which others make up, or else those that ran in the job's own order."""
        laps = self.laps()
        if size and (sizes := {step: self.sizes[step] for step in laps if self.sizes[step]}):
            weights = weights_for(size, sizes)
            return [[laps[step]._replace(weight=weight) for step, weight in weights.items()]]
        in_order = [[lap] for step, lap in laps.items() if step not in self._hurried]
        return in_order or [[lap] for lap in laps.values()]


class StepTimes:
    def __init__(self) -> None:
        self._phases: list[_Phase] = []
        self._models: set[tuple[int, int]] = set()  # each by its id, with its trainable weights
        self._has_evaluated = self._has_saved = False  # since the latest step
        self._is_uneven = False
        self._evaluations: dict[int, float] = {}  # the seconds of the steps that began with one
        self._ended_at = 0.0

    def start(self) -> None:
        if emulation.emulated_gpu():
            self._phases = [_Phase(1)]

    def stop(self) -> None:
        for phase in self._phases:
            phase.stop()

    def note_call(self, call: ModelCall, step: int) -> None:
        if not (self._phases and call.has_grad):
            return
        if (model := (id(call.module), call.trainable)) not in self._models:
            self._models.add(model)
            is_late = step >= self._phases[-1].first_step + _FEWEST_STEPS
            if is_late and len(self._phases) < _MAX_PHASES:
                self.stop()
                self._phases.append(_Phase(step))
        if not (phase := self._phases[-1]).is_over:
            phase.sizes[-1] += math.prod(call.shape or ())

    def note_message(self, action: Action, message: str, work: NcclCall) -> None:
        if self._phases and not (phase := self._phases[-1]).is_over:
            phase.stage_times.note(action, message, work)

    def stage_steps(self, also_on: Sequence[str]) -> dict[int, StageSteps]:
        """When this stage sends and receives in a few steps, by their numbers."""
        return {
            phase.first_step + step: phase.stage_times.step_in(lap, also_on)
            for phase in self._phases[-1:]
            for step, lap in list(phase.laps().items())[:_MAX_STAGE_STEPS]
        }

    def note_evaluation(self) -> None:
        self._has_evaluated = True

    def note_uneven_routing(self) -> None:
        self._is_uneven = True

    def note_saving(self) -> None:
        self._has_saved = True

    def note_end(self, step: int, *, is_hurried: bool, has_cut: bool) -> None:
        """With `has_cut`, an evaluation may have been shortened."""
        if not self._phases:
            return
        if not (phase := self._phases[-1]).is_over:
            is_mixed = self._has_evaluated or self._has_saved or self._is_uneven
            phase.note_end(is_hurried=is_hurried, is_mixed=is_mixed)
        began, self._ended_at = self._ended_at, emulation.clock().read().seconds
        if (
            self._has_evaluated
            and not (is_hurried or has_cut)
            and len(self._evaluations) < _MAX_STEPS
        ):
            self._evaluations[step] = self._ended_at - began
        self._has_evaluated = self._has_saved = self._is_uneven = False

    def describe(
        self, document: RunDocument, epoch: EpochScores | None, also_on: Sequence[str]
    ) -> None:
        """Add the mean time of a step, in which each phase counts by its number of steps."""
        self.stop()
        if not self._phases:
            return
        sizes = self._phases[0].sizes
        size = epoch.typical_size(sizes) if epoch and len(set(sizes) - {0}) > 1 else None
        times = {
            phase.first_step: time
            for phase in self._phases
            if (time := phase.stopwatch.estimate(phase.typical_steps(size), also_on))
        }
        if not times:
            return
        script = document["script"]
        last = max(script.get("planned_steps", 0), document["steps"][-1]["step"])
        lengths = [b - a for a, b in itertools.pairwise([*times, last + 1])]
        document["step_time"] = time = weighted_mean(list(times.values()), lengths)
        if len(steps := list(self._evaluations)) > 1:  # they recur, as rollouts do
            period = (steps[-1] - steps[0]) / (len(steps) - 1)
            seconds = statistics.fmean(self._evaluations[step] for step in steps[1:])
            script["time_between_steps"] = max(seconds / time["seconds"] - 1, 0) / period
