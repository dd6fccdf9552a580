"""The output layer and the loss in slices of tokens, so that the logits are never whole."""

from inspector.jobs.job import Job
from inspector.remedies.edits import FunctionCall, ModelEdit
from inspector.remedies.remedy import Code, ModelStructure, Remedy, Section, Tried

_SLICES, _MIN_TOKENS, _MAX_TOKENS = 16, 16, 512  # beyond the most, matmuls get no quicker
_SLICES_IN_A_GPU, _MIN_TOKENS_ON_A_GPU = 48, 128


class ChunkedLoss(Remedy):
    name, phrase = "chunk_loss", "a chunked loss"
    tried = Tried.ALONE | Tried.COMBINED | Tried.BESIDE_SHARDING
    cost, order = 40, 80

    def applies(self) -> bool:
        return self.trains and self.structure.head is not None

    def edits(self, job: Job) -> list[ModelEdit]:
        head, width = self.structure.head, self.structure.head_width
        return [self.call(head, slice_for_gpu(self.structure, width))] if head else []

    def code(self, job: Job) -> Code:
        line = "# With chunk_loss, code that reads all the logits needs their memory again."
        return {Section.WRAPPING: [line]}

    @staticmethod
    def call(head: str | None, tokens: int) -> FunctionCall:
        return FunctionCall("inspector.remedies.chunk_loss", [""], arguments=(head, tokens))


def slice_for_step(tokens: int) -> int:
    """The tokens in a slice, if those of the step are known: a power of two near a sixteenth."""
    return min(max((1 << tokens.bit_length() - 1) // _SLICES, _MIN_TOKENS), _MAX_TOKENS)


def slice_for_gpu(structure: ModelStructure, width: int) -> int:
    """The tokens in a slice for any batch: its widest tensor gets a small share of the GPU."""
    tokens = max(structure.gpu_bytes // _SLICES_IN_A_GPU // (4 * width), _MIN_TOKENS_ON_A_GPU)
    return structure.slice_tokens or 1 << tokens.bit_length() - 1
