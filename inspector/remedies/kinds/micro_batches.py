"""A smaller batch, with the gradients of several added up before each update."""

import math

from inspector.jobs.job import Job
from inspector.remedies.remedy import Code, Remedy, Section, Tried


class MicroBatches(Remedy):
    phrase = "a smaller batch with accumulation"
    tried = Tried.ALONE | Tried.AT_ANY_BATCH
    cost, order = 30, 10

    def sizes(self) -> list[int]:
        """The sizes that divide the batch, smallest first. Batch norm needs two examples."""
        if type(batch := self.base.keywords.get("batch")) is not int:
            return []
        small = [each for each in range(1, math.isqrt(batch) + 1) if batch % each == 0]
        least = 2 if self.structure.mixes_examples else 1
        return sorted(n for n in {*small, *(batch // each for each in small)} if least <= n < batch)

    def applies(self) -> bool:
        return bool(self.sizes())

    def change(self, job: Job, size: int | None = None) -> Job:
        size = size or self.sizes()[0]
        parts = self.base.keywords["batch"] // size if self.trains else 1
        return job.with_keywords(batch=size).changed(accumulate=self.base.accumulate * parts)

    def is_in(self, job: Job) -> bool:
        is_smaller = job.keywords.get("batch") != self.base.keywords.get("batch")
        return is_smaller and job.ranks == self.base.ranks

    def words(self, job: Job) -> str:
        how = f"with accumulation over {job.accumulate}" if self.trains else "at a time"
        return f"batch {job.keywords['batch']} {how}"

    def changes_results(self, job: Job) -> bool:
        return self.structure.mixes_examples

    def code(self, job: Job) -> Code:
        code: Code = {}
        if job.keywords.get("batch") != self.base.keywords.get("batch"):
            code[Section.FIRST] = [f"batch_size = {job.keywords['batch']}"]
        if job.accumulate != self.base.accumulate:
            code[Section.IN_THE_LOOP] = [
                f"(loss / {job.accumulate}).backward()",
                f"if number % {job.accumulate} == 0:",
                "    optimizer.step()",
                "    optimizer.zero_grad()",
            ]
        return code
