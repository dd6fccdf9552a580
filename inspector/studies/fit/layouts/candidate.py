"""One way to run a global batch on the ranks."""

from __future__ import annotations

from typing import NamedTuple

from inspector.jobs.layout import DEFAULT_SCHEDULE, SCHEDULES, Layout


class LayoutCandidate(NamedTuple):
    layout: Layout
    batch: int = 1
    accumulate: int = 1
    schedule: str = DEFAULT_SCHEDULE  # it counts only in a pipeline
    checkpointed: int = 0  # the first so many blocks of each stage
    reshards: bool = True  # FSDP's `reshard_after_forward`, which a pipeline does without
    no_sync: bool = False  # FSDP gathers and reduces once in a step, as it does in a pipeline

    @property
    def stages_per_rank(self) -> int:
        return SCHEDULES[self.schedule][1] if self.layout.pp > 1 else 1

    @property
    def stages(self) -> int:
        return self.layout.pp * self.stages_per_rank

    @property
    def splits_backward(self) -> bool:
        """Torch then runs a checkpointed block again for each weight, and keeps all of it."""
        return self.layout.pp > 1 and self.schedule.startswith("zero-bubble")

    @property
    def plain(self) -> LayoutCandidate:
        return self._replace(checkpointed=0)


def inner_layout(layout: Layout) -> Layout:
    """The dimensions that change what a block computes."""
    return Layout(ep=layout.ep, cp=layout.cp, tp=layout.tp)


def uses_ddp(layout: Layout) -> bool:
    """Whether `DistributedDataParallel` keeps the replicas. It cannot take split weights."""
    return layout.ddp * layout.cp > 1 and layout.fsdp * layout.tp * layout.ep == 1


def uses_fsdp(layout: Layout) -> bool:
    """Whether FSDP shards the weights, or keeps the replicas in DDP's place."""
    return layout.batches * layout.cp > 1 and not uses_ddp(layout)
