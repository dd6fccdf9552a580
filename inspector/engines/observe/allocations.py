"""A tracked step as plain data: ops, the blocks of memory that they made, and events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from inspector.engines.observe.annotations import Label
from inspector.results.notices import Notice
from inspector.results.schema import Phase
from inspector.runtime.compiled.origins import FindOrigin


@dataclass(slots=True, eq=False)
class TrackedOp:
    """A torch call, a region, a backward node, or a moment between them, which has no name."""

    name: str | None
    module: str | None
    source: str | None
    phase: Phase | None  # None if the op itself does not tell, as with `torch.randn`
    recomputed: bool = False
    stream: int | None = None
    uses_weights: bool = False  # or anything computed from one
    has_history: bool = False  # so it may have saved something
    is_transfer: bool = False  # FSDP gathers or reduces
    is_running: bool = False
    forward: TrackedOp | None = None  # of a backward node: the op that made it
    operands: tuple[Block, ...] = ()  # what `reads` was as it ended
    reads: list[Block] = field(default_factory=list)
    made: list[Block] = field(default_factory=list)
    written: list[Block] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Block:
    """One allocation, from its making or the start of the step, to its freeing or the end."""

    nbytes: int
    maker: TrackedOp | None  # None if it was there before
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    label: Label = Label(None)  # noqa: RUF009
    is_freed: bool = False
    is_scratch: bool = False  # freed before its maker had ended
    first_reader: TrackedOp | None = None
    computed: bool = False  # from a weight
    is_leaf: bool = False  # it wants a gradient, and was not computed from anything that does
    is_argument: bool = False  # of an outermost module
    flows: bool = False  # it reached a backward node as a gradient
    is_exchanged: bool = False  # a collective used it, or DDP made it for one
    gathered_from: Literal["weights", "others"] | None = None
    is_saved: bool = False  # for backward
    is_pinned: bool = False
    find_origin: FindOrigin | None = None  # if compiled code has made it
    outlived_backward: bool = False  # the latest, so none of its nodes had saved it
    is_cache: bool = False  # keys or values that generation keeps
    is_averaged: bool = False  # the update wrote something into it that came from a weight
    sharers: set[str] | None = None  # the weights that it serves, if there are several
    added_into: Label | None = None  # a leaf's gradient, unless it goes to another node too

    @property
    def has_weights(self) -> bool:
        return self.computed or self.is_leaf or self.label.category == "parameter"


class BlockEvent(NamedTuple):
    op: TrackedOp
    block: Block
    is_free: bool


@dataclass
class StepLog:
    blocks: list[Block] = field(default_factory=list)
    events: list[BlockEvent] = field(default_factory=list)
    notices: dict[Notice, None] = field(default_factory=dict)  # an ordered set
    # Other GPUs that allocated, and the CPU if the step keeps more than scalars there.
    other_devices: set[torch.device] = field(default_factory=set)
    # The peaks of the CUDA allocator's own totals, over the block's events.
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    # By the index of an event, the step that begins there. If empty, the phases tell.
    step_starts: dict[int, int] = field(default_factory=dict)

    def clear(self) -> None:
        """Ops and blocks refer to each other, and would wait for the cycle collector."""
        for event in self.events:
            event.op.made = event.op.reads = []
            event.op.operands = ()
        for block in self.blocks:
            block.first_reader = None
        self.blocks, self.events = [], []
