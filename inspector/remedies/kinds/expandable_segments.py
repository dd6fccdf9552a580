"""Segments that grow, so that torch's allocator caches less that it cannot use."""

from inspector.jobs.job import Job
from inspector.remedies.remedy import Code, Remedy, Section, Tried


class ExpandableSegments(Remedy):
    name, phrase = "expandable", "expandable segments"
    tried = Tried.ALONE | Tried.COMBINED | Tried.BESIDE_SHARDING
    cost, order = 10, 70
    variable, value = "PYTORCH_ALLOC_CONF", "expandable_segments:True"

    def applies(self) -> bool:
        return not self.structure.has_expandable_segments

    def code(self, job: Job) -> Code:
        line = f'os.environ["{self.variable}"] = "{self.value}"'
        return {Section.AT_THE_TOP: ["import os", line]}
