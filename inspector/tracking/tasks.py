"""One task of the autograd engine: a node runs, and its results join the waiting gradients."""

from __future__ import annotations

from dataclasses import dataclass, field

from inspector import _torch_compat as compat
from inspector.tracking.categories import label_gradient
from inspector.tracking.history import Block, Op
from inspector.tracking.notes import Label


@dataclass
class GradientSum:
    """The engine's own `add` or `add_`. A sparse one shows its parts only to the ops inside it."""

    in_place: bool
    first_made: int  # its place in `Op.made`
    operands: list[Block] = field(default_factory=list)
    results: list[Block] = field(default_factory=list)


@dataclass
class Task:
    op: Op
    is_nested: bool  # in a backward that a node started, as reentrant checkpointing does
    has_run: bool = False
    freed: list[Block] = field(default_factory=list)
    sums: list[GradientSum] = field(default_factory=list)
    _label: Label | None = None

    def receive(self, gradients: list[Block]) -> None:
        self.has_run = True
        for block in gradients:
            block.flows = True

    def accumulate(self, label: Label, leaf: list[Block], gradient: list[Block]) -> None:
        # A nested backward's other leaves are a checkpoint's inputs, whose gradients flow on.
        if self.is_nested and not any(b.label.category == "parameter" or b.is_leaf for b in leaf):
            return
        self._label, self.op.module = label, label.module
        for block in gradient:
            label_gradient(block, label)

    def finish_sum(self, addition: GradientSum) -> None:
        made = self.op.made[addition.first_made :]
        addition.operands = [block for block in addition.operands if block not in made]
        survivors = [block for block in made if block.freer is None]
        addition.results = survivors or addition.operands[: addition.in_place]
        self.sums.append(addition)

    def finish(self) -> None:
        """A gradient that outlives the task also goes elsewhere, and is not one leaf's alone."""
        for addition in self.sums:
            for block in (*addition.operands, *addition.results):
                block.flows = True
            for result in addition.results:
                result.addends += [b for b in addition.operands if b.freer and b is not result]
        if self.op.name == compat.ACCUMULATE_GRAD and self.has_run:
            if self._label is None and self.is_nested:
                return
            for block in self.freed:
                maker = block.maker
                if maker and maker.phase == "backward" and (block.flows or maker is not self.op):
                    label_gradient(block, self._label or Label("gradient"))
