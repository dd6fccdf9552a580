"""Forward in 16 bits, with the weights kept in float32."""

from inspector.jobs.job import Job
from inspector.remedies.remedy import Code, Remedy, Section, Tried


class Autocast(Remedy):
    phrase = "autocast"
    tried = Tried.CHANGING_RESULTS
    cost, order = 200, 30

    def applies(self) -> bool:
        return bool(self.structure.is_float32) and not self.base.autocast

    def change(self, job: Job) -> Job:
        return job.changed(autocast="bfloat16" if self.structure.has_bfloat16 else "float16")

    def is_in(self, job: Job) -> bool:
        return job.autocast not in (None, self.base.autocast)

    def words(self, job: Job) -> str:
        return f"autocast to {job.autocast}"

    def code(self, job: Job) -> Code:
        line = f'with torch.autocast("cuda", torch.{job.autocast}):'
        if job.autocast == "float16":
            line += "  # with a torch.amp.GradScaler"
        return {Section.AROUND_FORWARD: [line, "    ..."]}
