"""A recorded forward as plain data: calls, nodes, storages and gradient slots.

Time is counted in nodes. Something `released_at` time t went away after node t - 1 had run and
before node t did. None means that it was still there at the end of forward.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from inspector.results.notices import Notice, notice
from inspector.results.schema import ArgumentsRecord

COMPILED_OPS = ("compiled", "flex_attention")  # the regions that `torch.compile` runs
_CASTS = ("autocast", "to", "float", "double", "half", "bfloat16", "type", "type_as")


class TensorLayout(NamedTuple):
    """All that a kernel can tell about a tensor without reading it."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str
    kind: str = "dense"  # or "jagged", "nested", a sparse layout, or the name of a subclass
    parts: tuple[tuple[int, ...], ...] = ()  # shapes of the tensors inside, unless dense

    @property
    def span(self) -> int:
        """Elements of storage between its first and its last element."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=False))

    @property
    def order(self) -> tuple[int, ...]:
        """Strides, without those that no element ever uses."""
        return tuple(step for n, step in zip(self.shape, self.stride, strict=False) if n > 1)

    def packed(self, like: TensorLayout | None = None) -> TensorLayout:
        """A gapless layout of this shape: contiguous, or with its dimensions in `like`'s order."""
        dims = list(range(len(self.shape)))
        if like is not None and like.stride:
            dims.sort(key=lambda dim: -like.stride[dim])
        stride, step = [0] * len(dims), 1
        for dim in reversed(dims):
            stride[dim] = step
            step *= max(self.shape[dim], 1)
        return TensorLayout(self.shape, tuple(stride), self.dtype, self.device)

    @property
    def is_packed(self) -> bool:
        return self.kind == "dense" and self.order == self.packed(self).order


class Operand(NamedTuple):
    layout: TensorLayout
    requires_grad: bool
    written: bool = False
    # Writing to a view rewrites the history of its base, so the snippet needs the base too.
    base: TensorLayout | None = None
    offset: int = 0


class Output(NamedTuple):
    layout: TensorLayout
    is_new: bool  # its storage is not an operand's
    differentiable: bool  # through an autograd node that this call made
    # Set on an output that was not returned, but is the base of this one. A later write to the
    # view sends its gradient here.
    base_of: int | None = None


class Target(NamedTuple):
    """What is called, and how source code spells it."""

    op: str
    form: str  # "function", "method", "attribute", or "object" if source code cannot name it
    path: str


class Call(NamedTuple):
    """A node's signature. Nodes with equal calls cost the same and are measured once."""

    target: Target
    arguments: tuple[str, ...]  # source text, in which operand i is x<i>
    keywords: tuple[tuple[str, str], ...]
    operands: tuple[Operand, ...]
    contexts: tuple[str, ...]  # source text of the `with` blocks around it
    outputs: tuple[Output, ...]
    traits: tuple[object, ...]  # whatever else was seen that could change its cost


class Value(NamedTuple):
    """One tensor at one moment: the storages that it occupies, and where its gradient goes."""

    storages: tuple[int, ...]
    slot: int | None
    offset: int = 0  # of a dense operand in its storage, in elements


class Origin(NamedTuple):
    """The call inside compiled code that made a storage."""

    module: str
    op: str
    source: str


@dataclass(slots=True)
class Storage:
    kind: str  # "activation", "parameter", "buffer" or "input"
    nbytes: int
    shape: tuple[int, ...] | None
    dtype: str | None
    name: str | None = None  # of a parameter or buffer
    from_allocator: bool = True  # not NumPy's memory, nor a mapped file
    is_attribute: bool = False  # a buffer that is not registered as one
    maker: int | None = None  # the node that allocated an activation
    released_at: int | None = None  # by Python; what autograd keeps is measured, not recorded
    owned_by_graph: bool = False  # alive after forward only through the autograd graph


@dataclass(slots=True)
class Slot:
    """A place where backward collects the gradient of one tensor."""

    leaf: TensorLayout | None = None  # set if the gradient ends up as a `.grad`
    leaf_storages: tuple[int, ...] = ()
    retained: bool = False
    inside: int | None = None  # the node in whose middle it lies: a double backward goes there
    released_at: int | None = None  # when its autograd node let go of what it had saved


