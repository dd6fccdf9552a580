"""A smaller batch, with the gradients of several added up before each update."""

import math

from inspector.jobs.job import Job
from inspector.remedies.remedy import Code, Remedy, Section, Tried, section_for_base_model
from inspector.remedies.weighting import Weighting

SPLITTING = "splitting"  # the comparison of a whole batch with its parts


class MicroBatches(Remedy):
    phrase = "a smaller batch with accumulation"
    tried = Tried.ALONE | Tried.AT_ANY_BATCH
    cost, order = 30, 10

    def sizes(self) -> list[int]:
        """The sizes that divide the batch, smallest first. Batch norm needs two examples."""
        if type(batch := self.base.keywords.get("batch")) is not int:
            return []
        small = [each for each in range(1, math.isqrt(batch) + 1) if batch % each == 0]
        least = 2 if self.structure.has_batch_norm else 1
        return sorted(n for n in {*small, *(batch // each for each in small)} if least <= n < batch)

    def applies(self) -> bool:
        return bool(self.sizes())

    def change(self, job: Job, size: int | None = None) -> Job:
        size = size or self.sizes()[0]
        parts = self.base.keywords["batch"] // size if self.trains else 1
        return job.with_keywords(batch=size).changed(accumulate=self.base.accumulate * parts)

    def is_in(self, job: Job) -> bool:
        return self.splits_batch(job) and job.ranks == self.base.ranks

    def words(self, job: Job) -> str:
        how = f"with accumulation over {job.accumulate}" if self.trains else "at a time"
        return f"batch {job.keywords['batch']} {how}"

    def changes_results(self, job: Job) -> bool:
        return self.structure.has_batch_norm or super().changes_results(job)

    def compared_as(self, job: Job) -> str | None:
        return SPLITTING if self.trains and self.splits_batch(job) else None

    def splits_batch(self, job: Job) -> bool:
        return job.keywords.get("batch") != self.base.keywords.get("batch")

    def suits_trainer(self, job: Job) -> bool:
        comparison = self.structure.comparison
        is_plain_mean = comparison.weighting == Weighting()  # `code` has a line for that
        return not self.splits_batch(job) or comparison.suits_trainer or is_plain_mean

    def code(self, job: Job) -> Code:
        code: Code = {}
        if self.splits_batch(job):
            code[Section.FIRST] = [f"batch_size = {job.keywords['batch']}"]
        weighting = self.structure.comparison.weighting
        needs_weights = self.trains and self.splits_batch(job) and weighting != Weighting()
        if job.accumulate != self.base.accumulate or needs_weights:
            sharing = (job.ranks or 1) // (self.base.ranks or 1)
            code[Section.IN_THE_LOOP] = weighting.code(job.accumulate, job.ranks, sharing)
        is_for_trainer = self.structure.checkpointing_argument and self.compared_as(job)
        if is_for_trainer and not self.structure.comparison.suits_trainer:
            if weighting == Weighting():
                line = "model.accepts_loss_kwargs = False  # or Trainer would not divide the loss"
                code[section_for_base_model(job)] = [line]
            elif not self.changes_results(job):
                code[Section.FIRST] += [
                    "# Trainer would weigh this model's smaller batches wrongly."
                ]
        return code
