"""Stating the job that a trial ran, so that a user can see whether it is theirs."""

from __future__ import annotations

import collections

import torch

from inspector.jobs.job import Job
from inspector.jobs.layout import layout_of
from inspector.results.fit_schema import JobRecord
from inspector.results.notices import Notice, notice
from inspector.results.optimizers import find_optimizer
from inspector.runtime.tensors import dtype_name
from inspector.runtime.workloads.losses import AssumedLoss
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import parse_dtype


def record_of(job: Job, step: Step) -> JobRecord:
    assert isinstance(step.loss, AssumedLoss)
    sizes = {name: size for name, size in job.keywords.items() if type(size) is int and size > 0}
    is_hf = job.target.startswith("hf:")
    return JobRecord(
        dtype=dtype_name(asked) if (asked := parse_dtype(job.dtype)) else _main_dtype(step.model),
        autocast=dtype_name(step.autocast) if step.autocast else None,
        batch=sizes.get("batch"),
        seq=sizes.get("seq") or _length_of_text(step),
        accumulate=job.accumulate,
        optimizer=None if job.generate else find_optimizer(job.optimizer).name,
        loss=step.loss.kind,
        classes=step.loss.classes,
        lora=sizes.get("lora") if is_hf else None,
        quantize=job.keywords.get("quantize") if is_hf else None,
        generate=job.generate,
        shard=str(layout) if (layout := layout_of(job)) else None,
        schedule=step.pipeline.plan.schedule if step.pipeline else None,
    )


def loss_notices(step: Step, is_users: bool) -> list[Notice]:
    """Say where the loss is a guess. A library's classifier is known to be one."""
    assert isinstance(step.loss, AssumedLoss)
    if step.loss.kind == "cross_entropy" and is_users:
        return [notice("assumed_cross_entropy", classes=step.loss.classes)]
    return [notice("assumed_sum")] if step.loss.kind == "sum" else []


def _main_dtype(model: torch.nn.Module) -> str | None:
    sizes: collections.Counter[str] = collections.Counter()
    for weight in model.parameters():
        if weight.is_floating_point() and not torch.nn.parameter.is_lazy(weight):
            sizes[dtype_name(weight.dtype)] += weight.numel() * weight.element_size()
    return max(sizes, key=sizes.__getitem__, default=None)


def _length_of_text(step: Step) -> int | None:
    tokens = step.kwargs.get("input_ids", next(iter(step.args), None))
    if isinstance(tokens, torch.Tensor) and tokens.dtype is torch.long and tokens.dim() == 2:
        return None if tokens.is_nested else tokens.shape[1]
    return None
