"""Applying a job's remedies in the process that runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from inspector.emulation.values.uploads import uploads_unfollowed
from inspector.jobs.job import Job
from inspector.remedies.combination import Combination
from inspector.remedies.edits import applied
from inspector.remedies.kinds.expandable_segments import ExpandableSegments
from inspector.remedies.remedy import ModelStructure
from inspector.torch_compat.allocator import expandable_segments


@contextlib.contextmanager
def remedied(
    job: Job, structure: ModelStructure | None
) -> Iterator[Callable[[torch.nn.Module], None]]:
    """Enter this before the model is built, and give the model to the function that it yields."""
    edits = Combination(job, job, structure or ModelStructure()).edits()
    with contextlib.ExitStack() as stack:
        if ExpandableSegments.name in job.remedies:
            stack.enter_context(expandable_segments())
        if "offload" in job.remedies or job.shard_keywords.get("offload"):
            stack.enter_context(uploads_unfollowed())
        yield lambda model: stack.enter_context(applied(model, edits))
