"""The time of a pipeline's step, from what each stage does when it never has to wait.

A stage works from one event to the next. A message travels once both ends have posted it, and a
stage that awaits it stands still until it has arrived.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from inspector.results.schema import GpuStepTime, StepTime

Action = Literal["send", "receive", "await_send", "await_receive"]

_STEPS = 3  # the first starts with an empty pipeline, and the second may still differ


class StageEvent(NamedTuple):
    action: Action
    message: str  # the same at both ends
    at: float  # seconds of the stage's own work, since its step began
    transfer_seconds: float


class StageStep(NamedTuple):
    events: Sequence[StageEvent]
    seconds: float  # of its own work


def step_seconds(stages: Sequence[StageStep]) -> float:
    """The period of the steps. A message that only one end has is not waited for."""
    ends = {(action, message) for stage in stages for action, message, *_ in stage.events}
    posted: dict[tuple[Action, str, int], float] = {}
    walkers = [_Walker(stage, ends, posted) for stage in stages]
    while busy := [each for each in walkers if len(each.step_ends) < _STEPS]:
        if not [each for each in busy if each.walk()]:
            # The stages did run, so the backend has buffered a send.
            next((each for each in busy if each.awaits_send), busy[0]).walk(is_released=True)
    return max(w.step_ends[-1] for w in walkers) - max(w.step_ends[-2] for w in walkers)


class _Walker:
    """One stage's way through its steps."""

    def __init__(
        self,
        stage: StageStep,
        ends: set[tuple[Action, str]],
        posted: dict[tuple[Action, str, int], float],
    ) -> None:
        self._stage, self._ends, self._posted = stage, ends, posted
        self._next, self._delay = 0, 0.0  # the delay is from an event's `at` to its true time
        self.step_ends: list[float] = []

    @property
    def awaits_send(self) -> bool:
        return self._stage.events[self._next][0] == "await_send"

    def walk(self, is_released: bool = False) -> bool:
        """Go on until a message is lacking, or to the step's end. Says whether it has moved."""
        step, first = len(self.step_ends), self._next
        for action, message, at, transfer in self._stage.events[first:]:
            keys = [(end, message, step) for end in _ENDS if (end, message) in self._ends]
            if action in _ENDS:
                self._posted[action, message, step] = at + self._delay
            elif len(keys) == len(_ENDS):
                times = [self._posted[key] for key in keys if key in self._posted]
                if len(times) < len(keys) and not is_released:
                    return self._next > first
                self._delay = max(self._delay, max(times, default=0) + transfer - at)
            self._next, is_released = self._next + 1, False
        self._next, self._delay = 0, self._delay + self._stage.seconds
        self.step_ends.append(self._delay)
        return True


_ENDS: tuple[Action, Action] = ("send", "receive")

OWN_GPU = ""
StageSteps = dict[str, StageStep]  # by a GPU's name as in `on_gpus`, or by `OWN_GPU`


def with_bubbles(own: StepTime, stages: Sequence[StageSteps]) -> StepTime:
    """One stage's time, with its waiting for the others. `stages` has that one too."""

    def stretched(time: GpuStepTime, gpu: str) -> GpuStepTime:
        steps = [StageStep(*each[gpu]) for each in stages]  # JSON has made lists of them
        waiting = max(step_seconds(steps) - time["seconds"], 0)
        whole = time.copy()
        whole["seconds"] += waiting
        whole["communication_seconds"] += waiting
        whole["bubble_seconds"] = waiting
        return whole

    others = {
        gpu: stretched(time, gpu)
        for gpu, time in own["on_gpus"].items()
        if all(gpu in each for each in stages)
    }
    return {**stretched(own, OWN_GPU), "on_gpus": others}
