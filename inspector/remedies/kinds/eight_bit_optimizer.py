"""An optimizer of bitsandbytes, whose state takes a byte for each value."""

from inspector.jobs.job import Job
from inspector.remedies.remedy import Remedy, Tried


class EightBitOptimizer(Remedy):
    phrase = "an 8-bit optimizer"
    tried = Tried.CHANGING_RESULTS | Tried.SHRINKING_WEIGHTS
    cost, order = 220, 60
    needs_new_optimizer = True

    def applies(self) -> bool:
        return self.trains and self.optimizer.takes("8bit")

    def change(self, job: Job) -> Job:
        return job.changed(optimizer=f"{self.optimizer.family}-8bit", optimizer_keywords={})

    def is_in(self, job: Job) -> bool:
        return job.optimizer != self.base.optimizer and job.optimizer.endswith("-8bit")
