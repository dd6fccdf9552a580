"""What running a job showed. Plain data, without torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from inspector.results.fit_schema import JobRecord
from inspector.results.notices import Notice, missing_bytes
from inspector.results.run import Run
from inspector.results.schema import Environment, PipelineRow, StepTime
from inspector.simulation.pipeline import StageSteps

MAX_STEPS = 6


class TargetFacts(NamedTuple):
    """What importing a target shows, on the user's GPU."""

    default_sizes: dict[str, int]
    is_users: bool  # and not a library's model
    environment: Environment
    dtype: str | None  # that of an hf: model's files, where the job names none
    settings: dict[str, Any]  # of an hf: model, which make it as `from_pretrained` would


class Conditions(NamedTuple):
    is_unlimited: bool  # an emulated GPU does not run out of memory
    steps: int = MAX_STEPS
    is_tracked: bool = False
    also_on: tuple[str, ...] = ()  # other emulated GPUs, for which the trial is to answer too
    is_brief: bool = False  # a pipeline's stage shows only its time


class StageFacts(NamedTuple):
    blocks: str
    cuts: list[int]  # the first block of each of the pipeline's stages, and then their number
    outdone: list[int]  # the pipeline's places that cannot need the most
    steps: StageSteps


class JobOutcome(NamedTuple):
    """What a trial showed. Sizes that it did not get far enough to show are None."""

    fits: bool  # as far as it was measured. `verdict` also allows for the rest
    outside_bytes: int  # the context, NCCL, and on a real GPU other processes
    capacity_bytes: int = 0
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    lasting_bytes: int | None = None  # weights, gradients and the optimizer's state
    pass_bytes: int | None = None  # the peak of forward and backward
    input_bytes: int = 0
    host_bytes: int = 0  # pinned
    is_tight: bool = False
    seconds: float | None = None  # of a step
    step_time: StepTime | None = None  # on an emulated GPU
    notices: tuple[Notice, ...] = ()
    run: Run | None = None  # if it was tracked
    record: JobRecord | None = None
    smaller: dict[str, int] | None = None  # the sizes that were run, in place of absurd ones
    nccl_bytes: int = 0  # of `outside_bytes`
    asked_at: str | None = None  # with `also_on`, a line that reads the GPU's name or memory
    stage: StageFacts | None = None
    stages: Sequence[PipelineRow] = ()  # of the user's own pipeline

    @property
    def needed_bytes(self) -> int | None:
        return None if self.reserved_bytes is None else self.reserved_bytes + self.outside_bytes

    @property
    def verdict(self) -> bool | None:
        """Whether the job fits. None if what could not be measured could decide that."""
        missing, room = missing_bytes(self.notices), self.capacity_bytes - self.outside_bytes
        if self.fits:
            return True if not missing or (self.reserved_bytes or 0) + missing <= room else None
        # A size that was made up may also have been too large. The weights' was not.
        return None if math.isinf(missing) and (self.lasting_bytes or 0) <= room else False

    def leaves(self, margin: float) -> bool:
        """Whether the job surely fits, with this share of the GPU's memory to spare."""
        if not (self.verdict and margin):
            return bool(self.verdict)
        most = (self.needed_bytes or 0) + missing_bytes(self.notices)
        return not self.is_tight and most <= (1 - margin) * self.capacity_bytes
