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
        # torch reads only the first of these variables that is set, and an option's last value.
        lines = [
            "import os",
            'conf = os.getenv("PYTORCH_CUDA_ALLOC_CONF", os.getenv("PYTORCH_ALLOC_CONF", ""))',
            'conf = f"{conf.rstrip(\',\')},expandable_segments:True".lstrip(",")',
            'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = conf',
        ]
        return {Section.AT_THE_TOP: lines}
