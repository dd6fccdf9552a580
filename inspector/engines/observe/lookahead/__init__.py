"""Hurrying a job on an emulated GPU to its worst step. docs/worst-step.md has the rules.

Its values are made up and its files are safe, so its own loop can run on. First the work of calls
that show nothing new is skipped. If the job is still long, each epoch shrinks to its largest
batches, and the loop's counters move on to the steps at which something may start.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from inspector.engines.observe.counters import Level
from inspector.engines.observe.foresight import Foresight
from inspector.engines.observe.lookahead.epochs import Epochs
from inspector.engines.observe.lookahead.evaluations import EvaluationPass
from inspector.engines.observe.lookahead.loops import ScriptLoops
from inspector.engines.observe.lookahead.pace import JobPace
from inspector.engines.observe.lookahead.skipping import Novelty, Skipper
from inspector.engines.observe.lookahead.trainers import LoopSchedule, follow_trainers
from inspector.engines.observe.model_calls import ModelCall
from inspector.engines.observe.moments import MomentLog
from inspector.engines.observe.steps import WINDOW, Steps
from inspector.results.notices import Notice, add_notices, notice
from inspector.results.schema import RunDocument, Unreached
from inspector.results.verdict import figures_of
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.meters.allocator_settings import allocator_record

SLACK = 0.01  # of the peak. So much more may be in use beside a call that is skipped
_FRAGMENTATION = 0.4  # of what the worst step adds. An allowance, and no bound
_MAX_HIGHER_IN_DETAIL = 6
_LONG_EVALUATION = 24  # calls
_RIVAL = 0.7  # of the largest call
_MAX_RIVALS_WORK, _CHEAP_STEP = 40_000, 3_000  # allocations
_CALLS_OF_A_STEP = 4  # more without a backward are taken to be an evaluation


class Lookahead:
    def __init__(
        self,
        steps: Steps,
        moments: MomentLog,
        foresight: Foresight,
        level: Callable[[], Level],
        skips: bool,
        on_pass_end: Callable[[], object],
    ) -> None:
        self._steps, self._moments, self._level, self._skips = steps, moments, level, skips
        self._foresight, self._on_pass_end = foresight, on_pass_end
        self._pace, self._skipper, self.epochs = JobPace(), Skipper(level), Epochs(self)
        self._loops = ScriptLoops(foresight.planned_steps)
        self._schedule: LoopSchedule = self._loops
        self._evaluation = EvaluationPass()
        self._done_at: dict[str, int] = {}  # the bytes in use at the latest evaluation and saving
        self._calls_without_backward = self._calls_without_grad = self._higher_in_detail = 0
        self._bytes_at_step = self._bytes_in_detail = self._bytes_at_first_call = 0
        self._is_on = self._has_shrunk = self._has_evaluated = False
        self._rivals_work = 0
        self._skipped: set[int] = set()  # steps in which no training call was run
        self._unfinished: set[Unreached] = set()

    @contextlib.contextmanager
    def installed(self, stop: Callable[[], object]) -> Iterator[None]:
        self._is_on = True
        follow_trainers(self._on_trainer, self._is_due)
        try:
            with (
                self.epochs.installed(),
                register_optimizer_step_pre_hook(self._skipper.before_update),
                register_optimizer_step_post_hook(self._skipper.after_update),
                self._pace.bounded(stop),
            ):
                yield
        finally:
            self._is_on = False

    def keep_order(self, count_stages: Callable[[], int] = lambda: 1) -> None:
        """From now on skip and reorder nothing, because other ranks must get every message."""
        self._skips, self.epochs.keeps_order = False, True
        self._pace.keeps_order, self._pace.count_stages = True, count_stages

    @property
    def is_over(self) -> bool:
        return self._pace.is_over

    @property
    def is_in_pass(self) -> bool:
        """Whether an earlier call has saved tensors for a backward that is still to come."""
        calls = self._calls_without_backward
        if self._pace.keeps_order and not self._calls_without_grad:  # a stage's passes overlap
            return True
        return self._calls_without_grad < calls and 1 < calls <= _CALLS_OF_A_STEP

    def describe(self, document: RunDocument) -> None:
        script = document["script"]
        script["batches"] = self.epochs.records()
        if script["ending"] == "stopped" and self._moments.current in ("evaluation", "saving"):
            self._unfinished.add("saving" if self._moments.current == "saving" else "evaluation")
        document["not_reached"] = [*document["not_reached"], *self._unfinished]
        if self._skipper.skipped_calls or self._steps.left_out or self.epochs.has_cut:
            rows = document["steps"]
            highest = max((row["peak_bytes"] or 0 for row in rows), default=0)
            for row in rows:  # the highest may have had an evaluation before it
                if row["step"] in self._skipped and row["peak_bytes"] != highest:
                    row["peak_bytes"] = None
            script["skipped_steps"] = self._steps.left_out + len(self._skipped)
            code = "failed_after_skipping" if script["ending"] == "raised" else "looked_ahead"
            add_notices(document, [notice(code), *self._doubts_about_order(document)])

    def _doubts_about_order(self, document: RunDocument) -> list[Notice]:
        """Batches that were left out can leave the cache in other pieces than those that ran."""
        figures, has_retried = figures_of(document), self._level().retries
        if not (figures and self.shapes_vary and self._steps.left_out and has_retried):
            return []
        if (
            document["out_of_memory"]
            or allocator_record(torch.device("cuda"))["expandable_segments"]
        ):
            return []
        lasting = min((row.end_bytes for row in self._steps.rows[-WINDOW:] if row), default=0)
        allowance = int(_FRAGMENTATION * (figures.allocated_bytes - lasting))
        room = figures.capacity_bytes - figures.outside_bytes
        is_close = figures.reserved_bytes <= room < figures.allocated_bytes + allowance
        return [notice("order_of_batches", missing_bytes=allowance)] if is_close else []

    def has_run_longest(self, has_finished: bool) -> bool:
        if (is_covered := self.epochs.has_covered_all) or not has_finished:
            return bool(is_covered)
        if not (self._steps.left_out or self.epochs.has_cut):
            return True
        # Lengths that only ever grow are a curriculum, whose last step has run.
        return is_covered is None and (self._loops.has_read_list or not self._has_shrunk)

    def on_forward(self, call: ModelCall, run: Function, must_run: bool) -> tuple[Function, bool]:
        """What to call in place of `run`, and whether that may be the peak, and so wants detail."""
        level = self._level()
        self._pace.note(level.allocations)
        self.epochs.on_forward(call.has_grad)
        if not self._calls_without_backward:
            self._bytes_at_first_call = level.nbytes
        self._calls_without_backward += 1
        self._calls_without_grad = 0 if call.has_grad else self._calls_without_grad + 1
        novelty, ran = self._skipper.judge(call, level, self._slack_bytes())
        self._has_shrunk |= call.has_grad and self.shapes_vary and self._skipper.is_smaller(call)
        wants_detail = self._may_be_peak(call, novelty, level)
        if self._is_rival(call, novelty):
            must_run, wants_detail = True, wants_detail or self._pace.step_work < _CHEAP_STEP
        # A new shape can make the allocator reserve more, so they are run while there is time.
        most = Novelty.NEW_SHAPE if self._pace.is_hurried or not call.has_grad else Novelty.SEEN
        is_long = self._pace.may_skip or self._calls_without_grad > _LONG_EVALUATION
        may_skip = novelty <= most and self._skips and is_long and not must_run
        # Once the allocator has given its cache back, even a shape that it has seen can change it.
        if level.retries and self.shapes_vary and call.has_grad:
            may_skip &= self._pace.is_hurried
        if may_skip and (stand_in := self._skipper.stand_in_for(call, run)):
            return stand_in, wants_detail
        return self._skipper.learning(call, ran, novelty >= Novelty.LARGER, run), wants_detail

    def forget_sizes(self) -> None:
        """Calls of the sizes that have run will need more from now on."""
        self._skipper.forget_sizes()

    def _is_rival(self, call: ModelCall, novelty: Novelty) -> bool:
        """Whether it is nearly the largest. A loss outside the model can then make it the worst."""
        if not call.has_grad or novelty == Novelty.SEEN or self._rivals_work > _MAX_RIVALS_WORK:
            return False
        if is_rival := self.shapes_vary and self._skipper.share_of_largest(call) > _RIVAL:
            self._rivals_work += self._pace.step_work // self.epochs.per_step
        return is_rival

    def _may_be_peak(self, call: ModelCall, novelty: Novelty, level: Level) -> bool:
        peak = max(self._moments.peak_bytes, level.peak_bytes)
        is_tight = self._room_bytes() < 0.1 * peak
        if novelty == Novelty.NEW_FORM:
            return True
        if self._pace.keeps_order and call.has_grad:  # a stage's level changes with each call
            level = level._replace(nbytes=self._bytes_at_step)
            novelty = Novelty.SEEN if novelty == Novelty.HIGHER else novelty
        elif self._calls_without_backward > _CALLS_OF_A_STEP or not call.has_grad:
            is_collecting = level.nbytes > self._bytes_at_first_call + 2 * SLACK * peak
            is_collecting &= self._calls_without_grad != 1  # a teacher's, after the student's
            return is_collecting or (novelty == Novelty.LARGER and level.peak_bytes > 0.7 * peak)
        has_risen = level.nbytes > self._bytes_in_detail + SLACK * peak / 2
        if len(self._steps.rows) < WINDOW:
            self._bytes_in_detail = max(self._bytes_in_detail, level.nbytes)
        elif has_risen or novelty == Novelty.HIGHER:
            self._higher_in_detail += 1
            if self._higher_in_detail <= _MAX_HIGHER_IN_DETAIL or is_tight:
                self._bytes_in_detail = max(self._bytes_in_detail, level.nbytes)
                return True
        return novelty == Novelty.LARGER and not self.epochs.has_larger_to_come

    def _room_bytes(self) -> int:
        """What the peak has left free. A GPU that has grown to hold the job does not run out."""
        room = _capacity() - self._moments.peak_bytes
        return room if room > 0 else self._moments.peak_bytes

    def _slack_bytes(self) -> int:
        return int(min(SLACK * self._moments.peak_bytes, self._room_bytes() / 8))

    def backward(self, args: Args, kwargs: Kwargs) -> contextlib.AbstractContextManager[None]:
        self._calls_without_backward = self._calls_without_grad = 0
        self.epochs.on_backward()
        self._pace.on_backward()
        creates_graph = kwargs.get("create_graph", len(args) > 3 and args[3])
        is_plain = kwargs.get("accumulate_grad", False) and not creates_graph
        return self._skipper.backward(args[0], is_plain)

    def on_step(self) -> None:
        """Leave steps out after the one that has ended, if the job is in a hurry."""
        level, schedule, steps = self._level(), self._schedule, self._steps
        self._bytes_at_step, self._calls_without_backward = level.nbytes, 0
        if self._skipper.on_step(level):
            self._skipped.add(steps.latest)
        self._pace.note(level.allocations)
        if schedule.has_trainer or self._pace.is_hurried:
            schedule.observe(steps.latest)
        was_hurried = self._pace.is_hurried
        planned = self._foresight.planned_steps()
        is_tight = bool(level.retries) or 2 * level.reserved_bytes > _capacity()
        self._pace.on_step(
            planned and planned - steps.latest, schedule.has_trainer, is_tight and self.shapes_vary
        )
        if self._pace.is_hurried and not was_hurried:
            self._loops.aim_at(self._foresight.before_hurrying(), steps.latest)
        count = self.epochs.on_step()
        if self.is_hurried and (self._skips or schedule.has_trainer):
            if not (count or self.epochs.is_leading or self._is_sampling):
                count = schedule.steps_to_spare()
            if count:
                schedule.jump(count, count * self.epochs.per_step)
            count += schedule.jump_epochs(steps.latest)
        steps.left_out += count
        if count and not self.epochs.is_leading:  # the last steps have all that has grown
            self._higher_in_detail = 0

    @property
    def _is_sampling(self) -> bool:
        """Whether running more steps is the only way to come upon a longer batch."""
        is_unknown = (
            self._has_shrunk
            and self.epochs.has_covered_all is None
            and not self._loops.has_read_list
        )
        return (is_unknown and not self._pace.has_sampled) or self.epochs.has_larger_to_come

    def _on_trainer(self, schedule: LoopSchedule | None) -> bool:
        if self._schedule.has_missed_steps:
            self._unfinished.add("later_steps")
        self._schedule = schedule or self._loops
        return self._is_on

    def _is_due(self, kind: str) -> bool:
        if kind == "epoch":
            return not self.is_hurried
        before = self._done_at.get(kind)
        most = None if before is None else before + 2 * SLACK * self._moments.peak_bytes
        if is_due := not self.is_hurried or most is None or self._bytes_at_step > most:
            self._done_at[kind] = self._bytes_at_step
        return is_due

    # What `Epochs` asks.

    @property
    def is_hurried(self) -> bool:
        return self._pace.is_hurried and self._schedule.is_ready

    @property
    def shapes_vary(self) -> bool:
        return self._foresight.calls.shapes_vary

    @property
    def has_trainer(self) -> bool:
        return self._schedule.has_trainer

    def steps_left(self) -> int | None:
        return self._schedule.steps_left()

    def landmarks(self) -> Iterable[int]:
        return self._schedule.landmarks()

    def may_cut_evaluation(self, batches_left: int | None) -> bool:
        is_repeat = self.is_hurried and self._has_evaluated
        if not self._skips:
            return False
        may_cut = self._evaluation.may_be_cut(
            self._level(), batches_left, self._slack_bytes(), is_repeat
        )
        if self._evaluation.is_incomplete:
            self._unfinished.add("evaluation")
        return may_cut

    def on_pass(self, has_ended: bool) -> None:
        if not has_ended:
            self._evaluation = EvaluationPass()
            return
        if self._calls_without_backward > _CALLS_OF_A_STEP:
            self._has_evaluated = True
            self._on_pass_end()


def _capacity() -> int:
    return torch.cuda.get_device_properties().total_memory if torch.cuda.is_initialized() else 0
