"""Spelling a job out: its defaults, and the size that is varied."""

from __future__ import annotations

from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.studies.fit.job import TargetFacts

_EXAMPLES = {"batch": 2, "seq": 256}


def as_pretrained(target: TargetFacts, job: Job) -> Job:
    """The job with what `from_pretrained` would choose, wherever the user has not chosen."""
    is_chosen = any(key.rpartition(".")[2] == "use_cache" for key in job.keywords)
    # transformers switches the cache off for its own checkpointing.
    if not (is_chosen or job.keywords.get("gradient_checkpointing")):
        job = job.with_keywords(**target.settings)
    return job.changed(dtype=job.dtype or target.dtype)


def with_sizes(target: TargetFacts, job: Job, asked: str | None) -> tuple[Job, str | None]:
    """The job with its batch spelled out, and the size to vary if it has one."""
    varied = asked or "batch"
    for name in dict.fromkeys(("batch", varied)):
        if name not in job.keywords and (default := target.default_sizes.get(name)):
            job = job.with_keywords(**{name: default})
    if type(size := job.keywords.get(varied)) is int and size > 0:
        return job, varied
    if asked is None:
        return job, None
    remedy = no_size_remedy(asked) if target.is_users else "Use --largest batch."
    raise InspectorError(f"{job.target} has no {asked} to vary. {remedy}")


def no_size_remedy(name: str) -> str:
    example = f"def build({name}={_EXAMPLES[name]})"
    return f"Give its function a keyword {name} with a default, as in: {example}"
