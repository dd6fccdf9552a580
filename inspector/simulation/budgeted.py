"""A step as a budget counts it. On CUDA that is in the allocator's whole blocks."""

from __future__ import annotations

import collections
import functools
import math

from inspector.results.budget import BudgetCoverage, Overheads
from inspector.results.notices import Notice, notice
from inspector.results.optimizers import OptimizerMemory, Weight, find_optimizer
from inspector.results.schema import RESIDENT_KINDS, ProfileDocument, StorageRecord
from inspector.results.sizes import element_bytes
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
        self._optimizers: dict[str | None, OptimizerMemory] = {None: OptimizerMemory()}

    def size_of(self, storage: StorageRecord) -> int:
        if self.blocks and is_sized(storage):
            return self.blocks.counted(storage["bytes"])
        return self.size_of_unlisted(storage["bytes"])

    def size_of_unlisted(self, nbytes: int) -> int:
        return self.blocks.counted_unknown(nbytes) if self.blocks else nbytes

    def sums(self) -> tuple[int, int, int]:
        """The resident bytes, the trained weights among them, and what outlasts backward."""
        pairs = zip(self.storages, self.sizes, strict=True)
        before = [(size, s["trained"]) for s, size in pairs if s["kind"] in RESIDENT_KINDS]
        trained = sum(size for size, is_trained in before if is_trained)
        return sum(size for size, _ in before), trained, int(self.levels[-1])

    def optimizer_memory(self, name: str | None) -> OptimizerMemory:
        if name is not None and name not in self._optimizers:
            # The step has no tensors of these sizes, so nothing tells how well their blocks fit.
            size_of = self.blocks.allocator.most_taken if self.blocks else int
            self._optimizers[name] = find_optimizer(name).memory(
                self._weights, self.blocks is not None, size_of
            )
        return self._optimizers[name]

    @functools.cached_property
    def _weights(self) -> list[Weight]:
        """The trained weights. An embedding's is looked up in, or belongs to an `nn.Embedding`."""
        looked_up = {
            number
            for node, call in zip(self.nodes, self.calls, strict=True)
            if call["op"] == "embedding"
            for numbers, _ in node["operands"]
            for number in numbers
        }
        modules = self.document["modules"]
        names = {f"{row['module']}.weight" for row in modules if row["type"] == "Embedding"}
        return [
            _weight(each)._replace(is_embedding=number in looked_up or each["name"] in names)
            for number, each in enumerate(self.storages)
            if each["trained"]
        ]

    def overheads(self, coverage: BudgetCoverage) -> Overheads:
        plain = coverage.overheads(*self.sums(), self.optimizer_memory(coverage.optimizer))
        return with_cuda_overheads(plain, coverage, self.blocks) if self.blocks else plain

    def needed(self, coverage: BudgetCoverage) -> int:
        return self.overheads(coverage).needed(int(self.levels.max()))


def _weight(storage: StorageRecord) -> Weight:
    """A trained storage as a weight. One that no single tensor fills gets the costliest shape."""
    numel = storage["bytes"] // element_bytes(storage["dtype"] or "float16")
    shape = storage["shape"]
    is_whole = shape is not None and math.prod(shape) == numel
    return Weight(storage["bytes"], tuple(shape or ()) if is_whole else (numel, 1, 1))


def is_sized(storage: StorageRecord) -> bool:
    """Whether a storage is known to be one request. Bytes without a tensor may be several."""
    is_there = storage["maker"] is not None or storage["kind"] in RESIDENT_KINDS
    return is_there and storage["bytes"] > 0 and storage["shape"] is not None


def with_cuda_overheads(
    plain: Overheads, coverage: BudgetCoverage, blocks: BlockSizes
) -> Overheads:
    workspace = blocks.counted(blocks.allocator.workspace_bytes) if coverage.total else 0
    return Overheads(plain.lasting + _WORKSPACES * workspace, plain.update, blocks.margin)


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
