"""What `fit` does in a job's own process, whose allocator is as empty as a new script's."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from inspector import emulation
from inspector.emulation import caveats
from inspector.emulation.workspaces import cudnn_search_skipped
from inspector.engines.observe.block import track
from inspector.jobs.job import Job
from inspector.remedies.live.process import remedied
from inspector.remedies.remedy import GradientComparison, ModelStructure
from inspector.results.errors import InspectorError, describe
from inspector.results.notices import Notice, notice
from inspector.results.optimizers import find_optimizer
from inspector.runtime.devices import parse_device
from inspector.runtime.environment import describe_environment
from inspector.runtime.headroom import failing_allocations, is_out_of_memory
from inspector.runtime.meters.cuda import CudaAllocatorMeter, pinned_bytes
from inspector.runtime.paging import PagedState, paging_notices
from inspector.runtime.ranks.playing import played_rank
from inspector.runtime.ranks.targets import step_of
from inspector.runtime.tensors import dtype_name, find_tensors
from inspector.runtime.workloads.generation import check_generates
from inspector.runtime.workloads.losses import AssumedLoss
from inspector.runtime.workloads.optimizers import make_optimizer
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import load_factory, weights_dtype
from inspector.runtime.workloads.zoo.common import BATCH
from inspector.runtime.workloads.zoo.hf.pretrained import cache_settings
from inspector.runtime.workloads.zoo.hf.text import TOKENS
from inspector.studies.fit.gradients.comparing import compare, obstacle_of
from inspector.studies.fit.gradients.small_copy import small_copy
from inspector.studies.fit.job import Conditions, JobOutcome, StageFacts, TargetFacts
from inspector.studies.fit.record import loss_notices, record_of
from inspector.studies.fit.steady import SteadyRun
from inspector.studies.fit.structure import structure_of
from inspector.torch_compat.gpu_questions import note_gpu_questions
from inspector.torch_compat.source_lines import line_of


def describe_target(job: Job) -> TargetFacts:
    if not torch.cuda.is_available():
        raise InspectorError(
            "fit needs a GPU, and this machine has none. Name one to emulate, as in --gpu rtx4090. "
            "`inspector gpus` lists them."
        )
    function, device = load_factory(job.target), parse_device("cuda")
    CudaAllocatorMeter(device).check_backend()
    is_hf = function is None and job.target.startswith("hf:")
    if function is None:
        sizes = {"batch": BATCH, "seq": TOKENS} if is_hf else {"batch": BATCH}
    else:
        parameters = inspect.signature(function).parameters.values()
        sizes = {each.name: each.default for each in parameters if type(each.default) is int}
    dtype = weights_dtype(job)
    return TargetFacts(
        sizes,
        function is not None,
        describe_environment(device, False),
        dtype_name(dtype) if dtype else None,
        cache_settings(job.target.removeprefix("hf:")) if is_hf else {},
    )


@contextlib.contextmanager
def fit_step(
    job: Job, function: Callable[..., Any] | None = None
) -> Iterator[tuple[Step, list[Notice]]]:
    """The job's step, with the loss that a script would use if the model returns none."""
    with step_of(job, function, is_blank=True) as (step, notices):
        yield dataclasses.replace(step, loss=AssumedLoss(step)), notices


def survey(job: Job) -> ModelStructure:
    try:
        with emulation.unlimited(), caveats.ignored(), fit_step(job) as (step, _):
            return structure_of(step, parse_device("cuda"))
    except Exception as error:
        raise _explained(error) from error


def compare_results(job: Job) -> GradientComparison:
    try:
        small = small_copy(job)
        with failing_allocations(torch.device("cpu")):
            return compare(small, job)
    except Exception as error:
        return GradientComparison(obstacle=obstacle_of(error))


