"""Measuring each distinct node once, under the gradient that it would really receive."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch

from inspector.emulation import caveats
from inspector.emulation.workspaces import CallKind, CallSite, Workspaces
from inspector.engines.inspect.capture.recording import NodeJob, Recording
from inspector.engines.inspect.measure.inventory import MismatchError
from inspector.engines.inspect.measure.kernels import probe_kernels
from inspector.engines.inspect.measure.memory import measure_memory
from inspector.engines.inspect.measure.side_effects import side_effects_undone
from inspector.engines.inspect.measure.timing import measure_time, operand_supply, run_once
from inspector.engines.inspect.measure.trial import is_made, make_operands
from inspector.results.errors import InspectorError, describe
from inspector.results.graph import Graph, Output, Target, TensorLayout
from inspector.runtime.headroom import (
    OutOfRoomError,
    available_bytes,
    is_out_of_memory,
    refused_bytes,
)
from inspector.runtime.meters.base import Meter
from inspector.simulation.costs import (
    UNDEFINED,
    BackwardContext,
    Cost,
    Incoming,
    layout_bytes,
    peak_of,
    summed_layout,
)
from inspector.simulation.estimate import estimate

_ALWAYS_FITS = 32 * 2**20


class Scheduler:
    """Measures the nodes of one recording."""

    def __init__(self, meter: Meter, timing: bool) -> None:
        self._meter = meter
        self._timing = timing
        self._live: dict[int, Cost] = {}  # by call, under a guess
        self._measured: dict[tuple[int, Incoming], Cost] = {}  # the other calls
        self.revisited: dict[int, Cost] = {}  # by node, in place of the guess
        self._doubts: list[tuple[int, CallKind, int]] = []  # a node, a call, and its missing bytes
        self.failed_on_made_up_operands: set[Target] = set()

    def measure_live(self, recording: Recording, number: int) -> Cost:
        """Measure a call in the middle of forward, when its gradient can only be guessed."""
        job = recording.jobs[number]
        incoming = tuple(
            gradient_like(output.layout) if _is_returned(output) else None
            for output in job.call.outputs
        )
        exclusive = frozenset(position for position, layout in enumerate(incoming) if layout)
        job.measured = True
        self._live[number] = self.measure_in(BackwardContext(incoming, exclusive), recording, job)
        return self._live[number]

    def measure_in(self, context: BackwardContext, recording: Recording, job: NodeJob) -> Cost:
        """Measure a live job in this backward context."""
        with contextlib.ExitStack() as stack:
            if job.live and job.live.has_function and not recording.graph.on_meta:
                with neutral(job, self._meter.device), caveats.ignored():
                    stack.enter_context(side_effects_undone(job, context.incoming))
            return self._measure(recording.graph, job, job.node, context)

    def measure_all(self, recording: Recording, report: Callable[[int], None]) -> list[Cost]:
        """A cost for every node. Going backwards tells each node the layout of its gradient."""
        graph = recording.graph
        measured = self._measured
        waiting: dict[int | None, TensorLayout] = {graph.loss.slot: graph.loss_layout}
        costs = []
        for index in reversed(range(len(graph.nodes))):
            node = graph.nodes[index]
            job = recording.jobs[node.call]
            incoming = tuple([waiting.pop(output.slot, None) for output in node.outputs])
            if job.obstacle:
                cost = Cost(failure=job.obstacle)
            elif job.measured:
                cost = self.revisited.get(index, self._live[node.call])
            elif (node.call, incoming) in measured:
                cost = measured[node.call, incoming]
            else:
                cost = self._measure(graph, job, index, BackwardContext(incoming))
                measured[node.call, incoming] = cost
                if cost.failure:
                    self.failed_on_made_up_operands.add(job.call.target)
            if cost.failure:
                cost = estimate(graph, index, cost.failure)
            if index in graph.spoiled:
                _refuse_spoiled(graph, index, any(g and g != UNDEFINED for g in incoming))
            if any(incoming):
                for stage in cost.stages:
                    for gradient in stage.gradients:
                        slot, new = node.operands[gradient.operand].slot, gradient.layout
                        if slot is not None:
                            waiting[slot] = (
                                summed_layout(waiting[slot], new) if slot in waiting else new
                            )
            costs.append(cost)
            report(len(costs))
        workspaces = Workspaces()
        for index, kind, nbytes in sorted(self._doubts):
            workspaces.add(kind, CallSite(graph.nodes[index].source, nbytes))
        graph.notices.update(dict.fromkeys(workspaces.notices()))
        return costs[::-1]

    def _measure(self, graph: Graph, job: NodeJob, index: int, context: BackwardContext) -> Cost:
        meter, incoming = self._meter, context.incoming
        needed = _least_bytes(job, incoming)
        if needed > _ALWAYS_FITS and needed > (free := available_bytes(meter.device)):
            raise OutOfRoomError(graph.locate(index), needed, meter.device, free)
        try:
            with neutral(job, meter.device), caveats.collected() as emulation:
                for _ in range(max(meter.needs_warm_up, job.live.warm_ups if job.live else 0)):
                    run_once(job, make_operands(job), incoming, meter)
                cost = measure_memory(job, context, meter)
                if self._timing:
                    self._time(job, incoming, cost)
            for kind, site in emulation.workspaces.sites.items():
                self._doubts.append((job.node, kind, site.missing_bytes))
            return cost
        except InspectorError:
            raise
        except MismatchError as error:
            return Cost(failure=f"run alone, {error}")
        except Exception as error:
            if not is_out_of_memory(error):
                return Cost(failure=f"run alone, it raised {describe(error)}")
            needed = max(needed, refused_bytes(error) or 0)
        raise OutOfRoomError(
            graph.locate(index), needed, meter.device, available_bytes(meter.device)
        )

    def _time(self, job: NodeJob, incoming: Incoming, cost: Cost) -> None:
        operands = operand_supply(job)
        cost.time_fwd_ms, cost.time_bwd_ms = measure_time(job, operands, incoming, self._meter)
        if not job.live:
            with contextlib.suppress(Exception):  # then no plan makes it selective
                cost.kernels = probe_kernels(job, operands(), self._meter, peak_of(cost.changes))


@contextlib.contextmanager
def training_mode() -> Iterator[None]:
    """Switch gradients on for the block, and keep backward on this thread.

    Autograd numbers its nodes per thread, and a trial relies on their order. Leaving inference
    mode switches the engine's threads back on, so that has to come first.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextlib.contextmanager
