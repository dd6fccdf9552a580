"""Turning one finished call into a node of the graph."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.engines.inspect.capture.description import describe_call
from inspector.engines.inspect.capture.recording import LiveOperand, NodeJob, Recording
from inspector.engines.inspect.capture.registry import Registry
from inspector.engines.inspect.capture.saves import Saver, Saves
from inspector.engines.inspect.capture.snippet import flat_view, write_snippet
from inspector.results.errors import InspectorError
from inspector.results.graph import Call, Node, Operand, Output, Target, TensorLayout, Value
from inspector.runtime.interception.arguments import Arguments
from inspector.runtime.tensors import (
    edge_of,
    layout_of,
    outputs_of,
    saved_tensors,
    stashed_tensors,
    walk_graph,
)
from inspector.torch_compat.autograd import (
    Edge,
    GradFn,
    is_custom_function_node,
    leaf_of,
    made_since,
    next_sequence_number,
    sequence_number,
)
from inspector.torch_compat.source_lines import current_line
from inspector.torch_compat.tensors import base_of, is_fake, version_of

MAX_NODES = 200_000

_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)
_UNKNOWN = Operand(TensorLayout((), (), "float32", "cpu", "hidden"), False)


@dataclass(slots=True)
class Draft:
    """A call that has begun. Its lists have an entry for each operand."""

    target: Target
    arguments: Arguments
    contexts: tuple[str, ...] = ()
    operands: list[Operand] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    live: list[LiveOperand] = field(default_factory=list)
    traits: list[object] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)
    stashed: list[int] = field(default_factory=list)
    saver: Saver = field(default_factory=Saver)
    # Operands that the call may write to: their index, version, and the value of their base.
    writable: list[tuple[int, int, Value | None]] = field(default_factory=list)
    first_storage: int = 0
    first_grad_fn: int = 0
    first_save: int = 0
    module: str | None = None
    source: str | None = None
    has_function: bool = False
    priority: int | None = None  # if its autograd node is older than its place in the order
    casts: list[tuple[int, int]] = field(default_factory=list)  # as `Node.casts`


class Builder:
    def __init__(self, recording: Recording, registry: Registry, saves: Saves) -> None:
        self._graph = recording.graph
        self._jobs = recording.jobs
        self._registry = registry
        self._saves = saves
        self._calls: dict[Call, int] = {}
        self._first_grad_fn = next_sequence_number()
        self.module = ""
        self.earlier_histories: set[Edge] = set()  # of inputs and attributes
        self.executed_slots: list[int] = []  # by a backward inside forward

    def begin(self, target: Target, arguments: Arguments, may_write: bool = False) -> Draft:
        draft = Draft(target, arguments)
        for index, tensor in enumerate(arguments.tensors):
            self.add_operand(draft, tensor)
            if may_write:
                base = base_of(tensor)
                usable = base is not None and _is_plain_view(tensor, base)
                base_value = self.value_of(base) if usable and base is not None else None
                draft.writable.append((index, version_of(tensor), base_value))
        draft.first_storage = len(self._graph.storages)
        draft.first_grad_fn = next_sequence_number()
        draft.first_save = self._saves.position()
        return draft

    def add_operand(self, draft: Draft, tensor: Tensor) -> None:
        value, layout = self.value_of(tensor), layout_of(tensor)
        offset = int(tensor.storage_offset()) if layout.kind == "dense" else 0
        draft.values.append(value._replace(offset=offset) if offset else value)
        draft.operands.append(Operand(layout, tensor.requires_grad))
        draft.live.append(LiveOperand(tensor, edge=edge_of(tensor)))

    def value_of(self, tensor: Tensor) -> Value:
        slot = None
        if tensor.requires_grad:
            edge = edge_of(tensor)
            slot = self._registry.leaf_slot(tensor) if edge is None else self._slot_of(edge, tensor)
        return Value(self._registry.storages(tensor, "input"), slot)

    def _slot_of(self, edge: Edge, tensor: Tensor | None = None) -> int | None:
        slot = self._registry.find_slot(edge)
        if slot is not None:
            return slot
        base = None if tensor is None else base_of(tensor)
        if tensor is not None and base is not None and self._is_remade_view(edge, tensor, base):
            # After a write to their storage, autograd makes views anew from their base.
            offset = tensor.storage_offset() - base.storage_offset()
            arguments = Arguments((base, tuple(tensor.shape), tensor.stride(), offset), {})
            self.add_implicit(Target("as_strided", "method", "as_strided"), arguments, tensor)
        elif (owner := self._registry.owner_of(edge[0])) is not None:
            self._add_inner_slot(edge, owner)
        elif edge in self.earlier_histories:
            self._registry.add_slot(edge)
            self._graph.note("earlier_history", source=current_line())
        else:
            self._add_untraced(edge, tensor)
        return self._registry.find_slot(edge)

    def _is_remade_view(self, edge: Edge, view: Tensor, base: Tensor) -> bool:
        if edge[0].name() == "AsStridedBackward0":
            return True
        if type(view) is Tensor or view.dtype is not base.dtype:
            return False
        # For a fake tensor or a subclass, autograd repeats the view ops instead.
        exits = walk_graph([edge[0]], self._first_grad_fn, self._registry.slots_of)[1]
        return exits == [edge_of(base)]

    def _add_inner_slot(self, edge: Edge, owner: int) -> None:
        self._graph.slots[self._registry.add_slot(edge)].inside = owner
        exits = walk_graph([edge[0]], self._first_grad_fn, self._registry.slots_of)[1]
        if any(leaf_of(grad_fn) is None for grad_fn, _ in exits):
            self._graph.note("inner_gradient", source=self._graph.nodes[owner].source)

    def add_implicit(self, target: Target, arguments: Arguments, output: Tensor) -> None:
        """A node for a call that torch made by itself."""
        draft = self.begin(target, arguments)
        draft.outputs, draft.first_grad_fn = [output], 0
        draft.priority = sequence_number(output.grad_fn) + 1
        self.commit(draft)

    def _add_untraced(self, edge: Edge, tensor: Tensor | None) -> None:
        """A node for a differentiable result that came out of nothing that we saw."""
        if is_custom_function_node(edge[0]):
            self._saves.attempt.need_aliases()
        draft = self.begin(Target("untraced", "object", "untraced"), Arguments((), {}))
        draft.outputs, draft.first_grad_fn = [] if tensor is None else [tensor], 0
        draft.saved = self._saves.take(draft.saver)
        draft.traits.append(object())
        # Another thread numbers its autograd nodes from zero.
        inside, exits = walk_graph([edge[0]], 0, self._registry.slots_of)
        self._note_saved(draft, inside)
        for exit_edge in exits:
            self._add_edge_operand(draft, exit_edge)
        if job := self.commit(draft):
            job.obstacle = (
                f"its operand comes from a call that cannot be seen ({edge[0].name()}), "
                "such as a C++ extension's, another thread's, one from before the step, or one "
                "inside a region that did not return it"
            )
        if self._registry.find_slot(edge) is None:
            self._registry.add_slot(edge)

    def collect_outputs(self, draft: Draft, result: Any) -> None:
        written, bases = [], {}
        for index, version, base_value in draft.writable:
            tensor = draft.arguments.tensors[index]
            if draft.target.form != "object" and self._only_aliases_the_destination(draft, tensor):
                continue
            grew = self._registry.renew_if_resized(tensor)
            if version_of(tensor) == version and not (grew or tensor.is_inference()):
                continue
            written.append(tensor)
            for saver in self._saves.spoiled_by(tensor):
                self._graph.spoiled[saver] = current_line()
            draft.operands[index] = draft.operands[index]._replace(written=True)
            base = base_of(tensor)
            if (
                base_value
                and base is not None
                and base.grad_fn
                and made_since(base.grad_fn, draft.first_grad_fn)
            ):
                bases[id(tensor)] = base
                draft.values[index] = base_value
                draft.operands[index] = Operand(
                    draft.operands[index].layout,
                    base_value.slot is not None,
                    True,
                    layout_of(base),
                    int(tensor.storage_offset() - base.storage_offset()),
                )
        draft.outputs = outputs_of(result, written, bases)
        draft.saved = self._saves.take(draft.saver, draft.first_save)

    def _only_aliases_the_destination(self, draft: Draft, tensor: Tensor) -> bool:
        """Whether a tensor only seems written, as `y[1]` in `y[0] = y[1]`, by sharing a version."""
        destinations = draft.arguments.destinations()
        storages = {s for each in destinations for s in self._registry.known_storages(each)}
        is_destination = any(each is tensor for each in destinations)
        return not is_destination and not storages.isdisjoint(self._registry.known_storages(tensor))

    def walk(self, draft: Draft) -> tuple[list[GradFn], list[Edge]]:
        roots = [tensor.grad_fn for tensor in draft.outputs]
        return walk_graph(roots, draft.first_grad_fn, self._registry.slots_of)

    def note_kept_tensors(self, draft: Draft) -> None:
        """Find what was saved where our pack hook was not in force."""
        inside = self.walk(draft)[0]
        self._registry.note_owner(inside)
        self._note_saved(draft, inside)

    def _note_saved(self, draft: Draft, grad_fns: list[GradFn]) -> None:
        for grad_fn in grad_fns:
            for tensor in saved_tensors(grad_fn):
                draft.saved += self._registry.storages(tensor, "activation")
                self._saves.show(tensor)
            for tensor in stashed_tensors(grad_fn):
                draft.stashed += self._registry.known_storages(tensor)
                self._saves.show(tensor)

    def replace_operand(self, draft: Draft, old: Tensor, new: Tensor) -> None:
        for index, tensor in enumerate(draft.arguments.tensors):
            if tensor is old:
                draft.values[index] = self.value_of(new)
                draft.operands[index] = Operand(layout_of(new), True)

    def add_hidden_operands(self, draft: Draft, seen: list[Tensor]) -> None:
        """Add what a region used without being passed it: weights, and its closure's tensors."""
        known = {id(operand.tensor) for operand in draft.live}
        for tensor in seen:
            if id(tensor) not in known:
                known.add(id(tensor))
                self.add_operand(draft, tensor)
        edges = {operand.edge for operand in draft.live}
        slots = {value.slot for value in draft.values}
        for edge in self.walk(draft)[1]:
            leaf = leaf_of(edge[0])
            if (
                leaf is None
                and edge not in edges
                and self._registry.find_slot(edge) not in slots - {None}
            ):
                self._add_edge_operand(draft, edge)
            elif leaf is not None and id(leaf) not in known and not self._is_internal(leaf):
                self.add_operand(draft, leaf)
        covered = {storage for value in draft.values for storage in value.storages}
        returned = [s for t in draft.outputs for s in self._registry.storages(t, "activation")]
        for index in dict.fromkeys((*draft.saved, *returned)):
            storage = self._registry.live_storage(index)
            if storage is not None and index not in covered and not self._is_unclaimed(index):
                draft.values.append(Value((index,), None))
                draft.operands.append(_UNKNOWN)
                draft.live.append(LiveOperand(storage=storage))

    def _add_edge_operand(self, draft: Draft, edge: Edge) -> None:
        if (leaf := leaf_of(edge[0])) is not None:
            self.add_operand(draft, leaf)
            return
        draft.values.append(Value((), self._slot_of(edge)))
        draft.operands.append(_UNKNOWN._replace(requires_grad=True))
        draft.live.append(LiveOperand(edge=edge))

    def _is_internal(self, tensor: Tensor) -> bool:
        return any(map(self._is_unclaimed, self._registry.storages(tensor, "input")))

    def _is_unclaimed(self, index: int) -> bool:
        storage = self._graph.storages[index]
        return storage.kind == "activation" and storage.maker is None

    def commit(self, draft: Draft) -> NodeJob | None:
        """Append the node. Returns the job for its call, if no earlier node made the same one."""
        graph, index = self._graph, len(self._graph.nodes)
        if index >= MAX_NODES:
            raise InspectorError(
                f"The forward makes more than {MAX_NODES:,} calls, which is the limit. Inspect a "
                "shorter sequence or fewer repeats of the loop, and scale the result."
            )
        draft.saver.node = index
        outputs = [self._claim_output(draft, tensor, index) for tensor in draft.outputs]
        for position, tensor in enumerate(draft.outputs):
            base = base_of(tensor) if outputs[position][0].is_new else None
            if base is not None and self._new_edge(draft, base):
                output, value = self._claim_output(draft, base, index)
                outputs.append((output._replace(base_of=position), value))
        saved = tuple(dict.fromkeys(draft.saved))
        internal = []
        for number in dict.fromkeys((*saved, *range(draft.first_storage, len(graph.storages)))):
            if self._is_unclaimed(number):
                graph.storages[number].maker = index
                if graph.storages[number].released_at is None or number in saved:
                    internal.append(number)
        internal_sizes = tuple([graph.storages[number].nbytes for number in internal])
        call = Call(
            draft.target,
            draft.arguments.positional,
            draft.arguments.keywords,
            tuple(draft.operands),
            draft.contexts,
            tuple([output for output, _ in outputs]),
            (len(draft.saved), internal_sizes, *draft.traits),
        )
        number = self._calls.setdefault(call, len(graph.calls))
        graph.nodes.append(
            Node(
                number,
                tuple(draft.values),
                tuple([value for _, value in outputs]),
                self.module if draft.module is None else draft.module,
                draft.source or current_line(),
                draft.priority or next_sequence_number(),
                saved,
                tuple(internal),
                tuple(draft.stashed),
                casts=tuple(draft.casts),
            )
        )
        return self._add_job(draft, call, index) if number == len(graph.calls) else None

    def _claim_output(self, draft: Draft, tensor: Tensor, index: int) -> tuple[Output, Value]:
        layout = layout_of(tensor)
        storages = self._registry.storages(tensor, "activation")
        is_new = False
        for number in storages:
            if self._is_unclaimed(number):
                self._graph.storages[number].maker = index
                is_new = True
        slot = None
        if edge := self._new_edge(draft, tensor):
            slot = self._registry.add_slot(edge)
            if not self._saves.dropping:
                edge[0].register_prehook(functools.partial(_note, self.executed_slots, slot))
        return Output(layout, is_new, slot is not None), Value(storages, slot)

    def _new_edge(self, draft: Draft, tensor: Tensor) -> Edge | None:
        edge = edge_of(tensor)
        if edge and made_since(edge[0], draft.first_grad_fn):
            return edge if self._registry.find_slot(edge) is None else None
        return None

    def _add_job(self, draft: Draft, call: Call, index: int) -> NodeJob:
        examples = [
            _example(operand.tensor, spec)
            for operand, spec in zip(draft.live, call.operands, strict=True)
        ]
        shown = len(draft.arguments.tensors)
        with caveats.ignored():
            snippet = write_snippet(call, examples, draft.arguments.objects, shown)
        job = NodeJob(call, snippet, index, describe_call(call, draft.arguments))
        job.values = {i: flat_view(t).clone() for i, t in enumerate(examples) if t is not None}
        self._graph.calls.append(call)
        self._jobs.append(job)
        return job


def _note(slots: list[int], slot: int, gradients: object) -> None:
    slots.append(slot)


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    return view.dtype is base.dtype and layout_of(base).kind == layout_of(view).kind == "dense"


def _example(tensor: Tensor | None, operand: Operand) -> Tensor | None:
    """The tensor, if it holds indices or a mask, whose values cannot be made up."""
    if tensor is None or tensor.dtype not in _INDEX_DTYPES or is_fake(tensor):
        return None
    return (
        tensor if operand.layout.kind == "dense" and operand.layout == layout_of(tensor) else None
    )
