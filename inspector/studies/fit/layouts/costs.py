"""What a probe has found: the model's facts, and the costs of its parts. Plain data."""

from __future__ import annotations

import bisect
from typing import NamedTuple


class PartCosts(NamedTuple):
    """Of one micro-batch on one rank. Weights count in the dtype that they are computed in."""

    weight_bytes: float = 0
    trained_bytes: float = 0  # of the weights
    expert_bytes: float = 0  # of the weights
    saved_bytes: float = 0  # what its forward leaves behind
    scratch_bytes: float = 0  # the most that its forward or backward takes beyond that
    forward_seconds: float = 0
    backward_seconds: float = 0


class ModelCosts(NamedTuple):
    first: PartCosts  # before the blocks: the embedding
    block: PartCosts  # the mean of them
    last: PartCosts  # after them: the head and the loss
    hidden_bytes: float  # what one block hands to the next, on average
    output_bytes: float  # what the model returns, and a loop keeps through the next forward


class ModelFacts(NamedTuple):
    name: str
    model_type: str | None  # of a transformers model
    blocks: list[str]
    experts: int
    tensor_ranks: list[int]  # the numbers that divide its heads
    length: int  # of the sequence, or 0
    stored_size: int  # the bytes of one value of a weight, as the optimizer has it
    computed_size: int


class Probe(NamedTuple):
    facts: ModelFacts
    costs: dict[int, ModelCosts]  # by the batch, in rising order

    def at(self, batch: int) -> ModelCosts:
        """On the line through the nearest two batches that were measured."""
        if batch in self.costs or len(self.costs) == 1:
            return self.costs.get(batch) or next(iter(self.costs.values()))
        batches = list(self.costs)
        above = min(max(bisect.bisect(batches, batch), 1), len(batches) - 1)
        low, high = batches[above - 1 : above + 1]
        share = (batch - low) / (high - low)

        def between(a: float, b: float) -> float:
            return max(a + share * (b - a), 0)

        lower, upper = self.costs[low], self.costs[high]
        return ModelCosts(
            PartCosts(*map(between, lower.first, upper.first)),
            PartCosts(*map(between, lower.block, upper.block)),
            PartCosts(*map(between, lower.last, upper.last)),
            between(lower.hidden_bytes, upper.hidden_bytes),
            between(lower.output_bytes, upper.output_bytes),
        )
