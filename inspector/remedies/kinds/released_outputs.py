"""Keeping only the loss of what the model returns, so that the logits do not outlive their step."""

from inspector.jobs.job import Job
from inspector.remedies.edits import ModelEdit
from inspector.remedies.kinds.checkpointing import Checkpointing
from inspector.remedies.remedy import Code, Remedy, Section, Tried


class ReleasedOutputs(Remedy):
    name, phrase = "released", "letting go of the outputs"
    tried = Tried.ALONE
    cost, order = 5, 5

    def applies(self) -> bool:
        return self.trains

    def words(self, job: Job) -> str:
        return self.phrase + (", as Trainer does" if self.structure.checkpointing_argument else "")

    def compared_as(self, job: Job) -> None:
        """It needs no comparison: a step reads neither its cache nor the last step's outputs."""

    def edits(self, job: Job) -> list[ModelEdit]:
        owners = self.structure.cache_owners
        return [Checkpointing.without_caches(owners)] if owners else []

    def code(self, job: Job) -> Code:
        return {Section.BEFORE_BACKWARD: ["outputs = None  # or whatever holds the model's result"]}
