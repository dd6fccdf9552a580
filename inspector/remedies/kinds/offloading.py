"""Checkpointing, with the blocks' inputs in pinned host memory until backward needs them."""

from inspector.jobs.job import Job
from inspector.remedies.kinds.checkpointing import Checkpointing
from inspector.remedies.remedy import Tried


class Offloading(Checkpointing):
    phrase = "checkpointing with offloading"
    tried = Tried.ALONE | Tried.COMBINED
    cost = 60
    offloads = True

    def words(self, job: Job) -> str:
        return f"{super().words(job)} with offloading"
