"""What runs in a point's process. Unlike the server, it may start CUDA and torch's threads."""

from __future__ import annotations

import contextlib
import gzip
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch

from inspector.engines.inspect import inspect_step
from inspector.engines.observe.training import track_training
from inspector.jobs.job import Job
from inspector.jobs.tasks import RanOutError
from inspector.results import errors
from inspector.results.files import json_text
from inspector.results.profile import Profile
from inspector.results.result import document_of
from inspector.results.sweep_table import LIBRARIES
from inspector.runtime.environment import describe_environment
from inspector.runtime.headroom import OutOfRoomError, is_out_of_memory, limit_growth
from inspector.runtime.ranks.targets import step_of
from inspector.runtime.workloads.workload import build, load_factory
from inspector.studies.sweep.axes import check_keys, job_of_point
from inspector.studies.sweep.machine import HostGpu, Machine
from inspector.studies.sweep.tasks import KeyCheck, PointMeasurement, PointTask


def act(job: Job, point: PointTask) -> KeyCheck | PointMeasurement:
    """Check or measure a point. Errors name the user's files, and not a worker's copies."""
    source = point.source
    folder = os.getcwd() if point.is_remote else source.folder
    if point.is_remote:
        source.unpack(folder)
    sys.path.insert(0, folder)
    job = job.changed(target=source.target(folder))
    try:
        return (
            check_keys(job.target, point.values)
            if point.action == "check"
            else _measure(job, point, folder)
        )
    except Exception as error:
        cause = str(error) if isinstance(error, errors.InspectorError) else _raised(error)
        kind = RanOutError if _ran_out(error) else errors.InspectorError
        raise kind(cause.replace(folder, source.folder)) from error


def describe(job: Job) -> Machine:
    facts = describe_environment(torch.device("cpu"), on_meta=False)
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    visible, gpus = os.environ.get("CUDA_VISIBLE_DEVICES"), []
    for index in range(torch.cuda.device_count()):
        selector = visible.split(",")[index] if visible else str(index)
        properties = torch.cuda.get_device_properties(index)
        gpus.append(HostGpu(f"cuda:{index}", selector, str(properties.uuid), properties.name))
    return Machine(platform.node(), facts, gpus)


def _measure(job: Job, point: PointTask, folder: str) -> PointMeasurement:
    options = point.options
    if options.limits.host_bytes and not point.gpu_device:  # CUDA maps far more than it uses
        torch.ones(2**16).exp()  # the threads' stacks are not the point's
        limit_growth(options.limits.host_bytes)
    # The point's process sees one GPU only.
    job = job.changed(device=job.device and job.device.partition(":")[0])
    factory = load_factory(job.target)
    job, adjust = job_of_point(job, factory, point.values)
    document: Mapping[str, Any]
    if point.training:
        with step_of(job, factory, adjust=adjust) as (step, notices):
            run, failure = track_training(job, step, notices)
        if failure or run is None:
            raise RanOutError(str(failure))
        document, cells = document_of(run), {"estimated": False, "notices": " ".join(run.notices)}
    else:
        step, device = build(job, factory)
        adjust(step.model)
        profile = inspect_step(step, device, options.meter, options.timing, False)
        document, cells = document_of(profile), _cells_of(profile, options.timing)
    facts = document["environment"]
    cells |= {
        "peak_bytes": document["peak_bytes"],
        "resident_bytes": document["resident_bytes"],
        "device": point.gpu_device if facts["device"] != "cpu" else "cpu",
        "weights": facts["weights"],
        "threads": facts["threads"],
    }
    # Source lines should lead to the user's files, not to a worker's copies.
    copy, original = (json.dumps(path)[1:-1] for path in (folder, point.source.folder))
    return PointMeasurement(
        cells, gzip.compress(json_text(document).replace(copy, original).encode())
    )


def _cells_of(profile: Profile, is_timed: bool) -> dict[str, Any]:
    cells = {
        "held_bytes": document_of(profile)["held_bytes"],
        "estimated": bool(profile.unmeasured),
        "meter": profile.meter,
        "notices": " ".join([*profile.unmeasured, *profile.notices]),
    }
    for name in ("time_fwd_ms", "time_bwd_ms") if is_timed else ():
        total = profile.nodes[name].sum(skipna=False)
        cells[name] = None if pd.isna(total) else round(float(total), 4)
    return cells


def _raised(error: BaseException) -> str:
    return f"The point raised {errors.describe(error)}."


def _ran_out(error: BaseException | None) -> bool:
    if error is None:
        return False
    return isinstance(error, OutOfRoomError) or is_out_of_memory(error) or _ran_out(error.__cause__)
