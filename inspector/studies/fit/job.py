"""What running a job showed. Plain data, without torch."""

from __future__ import annotations

from typing import NamedTuple

from inspector.results.notices import Notice
from inspector.results.run import Run
from inspector.results.schema import Environment

MAX_STEPS = 6


class TargetFacts(NamedTuple):
    """What importing a target shows, on the user's GPU."""

    default_sizes: dict[str, int]
    is_users: bool  # and not a library's model
    environment: Environment


class Conditions(NamedTuple):
    is_unlimited: bool  # an emulated GPU does not run out of memory
    steps: int = MAX_STEPS
    is_tracked: bool = False


class JobOutcome(NamedTuple):
    """What a trial showed. Sizes that it did not get far enough to show are None."""

    fits: bool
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
    notices: tuple[Notice, ...] = ()
    run: Run | None = None  # if it was tracked

    @property
    def needed_bytes(self) -> int | None:
        return None if self.reserved_bytes is None else self.reserved_bytes + self.outside_bytes