def neutral(job: NodeJob, device: torch.device) -> Iterator[None]:
    """The state that a snippet assumes. The recording has already shown its warnings."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(training_mode())
        if job.live and job.live.allows_hooks:  # the recording's hooks would drop what is saved
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
            )
        if not job.live:
            # Casts of weights are nodes of their own, so the snippet must not cache any.
            stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        yield


def _is_returned(output: Output) -> bool:
    return output.differentiable and output.base_of is None


def gradient_like(layout: TensorLayout) -> TensorLayout:
    return summed_layout(layout, layout)


def _refuse_spoiled(graph: Graph, index: int, gets_gradient: bool) -> None:
    source, node = graph.spoiled[index], graph.locate(index)
    # A region may have saved it for a part that no gradient reaches.
    if gets_gradient and graph.calls[graph.nodes[index].call].target.form != "object":
        raise InspectorError(
            f"The model cannot train: {source} overwrites a tensor that {node} saved for backward. "
            "Make that line work out of place."
        )
    graph.note("overwritten_save", source=source, node=node)


def _least_bytes(job: NodeJob, incoming: Incoming) -> int:
    """A lower bound on what a trial allocates."""
    lent = job.live.operands if job.live else [None] * len(job.call.operands)
    operands = sum(
        layout_bytes(layout._replace(shape=(layout.span,)))
        for operand, live in zip(job.call.operands, lent, strict=True)
        if is_made(operand, live) and (layout := operand.base or operand.layout)
    )
    outputs = sum(layout_bytes(output.layout) for output in job.call.outputs if output.is_new)
    gradients = sum(layout_bytes(g._replace(shape=(g.span,))) for g in incoming if g)
    return operands + outputs + gradients
