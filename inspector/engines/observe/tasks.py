"""One task of the autograd engine: a node runs, and its results join the waiting gradients."""

from __future__ import annotations

from dataclasses import dataclass, field

from inspector.engines.observe.allocations import Block, TrackedOp
from inspector.engines.observe.annotations import Label
from inspector.engines.observe.categories import apply_label
from inspector.engines.observe.exchanges import is_gathered_weight
from inspector.torch_compat.autograd import ACCUMULATE_GRAD


@dataclass
class EngineTask:
    op: TrackedOp
    is_nested: bool  # in a backward that a node started, as reentrant checkpointing does
    freed: list[Block] = field(default_factory=list)
    _label: Label | None = None
    _contributions: list[tuple[Label, list[int], int]] = field(default_factory=list)

    def contribute(self, label: Label, gradient: list[Block]) -> None:
        for block in gradient:
            block.added_into = label
        self._contributions.append((label, [b.nbytes for b in gradient], len(self.op.made)))

    def accumulate(self, label: Label, leaf: list[Block], gradient: list[Block]) -> None:
        # A nested backward's other leaves are a checkpoint's inputs, whose gradients flow on.
        if self.is_nested and not any(b.label.category == "parameter" or b.is_leaf for b in leaf):
            return
        self._label, self.op.module = label, label.module
        for block in filter(is_gathered_weight, leaf):
            apply_label(block, label._replace(category="parameter"))
        for block in gradient:
            apply_label(block, label)

    def finish(self) -> None:
        self.op.is_running = False
        for label, sizes, made_before in self._contributions:
            for block in self.op.made[made_before:]:  # after the node, the engine only makes sums
                if block.nbytes in sizes:
                    block.added_into = block.added_into or label
        if self.op.name == ACCUMULATE_GRAD and (self._label or not self.is_nested):
            # What ends here was copied or added. A gradient that lives on also goes elsewhere.
            for block in self.freed:
                maker = block.maker
                if maker and maker is not self.op and maker.phase == "backward":
                    apply_label(block, self._label or Label("gradient"))
