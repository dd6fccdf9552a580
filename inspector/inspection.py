"""The main job: record a step, measure its nodes, and add them up to a profile."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from inspector import _torch_compat as compat
from inspector import schema
from inspector.capture import Recording, Setting, record
from inspector.collectives import collectives_refused
from inspector.devices import place
from inspector.environment import describe_environment
from inspector.errors import InspectorError
from inspector.graph import Graph, Target
from inspector.headroom import failing_allocations
from inspector.host_memory import Trimmer, collector_paused
from inspector.measure import tables
from inspector.measure.costs import Cost
from inspector.measure.ledger import Ledger, add_up
from inspector.measure.schedule import Scheduler
from inspector.measure.timing import add_time_of_sums
from inspector.measure.verify import plain_step
from inspector.meters import Meter, choose_meter
from inspector.preserve import Guard
from inspector.profile import Profile
from inspector.step import Step, make_step

Progress = Callable[[str, int, int | None], None]  # the phase, nodes done, and nodes in all


def inspect(
    model: torch.nn.Module,
    args: tuple[Any, ...] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    device: str | torch.device | None = None,
    meter: str = "auto",
    timing: bool = True,
    verify: bool = False,
) -> Profile:
    """Measure what one training step of `model(*args, **kwargs)` keeps in memory.

    The model, its inputs and the random generators are left as they were.

    Args:
        loss: Maps the output to a scalar. By default it is the output if that is a scalar, else
            its `loss` field, else the sum of its differentiable tensors.
        device: Where to measure a model that is on `meta`.
        meter: "auto", "allocator" or "process".
        timing: Also time each node, which takes a few more runs of each.
        verify: Also run one plain step, and put its figures in `profile.verification`.

    Raises:
        InspectorError: The step cannot be measured. The message says why, and what to do.
    """
    return inspect_step(make_step(model, args, kwargs, loss), device, meter, timing, verify)


def inspect_step(
    step: Step,
    device: str | torch.device | None,
    meter_name: str,
    timing: bool,
    verify: bool,
    progress: Progress = lambda *_: None,
) -> Profile:
    where, on_meta = place(step, device)
    if verify and on_meta:
        raise InspectorError(
            "Verification runs a plain step, which a model on 'meta' cannot do. Use real weights, "
            "or inspect without verifying."
        )
    meter, notices = choose_meter(meter_name, where)
    with _controlled(where):
        with Guard(where) as guard:
            guard.protect_module(step.model)
            if isinstance(step.loss, torch.nn.Module):
                guard.protect_module(step.loss)
            guard.protect((step.args, step.kwargs))
            with failing_allocations(where), collectives_refused():
                recording, costs = _record_and_measure(
                    step, meter, on_meta, guard, timing, progress
                )
                verification = None
                if verify:
                    progress("Verifying", 0, None)
                    guard.rewind()
                    verification = plain_step(step, meter, guard)
        if guard.overwritten:
            notices.append(
                f"The forward wrote to a tensor of shape {tuple(guard.overwritten[0].shape)} in a "
                "call that cannot be seen, so the tensor's values could not be put back."
            )
        return _assemble(recording, costs, meter, timing, verification, notices)


def _assemble(
    recording: Recording,
    costs: list[Cost],
    meter: Meter,
    timing: bool,
    verification: schema.Verification | None,
    notices: list[str],
) -> Profile:
    graph = recording.graph
    ledger = add_up(graph, costs, meter)
    if timing:
        add_time_of_sums(costs, ledger.sums, meter)
    nodes = tables.node_rows(recording, costs, ledger)
    document = schema.Document(
        format="inspector-profile",
        version=1,
        model=graph.module_types[""],
        environment=describe_environment(meter.device, graph.is_hollow),
        meter=meter.name,
        resolution_bytes=meter.resolution,
        held_bytes=sum(node["mem_held"] for node in nodes),
        peak_bytes=ledger.peak_bytes,
        resident_bytes=sum(s.nbytes for s in graph.storages if s.kind != "activation"),
        verification=verification,
        unmeasured=_unmeasured(graph, costs, ledger),
        notices=[*notices, *graph.notices],
        nodes=nodes,
        saved=tables.saved_rows(graph, nodes, ledger),
        modules=tables.module_rows(graph, nodes, ledger, timing),
    )
    return Profile(document)


def _record_and_measure(
    step: Step, meter: Meter, on_meta: bool, guard: Guard, timing: bool, progress: Progress
) -> tuple[Recording, list[Cost]]:
    """A call that fails on made-up operands gets its real ones, in a second recording."""
    trimmer, imported = Trimmer(), len(sys.modules)

    def after_recording(done: int) -> None:
        nonlocal imported
        trimmer.check()
        if len(sys.modules) > imported:
            # An import leaves cycles that pin the model's frames, and a real step collects them.
            imported = len(sys.modules)
            gc.collect(0)
        progress("Recording", done, None)

    def attempt(live_targets: set[Target]) -> tuple[Recording, list[Cost], set[Target]]:
        scheduler = Scheduler(meter, timing)
        setting = Setting(
            step.model,
            meter.device,
            on_meta,
            guard,
            scheduler.measure_live,
            after_recording,
            live_targets,
        )
        recording = record(step, setting)
        total = len(recording.graph.nodes)
        costs = scheduler.measure_all(recording, lambda done: progress("Measuring", done, total))
        return recording, costs, scheduler.failed_on_made_up_operands

    recording, costs, failed = attempt(set())
    if failed:
        guard.rewind()
        recording, costs, _ = attempt(failed)
    return recording, costs


def _unmeasured(graph: Graph, costs: list[Cost], ledger: Ledger) -> list[str]:
    """One line for each place and cause."""
    places: dict[tuple[str, str], list[int]] = {}
    for index, cost in enumerate(costs):
        if reason := cost.failure or ledger.doubts.get(index):
            places.setdefault((graph.nodes[index].source, reason), []).append(index)
    return [
        f"{graph.locate(first)}{f' and {len(others)} more like it' if others else ''}: {reason}."
        for (_, reason), (first, *others) in places.items()
    ]


@contextlib.contextmanager
def _controlled(device: torch.device) -> Iterator[None]:
    """The global state that an inspection needs, whatever its caller's is."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # Autograd numbers its nodes per thread, and cuBLAS takes a workspace per thread.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(collector_paused())  # it would free unrelated tensors under the meter
        logger = logging.getLogger(compat.FAKE_TENSOR_LOGGER)  # it logs what it is about to raise
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        yield
