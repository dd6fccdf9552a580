"""The MLPs and norms of the blocks in slices of tokens, each recomputed in backward."""

from inspector.jobs.job import Job
from inspector.remedies.edits import FunctionCall, ModelEdit
from inspector.remedies.kinds.chunked_loss import slice_for_gpu
from inspector.remedies.remedy import Remedy, Tried


class ChunkedTokens(Remedy):
    name, phrase = "chunk_tokens", "chunked MLPs and norms"
    tried = Tried.COMBINED
    cost, order = 70, 95

    def applies(self) -> bool:
        return self.trains and bool(self.structure.tokenwise)

    def edits(self, job: Job) -> list[ModelEdit]:
        tokens = slice_for_gpu(self.structure, self.structure.tokenwise_width)
        paths = self.structure.tokenwise
        return [FunctionCall("inspector.remedies.chunk_tokens", paths, arguments=[tokens])]