@dataclass(slots=True)
class Node:
    call: int  # index into `Graph.calls`
    operands: tuple[Value, ...]
    outputs: tuple[Value, ...]
    module: str
    source: str
    priority: int  # backward runs the highest first
    saved: tuple[int, ...] = ()  # storages that the recording saw autograd save
    internal: tuple[int, ...] = ()  # storages that it made and did not return
    stashed: tuple[int, ...] = ()  # storages that it was seen to put on its `ctx`
    adopted: tuple[int, ...] = ()  # storages made just before it by a call that nothing saw
    # The autocast nodes that ran inside it, each with how many of its autograd nodes are younger.
    casts: tuple[tuple[int, int], ...] = ()


class ModuleCall(NamedTuple):
    module: str
    start: int  # its nodes are start to stop - 1
    stop: int
    inputs: tuple[int, ...]  # storages
    inside_region: bool = False
    # The rest is recorded only along with times, for a planner.
    outputs: tuple[int, ...] = ()
    buffer_sizes: tuple[int, ...] = ()
    obstacle: str | None = None  # why it could not be run again in backward
    arguments: ArgumentsRecord | None = None


def unknown_arguments(inputs: tuple[int, ...]) -> ArgumentsRecord:
    """The cautious record for a module call of which only the input storages are known."""
    return ArgumentsRecord(positional=(), movable=(), has_containers=len(inputs) > 1)


@dataclass
class Graph:
    calls: list[Call] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    module_types: dict[str, str] = field(default_factory=dict)
    module_calls: list[ModuleCall] = field(default_factory=list)
    sealed_modules: set[str] = field(default_factory=set)  # their children ran unseen
    spoiled: dict[int, str] = field(default_factory=dict)  # node: the line that overwrote its save
    on_meta: bool = False  # recorded with fake weights
    loss: Value = field(init=False)
    loss_layout: TensorLayout = field(init=False)
    notices: dict[Notice, None] = field(default_factory=dict)  # an ordered set

    def note(self, code: str, **fields: str | int) -> None:
        self.notices[notice(code, **fields)] = None

    def note_unrun_hook(self, which: str) -> None:
        """Note the first gradient hook only, since a model that has one often has hundreds."""
        if not any(each.code == "gradient_hooks" for each in self.notices):
            self.note("gradient_hooks", hook=which)

    def abandoned_outputs(self, node: Node) -> frozenset[int]:
        slots = enumerate(output.slot for output in node.outputs)
        return frozenset(
            i for i, slot in slots if slot is not None and self.slots[slot].released_at is not None
        )

    def own_casts(self, node: Node) -> frozenset[int]:
        """Which of a region's operands are casts that were made inside it."""
        if self.calls[node.call].target.form != "object":
            return frozenset()
        made = {self.nodes[cast].outputs[0].storages for cast, _ in node.casts}
        return frozenset(i for i, value in enumerate(node.operands) if value.storages in made)

    def weights_behind(self) -> dict[int, int]:
        """The storage of a weight, by its slot and by those of its views and casts."""
        weights = {
            number: slot.leaf_storages[0]
            for number, slot in enumerate(self.slots)
            if slot.leaf_storages and self.storages[slot.leaf_storages[0]].kind == "parameter"
        }
        for node in self.nodes:
            slot, call = node.operands[0].slot if node.operands else None, self.calls[node.call]
            if slot is None or slot not in weights or call.operands[0].written:
                continue
            count = math.prod(call.operands[0].layout.shape)  # an expanded view has more
            for value, output in zip(node.outputs, call.outputs, strict=False):
                is_same = call.target.op in _CASTS or not output.is_new
                if is_same and value.slot is not None and math.prod(output.layout.shape) <= count:
                    weights[value.slot] = weights[slot]
        return weights

    def op_of(self, index: int) -> str:
        return self.calls[self.nodes[index].call].target.op

    def node_name(self, index: int) -> str:
        return f"{self.op_of(index)}_{index}"

    def locate(self, index: int) -> str:
        node = self.nodes[index]
        module = f" in {node.module}" if node.module else ""
        return f"{self.node_name(index)}{module} ({node.source})"
