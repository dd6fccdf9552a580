"""Recording a step and measuring its nodes, under a guard. `inspect` and `audit` begin here."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from inspector.emulation import caveats
from inspector.engines.inspect.capture import CaptureConfig, Recording, record
from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.capture.saves import Examine
from inspector.engines.inspect.measure.revisits import Revisits
from inspector.engines.inspect.measure.schedule import Scheduler, training_mode
from inspector.results.graph import Graph, Target
from inspector.results.notices import Notice, notice
from inspector.results.progress import Counting, Progress
from inspector.runtime.headroom import failing_allocations
from inspector.runtime.host_memory import Trimmer, collector_paused
from inspector.runtime.interception.patches import collectives_refused, cuda_graphs_bypassed
from inspector.runtime.meters.base import Meter
from inspector.runtime.preserve import Guard
from inspector.runtime.workloads.step import Step
from inspector.simulation.costs import Cost
from inspector.simulation.ledger import Ledger, add_up
from inspector.torch_compat.tensors import FAKE_TENSOR_LOGGER

_RECORDING, _MEASURING = Counting("Recording", "nodes"), Counting("Measuring", "nodes")


class RecordingListener(Protocol):
    """Sees what exists only while the recording runs."""

    def begin_recording(self) -> Examine: ...
    def on_nodes(self, count: int) -> None: ...
    def on_live_call(self, job: NodeJob, cost: Cost) -> None: ...


@dataclass
class Measurement:
    recording: Recording
    costs: list[Cost]  # by node
    ledger: Ledger
    guard: Guard

    def unmeasured(self) -> list[str]:
        reasons = (cost.failure or self.ledger.doubts.get(i) for i, cost in enumerate(self.costs))
        return by_place(self.recording.graph, {i: r for i, r in enumerate(reasons) if r})

    def notices(self) -> list[Notice]:
        """The measurement's notices, which are complete once the guard has put everything back."""
        shapes = [str(tuple(tensor.shape)) for tensor in self.guard.overwritten[:1]]
        return [*(notice("unseen_write", shape=s) for s in shapes), *self.recording.graph.notices]


def by_place(graph: Graph, reasons: Mapping[int, str]) -> list[str]:
    """One line for each place and cause, given the causes by node."""
    places: dict[tuple[str, str], list[int]] = {}
    for index, reason in reasons.items():
        places.setdefault((graph.nodes[index].source, reason), []).append(index)
    return [
        f"{graph.locate(first)}{f' and {len(others)} more like it' if others else ''}: {reason}."
        for (_, reason), (first, *others) in places.items()
    ]


@contextlib.contextmanager
def measured(
    step: Step,
    meter: Meter,
    on_meta: bool,
    timing: bool,
    progress: Progress,
    listener: RecordingListener | None = None,
) -> Iterator[Measurement]:
    """Record and measure a step. The block may run the model; then all is as it was."""
    with _controlled(meter.device), Guard(meter.device) as guard:
        guard.protect_module(step.model)
        if isinstance(step.loss, torch.nn.Module):
            guard.protect_module(step.loss)
        guard.protect((step.args, step.kwargs))
        bypassed: dict[Notice, None] = {}
        with (
            failing_allocations(meter.device),
            collectives_refused(),
            cuda_graphs_bypassed(lambda: bypassed.setdefault(notice("cuda_graphs_bypassed")))
            if meter.device.type == "cuda"
            else contextlib.nullcontext(),
        ):
            measurement = _record_and_measure(
                step, meter, on_meta, guard, timing, progress, listener
            )
            measurement.recording.graph.notices.update(bypassed)
            yield measurement


def _record_and_measure(
    step: Step,
    meter: Meter,
    on_meta: bool,
    guard: Guard,
    timing: bool,
    progress: Progress,
    listener: RecordingListener | None,
) -> Measurement:
    """Record and measure, and once more with real operands if a call fails on made-up ones."""
    trimmer, imported = Trimmer(), len(sys.modules)
    live_targets: set[Target] = set()

    def after_recording(done: int) -> None:
        nonlocal imported
        trimmer.check()
        if listener:
            listener.on_nodes(done)
        if len(sys.modules) > imported:
            # An import leaves cycles that pin the model's frames, and a real step collects them.
            imported = len(sys.modules)
            gc.collect(0)
        progress(_RECORDING, done, None)

    def attempt(scheduler: Scheduler) -> Measurement | None:
        def measure_live(recording: Recording, number: int) -> None:
            cost = scheduler.measure_live(recording, number)
            if listener:
                listener.on_live_call(recording.jobs[number], cost)

        config = CaptureConfig(
            step.model,
            meter.device,
            on_meta,
            guard,
            measure_live,
            after_recording,
            live_targets,
            listener.begin_recording if listener else None,
            for_planning=timing,
        )
        recording = record(step, config)
        total = len(recording.graph.nodes)
        revisits = Revisits(step, config, recording, scheduler)
        while True:
            costs = scheduler.measure_all(recording, lambda n: progress(_MEASURING, n, total))
            if scheduler.failed_on_made_up_operands and not live_targets:
                live_targets.update(scheduler.failed_on_made_up_operands)
                return None
            ledger = add_up(recording.graph, costs, str(meter.device), bool(meter.noise))
            # An audit has no use for the peak, and knows each live call by its first cost.
            if listener or not revisits.improve(costs, ledger):
                return Measurement(recording, costs, ledger, guard)

    while (measurement := attempt(Scheduler(meter, timing))) is None:
        guard.rewind()
    return measurement


@contextlib.contextmanager
def _controlled(device: torch.device) -> Iterator[None]:
    """The global state that an inspection needs, whatever its caller's is."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(training_mode())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(collector_paused())  # it would free unrelated tensors under the meter
        stack.enter_context(caveats.ignored())  # the recording and the trials collect their own
        logger = logging.getLogger(FAKE_TENSOR_LOGGER)  # it logs what it is about to raise
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        yield
