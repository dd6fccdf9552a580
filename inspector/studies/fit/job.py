"""What running a job showed. Plain data, without torch."""

from __future__ import annotations

from typing import NamedTuple

from inspector.results.notices import Notice


class JobOutcome(NamedTuple):
    """Sizes that the run did not get far enough to show are None."""

    fits: bool
    outside_bytes: int  # the context, NCCL, and on a real GPU other processes
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    lasting_bytes: int | None = None  # weights, gradients and the optimizer's state
    pass_bytes: int | None = None  # the peak of forward and backward
    input_bytes: int = 0
    host_bytes: int = 0  # pinned
    is_tight: bool = False
    seconds: float | None = None  # of a step
    notices: tuple[Notice, ...] = ()

    @property
    def needed_bytes(self) -> int | None:
        return None if self.reserved_bytes is None else self.reserved_bytes + self.outside_bytes