def run_trial(job: Job, conditions: Conditions, structure: ModelStructure | None) -> JobOutcome:
    """Run the job until its memory is steady, or until it runs out."""
    questions: dict[str, None] = {}
    if conditions.also_on:
        note_gpu_questions(questions.setdefault)
    function, device = load_factory(job.target), parse_device("cuda")
    free, capacity = torch.cuda.mem_get_info(device)
    outside, steady, run = capacity - free - torch.cuda.memory_reserved(device), None, None
    step, nccl = None, 0
    try:
        with contextlib.ExitStack() as stack:
            if conditions.is_unlimited:
                stack.enter_context(emulation.unlimited())
            apply_remedies = stack.enter_context(remedied(job, structure))
            emulated = stack.enter_context(caveats.collected())
            with caveats.ignored():
                step, notices = stack.enter_context(fit_step(job, function))
            apply_remedies(step.model)
            stack.enter_context(cudnn_search_skipped())
            choice = find_optimizer(job.optimizer, dict(job.optimizer_keywords))
            optimizer = None if job.generate else make_optimizer(choice, step.model)
            if job.generate:
                check_generates(step)
                step.model.eval()
            steady = SteadyRun(job, step, optimizer, device, conditions.is_brief)
            steady.until_steady(
                conditions.steps, math.inf if conditions.is_tracked else 2 * capacity
            )
            if played := played_rank():
                outside += (nccl := played.nccl_bytes)
                notices += played.notices()
            if optimizer:
                (paged := PagedState()).note(optimizer)
                room = capacity - outside - steady.reserved_bytes
                notices += paging_notices(paged.bytes_on(device), room)
            notices += [
                *emulated.notices(),
                *steady.notices,
                *loss_notices(step, function is not None),
            ]
            if conditions.is_tracked:
                with track(step.model, optimizer) as run:
                    steady.step()
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InspectorError) else error
        if conditions.is_unlimited or not (cause and is_out_of_memory(cause)):
            raise _explained(error) from error
        where = notice("ran_out", source=line_of(cause).rpartition("/")[2])
        # Without a first step, the weights alone may be what does not fit.
        lasting = steady.lasting_bytes if steady else capacity
        return JobOutcome(
            False,
            outside,
            capacity,
            lasting_bytes=lasting,
            input_bytes=_input_bytes(step) if step else 0,
            notices=(where, *(steady.routing.notices() if steady else ())),
            run=run,
            record=record_of(job, step) if step else None,
        )
    step_time = steady.timer.estimate(conditions.also_on)
    notices += emulated.time_notices()
    return JobOutcome(
        fits=steady.reserved_bytes + outside <= capacity,  # a real GPU has not given NCCL its share
        outside_bytes=outside,
        capacity_bytes=capacity,
        allocated_bytes=steady.allocated_bytes,
        reserved_bytes=steady.reserved_bytes,
        lasting_bytes=steady.lasting_bytes,
        pass_bytes=steady.pass_bytes,
        input_bytes=_input_bytes(step),
        host_bytes=pinned_bytes() if "offload" in job.remedies else 0,
        is_tight=steady.is_tight,
        seconds=step_time["seconds"] if step_time else steady.timer.measured_seconds(),
        step_time=step_time,
        notices=tuple(notices),
        run=run,
        record=record_of(job, step),
        nccl_bytes=nccl,
        asked_at=next(iter(questions), None),
        stage=_stage_facts(step, steady, conditions),
    )


def _stage_facts(step: Step, steady: SteadyRun, conditions: Conditions) -> StageFacts | None:
    if not (step.pipeline and steady.stage_timer):
        return None
    plan = step.pipeline.plan
    return StageFacts(
        plan.blocks_text, plan.cuts, plan.outdone(), steady.stage_timer.steps(conditions.also_on)
    )


def _input_bytes(step: Step) -> int:
    inputs = find_tensors((step.args, step.kwargs))
    return sum(each.nbytes for each in inputs if each.layout is torch.strided)


def _explained(error: Exception) -> InspectorError:
    if isinstance(error, InspectorError):
        return InspectorError(str(error))
    return InspectorError(
        f"The step raised {describe(error)}, at {line_of(error)}. Check that the model trains on "
        "these inputs, and with this --optimizer."
    )
