"""An optimizer that updates in one kernel, with no temporary copies of the weights."""

from inspector.jobs.job import Job
from inspector.remedies.remedy import Remedy


class FusedOptimizer(Remedy):
    phrase = "a fused optimizer"
    cost, order = 20, 60
    needs_new_optimizer = True

    def applies(self) -> bool:
        is_chosen = self.optimizer.keywords.keys() & {"fused", "foreach"}
        return self.trains and self.optimizer.takes("fused") and not is_chosen

    def change(self, job: Job) -> Job:
        is_8bit = job.optimizer.endswith("-8bit")
        return job if is_8bit else job.changed(optimizer=f"{self.optimizer.family}-fused")

    def is_in(self, job: Job) -> bool:
        return job.optimizer != self.base.optimizer and job.optimizer.endswith("-fused")
