"""Sharding the weights, the gradients and the optimizer's state over more GPUs."""

import math

from inspector.jobs.job import Job
from inspector.remedies.edits import FunctionCall, printed
from inspector.remedies.kinds.micro_batches import MicroBatches
from inspector.remedies.remedy import Code, Remedy, Section, Tried


class Fsdp(Remedy):
    phrase = "sharding with FSDP"
    tried = Tried(0)  # the search chooses the number of ranks
    cost, order = 300, 10
    needs_new_optimizer = needs_other_hardware = True

    def applies(self) -> bool:
        base = self.base
        is_split_otherwise = base.ranks and base.shard not in ("ddp", "fsdp")
        return self.trains and not is_split_otherwise and "quantize" not in base.keywords

    def change(self, job: Job, ranks: int = 2) -> Job:
        """As far as they divide, the new ranks share the batch and the micro-batches among them."""
        factor = ranks // (job.ranks or 1)
        if type(batch := job.keywords.get("batch")) is int:
            parts = math.gcd(batch, factor)
            job, factor = job.with_keywords(batch=batch // parts), factor // parts
        options = job.shard_keywords if job.shard == "fsdp" else {}
        accumulate = job.accumulate // math.gcd(job.accumulate, factor)
        return job.changed(ranks=ranks, shard="fsdp", shard_keywords=options, accumulate=accumulate)

    def is_in(self, job: Job) -> bool:
        return (job.ranks, job.shard) != (self.base.ranks, self.base.shard)

    def words(self, job: Job) -> str:
        words = f"{self.phrase} over {job.ranks} GPUs"
        if self._splitting.splits_batch(job):
            words += f", each at batch {job.keywords['batch']}"
        growth = _examples(job) // _examples(self.base)
        return f"{words} ({growth} times the whole batch)" if growth > 1 else words

    def changes_results(self, job: Job) -> bool:
        is_split = self._splitting.splits_batch(job)
        grows = _examples(job) > _examples(self.base)
        return grows or (is_split and self._splitting.changes_results(job))

    def compared_as(self, job: Job) -> str | None:
        return self._splitting.compared_as(job)

    def suits_trainer(self, job: Job) -> bool:
        return self._splitting.suits_trainer(job)

    def code(self, job: Job) -> Code:
        lines = [f"# Start it on {job.ranks} GPUs."]
        if self.base.shard != "fsdp":
            shard = "torch.distributed.fsdp.fully_shard"
            lines = [
                f"# On {job.ranks} GPUs with torchrun. Until here, keep the model off the GPU.",
                *printed(
                    [FunctionCall(shard, self.structure.fsdp_units), FunctionCall(shard, [""])]
                ),
            ]
        return {**self._splitting.code(job), Section.WRAPPING: lines}

    @property
    def _splitting(self) -> MicroBatches:
        return MicroBatches(self.base, self.structure)


def _examples(job: Job) -> int:
    return job.keywords.get("batch", 1) * job.accumulate * (job.ranks or 1)
