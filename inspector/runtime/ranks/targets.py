"""A job's step, as one rank runs it or as it runs alone."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from inspector.jobs.job import Job
from inspector.jobs.layout import check_pipeline, has_stages
from inspector.jobs.placement import choose_placement, launched
from inspector.patching import variables_set
from inspector.results.errors import InspectorError
from inspector.results.notices import Notice
from inspector.runtime.devices import homes_of, is_sharded
from inspector.runtime.headroom import is_out_of_memory
from inspector.runtime.ranks.playing import playing
from inspector.runtime.ranks.sharding import Sharding
from inspector.runtime.ranks.stages.neighbours import AssumedStages
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import build, load_factory

_Built = tuple[Step, torch.device | None]


@contextlib.contextmanager
def step_of(
    job: Job,
    function: Callable[..., Any] | None = None,
    is_blank: bool = False,
    adjust: Callable[[Module], None] = lambda model: None,
) -> Iterator[tuple[Step, list[Notice]]]:
    """Build the job's step, as its rank has it. Without `job.shard`, a rank's factory wraps.

    Args:
        function, is_blank: As for `build`.
        adjust: Changes the model before it is wrapped.
    """
    check_pipeline(job)
    sharding = Sharding(job) if job.shard else None
    played = (launched() or choose_placement(job.ranks, job.rank, None)) if job.ranks else None
    peers = AssumedStages(played.rank) if played and has_stages(job) else None

    def built(meta: bool = False) -> _Built:
        # A sharded model is compiled after it is wrapped.
        whole = job.changed(meta=meta, compile=job.compile and not sharding)
        step, device = build(whole, function, is_blank)
        adjust(step.model)
        return step, device

    with contextlib.ExitStack() as stack:
        if played:
            stack.enter_context(variables_set(played._replace(per_node=1).variables()))
            stack.enter_context(playing(played, peers))
        elif sharding and torch.cuda.is_available():
            stack.enter_context(torch.cuda.device(int(os.environ.get("LOCAL_RANK", 0))))
        if (played or sharding) and not dist.is_initialized():
            stack.callback(_leave_group)
        function = function or load_factory(job.target)
        if sharding is None:
            yield _wrapped_by_factory(built()[0]) if played else built()[0], []
            return
        # A script builds a model that is to be split on 'meta', so that it need not fit.
        is_split = sharding.splits_weights and function is None and "quantize" not in job.keywords
        is_on_meta = is_split and (is_blank or peers)
        step, device = built(meta=True) if is_on_meta else _build_whole(built)
        device = device or homes_of(step.model)[0]
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        step, notices = sharding.apply(step, device, stack)
        if step.pipeline and peers:
            step.pipeline.on_step = peers.begin_step
        with warnings.catch_warnings():  # about in-place operators, which we do not use
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            yield step, notices


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _build_whole(built: Callable[[bool], _Built]) -> _Built:
    try:
        return built(False)
    except InspectorError as error:
        if not (error.__cause__ and is_out_of_memory(error.__cause__)):
            raise
    gc.collect()
    return built(True)


def _wrapped_by_factory(step: Step) -> Step:
    if isinstance(step.model, torch.nn.parallel.DistributedDataParallel):
        ddp = step.model
        return dataclasses.replace(step, model=ddp.module, wrapper=ddp, no_sync=ddp.no_sync)
    if not is_sharded(step.model):
        raise InspectorError(
            "--ranks needs to know how the model is spread. Add --shard ddp, fsdp or tp, or wrap "
            "the model in its factory."
        )
    return step
