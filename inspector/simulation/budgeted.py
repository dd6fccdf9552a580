"""A step as a budget counts it. On CUDA that is in the allocator's whole blocks."""

from __future__ import annotations

import collections

from inspector.results.budget import BudgetCoverage, Overheads
from inspector.results.notices import Notice, notice
from inspector.results.schema import RESIDENT_KINDS, ProfileDocument, StorageRecord
from inspector.simulation.allocator import Allocator, BlockSizes
from inspector.simulation.step import LiveRange, Simulation, levels_of

_WORKSPACES = 2  # cuBLAS keeps one for the calling thread, and one for autograd's


class BudgetedStep(Simulation):
    def __init__(self, document: ProfileDocument) -> None:
        super().__init__(document)
        self.blocks = None  # on a CPU a storage takes what it requests
        if document["meter"] == "cuda-allocator":
            requests = collections.Counter(s["bytes"] for s in self.storages if is_sized(s))
            self.blocks = BlockSizes(Allocator.of(self.graph.get("allocator")), requests)

    def size_of(self, storage: StorageRecord) -> int:
        if self.blocks and is_sized(storage):
            return self.blocks.counted(storage["bytes"])
        return self.size_of_unlisted(storage["bytes"])

    def size_of_unlisted(self, nbytes: int) -> int:
        return self.blocks.counted_unknown(nbytes) if self.blocks else nbytes

    def overheads(self, scope: BudgetCoverage) -> Overheads:
        pairs = zip(self.storages, self.sizes, strict=True)
        before = [(size, s["trained"]) for s, size in pairs if s["kind"] in RESIDENT_KINDS]
        resident, weights = sum(size for size, _ in before), [s for s, trained in before if trained]
        if self.blocks:
            return cuda_overheads(scope, self.blocks, resident, sum(weights), int(self.levels[-1]))
        return scope.on_cpu(resident, weights, int(self.levels[-1]))

    def needed(self, scope: BudgetCoverage) -> int:
        return self.overheads(scope).needed(int(self.levels.max()))


def is_sized(storage: StorageRecord) -> bool:
    """Whether it is known to be one request. Bytes that no tensor shows may be several."""
    is_there = storage["maker"] is not None or storage["kind"] in RESIDENT_KINDS
    return is_there and storage["bytes"] > 0 and storage["shape"] is not None


def cuda_overheads(
    scope: BudgetCoverage, blocks: BlockSizes, resident: int, trained: int, left: int
) -> Overheads:
    lasting, update = scope.on_cuda(resident, trained, left)
    workspaces = _WORKSPACES * blocks.counted(blocks.allocator.workspace_bytes)
    return Overheads(lasting + workspaces * scope.total, update, blocks.margin)


def rounding_notices(step: Simulation) -> list[Notice]:
    allocator = Allocator.of(step.graph.get("allocator"))
    if max(allocator.roundup_divisions) <= 1:
        return []
    roundings = (
        LiveRange(born, step.death[n], allocator.rounded(storage["bytes"]) - step.sizes[n])
        for n, born in step.born.items()
        if is_sized(storage := step.storages[n])
    )
    peak = int((step.levels + levels_of(roundings, range(step.end))).max())
    return [notice("allocator_rounding", peak_bytes=peak, rise=peak / (step.levels.max() or 1) - 1)]
