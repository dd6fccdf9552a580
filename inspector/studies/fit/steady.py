"""Running steps until the allocator repeats itself."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from inspector.jobs.job import Job
from inspector.remedies.kinds.released_outputs import ReleasedOutputs
from inspector.results.notices import Notice, notice
from inspector.runtime.headroom import is_out_of_memory
from inspector.runtime.ranks.playing import routing_for
from inspector.runtime.ranks.stages.timer import StageTimer
from inspector.runtime.workloads.draws import ForcedDraws
from inspector.runtime.workloads.generation import generate
from inspector.runtime.workloads.step import Step, default_loss
from inspector.studies.fit.job import MAX_STEPS
from inspector.studies.fit.step_timer import StepTimer

_MAX_MICRO_BATCHES = 2  # the second has the gradients beside it, and so has each later one
_SAME_PATH = 0.99  # two forwards whose requests are this close


class SteadyRun:
    def __init__(
        self,
        job: Job,
        step: Step,
        optimizer: Optimizer | None,
        device: torch.device,
        is_brief: bool = False,
    ) -> None:
        self._job, self._optimizer, self._device = job, optimizer, device
        self._step = dataclasses.replace(step, loss=self._loss_of)
        self._loss_function = step.loss or default_loss
        self._draws = ForcedDraws(step.model)
        self.routing = routing_for(job)
        self._is_high: bool | None = None
        self._is_brief = is_brief
        self.stage_timer = StageTimer(device) if step.pipeline else None
        if step.pipeline:
            step.pipeline.is_brief = True  # the first step is for what lasts
        self._micro_batches = min(job.accumulate, _MAX_MICRO_BATCHES)
        self.allocated_bytes = torch.cuda.memory_allocated(device)
        self.reserved_bytes = torch.cuda.memory_reserved(device)
        self.lasting_bytes = self.allocated_bytes
        self.pass_bytes: int | None = None
        self.timer = StepTimer(device, job.accumulate, step.no_sync is not None)
        self._loss: torch.Tensor | None = None
        self._outputs: Any = None
        self._forward_ended = 0  # when so many bytes had ever been requested
        self._first_retries = self._retries()
        self.notices: dict[Notice, None] = {}

    def step(self) -> None:
        if self._job.generate is None:
            self._draws.begin_step(self._is_high)
            with contextlib.nullcontext() if self._is_high is None else self._draws.installed():
                self._step.train(self._device, self._optimizer, self._micro_batches, self._keep)
        elif generate(self._step, self._job.generate):
            self.notices[notice("skipped_tokens")] = None

    def _loss_of(self, outputs: Any) -> Any:
        """Keep the outputs through the next forward, as `outputs = model(**batch)` does."""
        if not (self._step.pipeline or ReleasedOutputs.name in self._job.remedies):
            self._outputs = outputs
        return self._loss_function(outputs)

    def _keep(self, loss: torch.Tensor) -> torch.Tensor:
        """Keep the loss through the next forward, as a script does. It can hold a `.grad`."""
        self._loss, self._forward_ended = loss, self._requested()
        self.timer.end_forward()
        return loss

    def _choose_draws(self) -> bool:
        """Run a step at each extreme of the model's random choices, and keep to the costlier.

        It says whether the latest step was of the kind that it keeps to. A model that draws nothing
        takes one step.
        """
        costs = {}
        for self._is_high in (True, False, True):  # the first step also allocates what lasts
            before = self._requested()
            try:
                self._measured_step()
            except Exception as error:  # with every layer dropped, there may be no gradient
                if is_out_of_memory(error) or not self._draws.has_drawn:
                    raise
                continue
            if not self._draws.has_drawn:
                self._is_high = None
                return True
            costs[self._is_high] = self._forward_ended - before
        self._is_high = max(costs, key=lambda is_high: (costs[is_high], is_high), default=None)
        if len(costs) < 2 or min(costs.values()) < _SAME_PATH * max(costs.values()):
            self.notices[notice("forced_draws")] = None
        return bool(self._is_high)

    def _requested(self) -> int:
        return torch.cuda.memory_stats(self._device)["requested_bytes.all.allocated"]

    def until_steady(self, most_steps: int, hopeless_bytes: float) -> None:
        """Run steps until the blocks repeat. Above `hopeless_bytes`, two are close enough.

        With experts across ranks, those are the steps after two even ones, which give the time.
        """
        # A compiled model draws inside its graph, where nothing can be forced.
        may_draw = self._job.generate is None and not self._job.compile
        self._repeat(most_steps, hopeless_bytes, may_draw)
        if self.routing.has_experts:
            self.routing.even_peak_bytes = self.allocated_bytes
            self.routing.begin_step(is_uneven=True)
            self._repeat(most_steps, hopeless_bytes, may_draw=False)

    def _repeat(self, most_steps: int, hopeless_bytes: float, may_draw: bool) -> None:
        routing, ends = self.routing, []
        layouts: list[int] = []
        with self._noting_updates():
            has_run = may_draw and self._choose_draws()
            for step in range(most_steps):
                if step or not has_run:
                    self._measured_step()
                ends.append(torch.cuda.memory_stats(self._device)["requested_bytes.all.current"])
                is_hopeless = layouts and self.allocated_bytes > hopeless_bytes
                is_timed = step and routing.has_experts and not routing.is_uneven
                routing.begin_step(routing.is_uneven)
                if (layout := self._layout()) in layouts or is_hopeless or is_timed:
                    return
                layouts.append(layout)
        # Under pressure the blocks can move about for ever. Only growth is a reason for doubt.
        if most_steps == MAX_STEPS and ends[-1] > ends[-2] > ends[-3]:
            self.notices[notice("not_steady", steps=MAX_STEPS, bytes=ends[-1] - ends[-2])] = None

    def _measured_step(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)
        self.pass_bytes = None
        with contextlib.ExitStack() as timers:
            if not self.routing.is_uneven:
                timers.enter_context(self.timer.step())
                timers.enter_context(self.stage_timer or contextlib.nullcontext())
            self.step()
        if self._step.pipeline:
            self._step.pipeline.is_brief = self._is_brief
        peak = torch.cuda.max_memory_allocated(self._device)
        if self.pass_bytes is None:
            self.pass_bytes = peak
        self.allocated_bytes = max(self.allocated_bytes, peak)
        self.reserved_bytes = max(self.reserved_bytes, torch.cuda.max_memory_reserved(self._device))

    @contextlib.contextmanager
    def _noting_updates(self) -> Iterator[None]:
        def before(*_: object) -> None:
            self.pass_bytes = torch.cuda.max_memory_allocated(self._device)
            self.timer.mark()

        def after(*_: object) -> None:
            self.lasting_bytes = torch.cuda.memory_allocated(self._device)

        with contextlib.ExitStack() as stack:
            if self._optimizer:
                stack.enter_context(self._optimizer.register_step_pre_hook(before))
                stack.enter_context(self._optimizer.register_step_post_hook(after))
            yield

    @property
    def is_tight(self) -> bool:
        """Whether the allocator has had to give cached blocks back."""
        return self._retries() > self._first_retries and "expandable" not in self._job.remedies

    def _retries(self) -> int:
        """Those that succeeded. A convolution can ask in vain for a workspace, and do without."""
        statistics = torch.cuda.memory_stats(self._device)
        return statistics["num_alloc_retries"] - statistics["num_ooms"]

    def _layout(self) -> int:
        """A hash of the allocator's blocks. After equal ones, a step does what the last did."""
        return hash(
            tuple(
                (block["address"], block["size"], block["state"])
                for segment in torch.cuda.memory_snapshot()
                for block in segment["blocks"]
            )
        )
