"""The size of a job that is varied."""

from __future__ import annotations

import inspect

from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.runtime.workloads.zoo.common import BATCH
from inspector.runtime.workloads.zoo.hf.text import TOKENS
from inspector.studies.fit.bench import Bench
from inspector.studies.fit.largest import NEXT_SHARE, Largest, find_largest
from inspector.studies.fit.steady import MAX_STEPS

NO_SIZE = "Give its function a keyword {name} with a default, as in: def build({name}={default})"
_SHARES = {"batch": 1.002, "seq": 1.01}  # the largest is exact to this factor
_DEFAULTS = {"batch": BATCH, "seq": TOKENS}


def with_sizes(bench: Bench, job: Job, asked: str | None) -> tuple[Job, str | None]:
    """The job with its batch spelled out, and the size to vary if it has one."""
    varied = asked or "batch"
    for name in dict.fromkeys(("batch", varied)):
        if name not in job.keywords and (default := _default(bench, job, name)):
            job = job.with_keywords(**{name: default})
    if type(size := job.keywords.get(varied)) is int and size > 0:
        return job, varied
    if asked is None:
        return job, None
    remedy = "Use --largest batch." if bench.function is None else no_size_remedy(asked)
    raise InspectorError(f"{job.target} has no {asked} to vary. {remedy}")


def no_size_remedy(name: str) -> str:
    return NO_SIZE.format(name=name, default=_DEFAULTS[name])


def _default(bench: Bench, job: Job, name: str) -> int | None:
    if bench.function is None:
        return _DEFAULTS[name] if name == "batch" or job.target.startswith("hf:") else None
    parameter = inspect.signature(bench.function).parameters.get(name)
    return parameter.default if parameter and type(parameter.default) is int else None


def largest_of(bench: Bench, job: Job, varied: str, is_rough: bool = False) -> Largest:
    """A rough one is within 3%, from fewer steps. Expandable segments are steady soonest."""
    steps = (2 if "expandable" in job.remedies else 3) if is_rough else MAX_STEPS
    return find_largest(
        lambda size: bench.attempt(job.with_keywords(**{varied: size}), steps),
        job.keywords[varied],
        bench.measure(job),
        bench.capacity_bytes,
        NEXT_SHARE if is_rough else _SHARES[varied],
    )
