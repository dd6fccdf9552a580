"""The training step that `inspector track` and a sweep make up for a target."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from inspector.emulation import caveats, emulated_at
from inspector.engines.observe.block import devices_of, track
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError, describe
from inspector.results.notices import Notice, add_notices
from inspector.results.optimizers import find_optimizer
from inspector.results.progress import Progress
from inspector.results.result import document_of
from inspector.results.run import Run
from inspector.runtime.headroom import failing_allocations, is_out_of_memory
from inspector.runtime.ranks.playing import routing_for
from inspector.runtime.ranks.routing import Routing
from inspector.runtime.workloads.optimizers import make_optimizer
from inspector.runtime.workloads.step import Step
from inspector.torch_compat.source_lines import line_of


def track_training(
    job: Job,
    step: Step,
    notices: list[Notice],
    warm_ups: int = 1,
    progress: Progress = lambda *_: None,
    around: AbstractContextManager[None] | None = None,
) -> tuple[Run | None, InspectorError | None]:
    """Track a step after `warm_ups` others. If memory runs out, there is a run and an error.

    Args:
        around: Entered for the step that gives the time.
    """
    device = devices_of(step.model)[0]
    optimizer = make_optimizer(
        find_optimizer(job.optimizer, dict(job.optimizer_keywords)), step.model
    )
    run, routing = None, routing_for(job)
    train = functools.partial(step.train, device, optimizer, job.accumulate)
    try:
        with failing_allocations(device), caveats.ignored():  # the tracked step has the same
            if job.compile:  # the optimizer's first step may be the one to track
                progress("Compiling", 0, None)
                _warm_up(functools.partial(step.train, device, None), step.model, 1)
            progress("Warming up", 0, None)
            _warm_up(train, step.model, warm_ups)
            even = _end_even_routing(routing, train, step.model, optimizer, around)
        progress("Tracking", 0, None)
        with (
            track(step.model, optimizer) as run,
            failing_allocations(device),
            around if around and not even else contextlib.nullcontext(),
        ):
            train()
        add_notices(document_of(run), notices)
        if even and "step_time" in document_of(even):
            document_of(run)["step_time"] = document_of(even)["step_time"]
    except InspectorError:
        raise
    except Exception as error:
        message = f"The step raised {describe(error)}, at {line_of(error)}."
        if is_out_of_memory(error):
            remedy = "Use a smaller batch, or `inspector run`, whose step does not have to fit."
            if emulated_at(device):
                remedy += " To learn how much it needs, give a larger --gpu-memory."
            return run, InspectorError(f"{message} {remedy}")
        remedy = "Check that the model trains on these inputs, and with this --optimizer."
        if step.wrapper and "find_unused_parameters" in str(error):
            remedy = "Some weights get no gradient. Add --shard-set find_unused_parameters=true."
        raise InspectorError(f"{message} {remedy}") from error
    return run, None


def _end_even_routing(
    routing: Routing,
    train: Callable[[], None],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    around: AbstractContextManager[None] | None,
) -> Run | None:
    """If the warm-up has shown experts across ranks, track an even step and warm up unevenly."""
    runs = []

    def track_even_step() -> None:
        with track(model, optimizer) as run, around or contextlib.nullcontext():
            train()
        routing.even_peak_bytes = run.resident_bytes + run.peak_bytes
        routing.begin_step(is_uneven=True)
        runs.append(run)
        train()
        routing.begin_step(is_uneven=True)

    _warm_up(track_even_step, model, 1 if routing.has_experts else 0)
    return next(iter(runs), None)


def _warm_up(train: Callable[[], None], model: torch.nn.Module, steps: int) -> None:
    try:
        for _ in range(steps):
            train()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        model.zero_grad()  # the tracked step will show what filled the memory
