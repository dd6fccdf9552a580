"""The same job on a GPU with more memory."""

from inspector.jobs.job import Job
from inspector.remedies.remedy import Code, Remedy, Section, Tried


class LargerGpu(Remedy):
    phrase = "a larger GPU"
    tried = Tried(0)  # the search chooses the GPU
    cost, order = 310, 0
    needs_other_hardware = True

    def change(self, job: Job, gpu: str | None = None) -> Job:
        return job.changed(gpu=gpu)

    def is_in(self, job: Job) -> bool:
        return job.gpu != self.base.gpu

    def words(self, job: Job) -> str:
        return f"{self.phrase}: {job.gpu}"

    def code(self, job: Job) -> Code:
        return {Section.FIRST: [f"# Run it as it is, on {job.gpu}."]}
