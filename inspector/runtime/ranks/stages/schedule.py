"""A rank's stages under one of torch's schedules.

Between the first micro-batches and the last, a steady pipeline only repeats itself. On an emulated
GPU those are skipped: they are sent and received, and take their time, but the model does not run.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from inspector import emulation
from inspector.jobs.layout import SCHEDULES
from inspector.runtime.ranks.stages.parts import ModelPart
from inspector.runtime.ranks.stages.plan import StagePlan
from inspector.runtime.ranks.stages.probing import Spec
from inspector.runtime.tensors import find_tensors
from inspector.runtime.workloads.step import Step
from inspector.torch_compat.pipelining import run_schedule, stage_with_actions_through

_FIRST = 2  # the first makes the gradients and gathers FSDP's weights, and the second is typical


class Pipeline:
    def __init__(
        self,
        plan: StagePlan,
        parts: Sequence[tuple[ModelPart, nn.Module]],
        step: Step,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        """Each part comes with the module that is called for it, which may be DDP's."""
        from torch.distributed import pipelining

        self.plan, self._parts, self._device = plan, [part for part, _ in parts], device
        self.is_brief = False  # only as many micro-batches run as the step's time needs
        self.on_step: Callable[[], None] = lambda: None
        count = plan.micro_batches
        self._last = plan.micro_batches_in_flight + 1
        self._may_skip = emulation.emulated_at(device) is not None
        self._recorded: dict[tuple[int, str], bytes] = {}
        self._owed: collections.Counter[tuple[int, str]] = collections.Counter()
        # Each micro-batch runs on the same inputs. This stands for the rest of a script's batch.
        inputs = sum(each.nbytes for each in find_tensors((step.args, step.kwargs)))
        is_first = any(part.is_first for part in self._parts)
        shape = count, inputs * (count - 1) // count if is_first else 0
        self._batch = torch.empty(shape, dtype=torch.uint8, device=device)
        stages = [
            stage_with_actions_through(functools.partial(self._action, part))(
                module,
                index,
                len(plan.cuts) - 1,
                device,
                input_args=self._examples(part.incoming) or self._batch[:1].to("meta"),
                output_args=self._examples(part.outgoing) or torch.empty((), device="meta"),
                group=group,
            )
            for index, (part, module) in zip(plan.own_stages, parts, strict=True)
        ]
        for part in self._parts:
            part.listen()
        kind = getattr(pipelining, SCHEDULES[plan.schedule][0])
        self._schedule = kind(stages if len(stages) > 1 else stages[0], count, _loss_itself)

    @property
    def skips(self) -> bool:
        return self._may_skip and self.plan.micro_batches > _FIRST + self._last

    def _examples(self, specs: Sequence[Spec]) -> tuple[Tensor, ...]:
        return tuple(_empty(each, "meta").requires_grad_(each.is_float) for each in specs)

    def __call__(self, step: Step) -> None:
        """Forward and backward of all micro-batches."""
        self.on_step()
        for part in self._parts:
            part.step = step
        args = [self._batch] if any(part.is_first for part in self._parts) else []
        with emulation.clock().logging() if self._may_skip else contextlib.nullcontext():
            run_schedule(self._schedule, *args, target=self._batch, return_outputs=False)

    def _runs(self, micro_batch: int) -> bool:
        """DDP reduces in the last one."""
        last = 1 if self.is_brief else self._last
        return not (self._may_skip and _FIRST <= micro_batch < self.plan.micro_batches - last)

    @contextlib.contextmanager
    def _action(self, part: ModelPart, name: str, micro_batch: int) -> Iterator[None]:
        if not self._may_skip:
            yield
            return
        key, clock = (part.span.start, name), emulation.clock()
        if self._runs(micro_batch):
            start = clock.position()
            yield
            if micro_batch == _FIRST - 1:
                self._recorded[key] = clock.entries_since(start) or self._recorded.get(key, b"")
        else:
            self._owed[key] += 1
            try:
                part.stand_in = functools.partial(self._skipped_forward, part)
                with emulation.untimed():
                    yield
            finally:
                part.stand_in = None
        if key in self._recorded:
            for _ in range(self._owed.pop(key, 0)):
                clock.repeat(self._recorded[key])

    def _skipped_forward(self, part: ModelPart, *received: Tensor) -> Any:
        specs = part.outgoing or [Spec(torch.Size(), torch.float32)]
        anchor = torch.empty(0, device=self._device, requires_grad=True)
        outputs = _Skipped.apply(specs, anchor, *received)
        return outputs[0] if part.is_last else outputs


class _Skipped(torch.autograd.Function):
    """Has a stage's outputs and its inputs' gradients, and saves nothing."""

    @staticmethod
    def forward(context: Any, specs: Sequence[Spec], anchor: Tensor, *inputs: Tensor) -> Any:
        context.inputs = [Spec(each.shape, each.dtype) for each in inputs]
        context.device = anchor.device
        return tuple(_empty(each, anchor.device) for each in specs)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        gradients = (_empty(s, context.device) if s.is_float else None for s in context.inputs)
        return None, None, *gradients


def _empty(spec: Spec, device: torch.device | str) -> Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device=device)


def _loss_itself(loss: Tensor, _: Tensor) -> Tensor:
    """The last stage has computed it, with the model's own labels."""
    return loss
