"""Playing the measured stages of backward in order, as the autograd engine would.

The engine's own work is not part of any node, so its two rules are followed here: how a gradient
is added to another, and how one becomes a `.grad`.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from inspector.results.graph import Graph, Node, TensorLayout
from inspector.results.schema import Action
from inspector.simulation.costs import (
    CLOSURE,
    UNDEFINED,
    UNNAMED,
    BackwardContext,
    Cost,
    Gradient,
    Stage,
    Sum,
    layout_bytes,
    summed_layout,
)
from inspector.simulation.heap import Allocation, Heap, Requests


@dataclass(slots=True)
class _Tensor:
    storages: tuple[int, ...]
    layout: TensorLayout
    is_view: bool = False
    holders: int = 0


class Backward:
    def __init__(self, graph: Graph, heap: Heap, device: str, is_noisy: bool) -> None:
        self._graph, self._heap, self._device, self._is_noisy = graph, heap, device, is_noisy
        self._waiting: dict[int | None, _Tensor] = {}
        self._running = 0
        self.stages: dict[int, list[list[Action]]] = {}  # by node, in the order they run
        self.sums: list[tuple[int, Sum]] = []  # each with the node whose gradient is added
        self.contexts: dict[int, BackwardContext] = {}  # of the nodes that a gradient reaches
        self._still_due: collections.Counter[int | None] = collections.Counter()
        self._stored: dict[int, _Tensor] = {}  # `.grad`, by slot
        self._unplayed: dict[int, Callable[[], None]] = {}  # by node
        self._weights = graph.weights_behind()
        self._flowing: set[int] = set()  # storages that have been an activation's gradient

    def run(
        self, costs: list[Cost], storages: list[dict[int, int]], kept: list[dict[int, int]]
    ) -> None:
        graph = self._graph
        running = self._count_deliveries(costs)
        self._enter(running[0] if running else len(costs) - 1)
        root = self._new(graph.loss_layout)
        self._hold(root)  # `backward` keeps the gradient that it starts from
        self._deliver(graph.loss.slot, root)
        inner = collections.defaultdict(list)
        for number, slot in enumerate(graph.slots):
            inner[slot.inside].append(number)
        for index in running:
            self._unplayed[index] = functools.partial(
                self._run_node, index, costs[index], dict(storages[index]), kept[index]
            )
        for index in running:
            self._enter(index)
            self._play(index)
            for number in inner.get(index, ()):  # the node has added these to its own gradients
                if number in self._waiting:
                    self._drop(self._waiting.pop(number))

    def _play(self, index: int) -> None:
        if run := self._unplayed.pop(index, None):
            run()

    def _enter(self, index: int) -> None:
        self._running = index
        self._heap.begin_stage(self.stages.setdefault(index, []))

    def _count_deliveries(self, costs: list[Cost]) -> list[int]:
        """Fill `_still_due`, and return the nodes that a gradient reaches, in their order."""
        self._still_due[self._graph.loss.slot] = 1
        running = []
        for index in reversed(range(len(costs))):
            node = self._graph.nodes[index]
            if any(o.slot is not None and o.slot in self._still_due for o in node.outputs):
                running.append(index)
                for stage in costs[index].stages:
                    for gradient in stage.gradients:
                        slot = node.operands[gradient.operand].slot
                        self._still_due[slot] += not gradient.is_direct
        return sorted(running, key=lambda index: -self._graph.nodes[index].priority)

    def _run_node(
        self, index: int, cost: Cost, storages: dict[int, int], kept: dict[int, int]
    ) -> None:
        """Play a node's backward. The actions of a cast inside another node go to that node."""
        heap, node, running = self._heap, self._graph.nodes[index], self._running
        self.contexts[index] = self._context(node)
        held = {local: number for local, number in kept.items() if local != UNNAMED}
        tensors = self._take_incoming(node, cost, storages, held)
        # A plain call can be several autograd nodes, which pass gradients to each other.
        is_plain = self._graph.calls[node.call].target.form != "object"
        requests = Requests(heap, index, "activation_gradient" if is_plain else "temporary")
        if UNNAMED in kept:
            requests.add_keep(UNNAMED, heap.allocations[kept[UNNAMED]].nbytes)

        def let_go(local: int) -> None:
            if (number := held.pop(local, None)) is not None:
                heap.end_keep(index, local) if local in kept else heap.release([number])

        casts = sorted(node.casts, key=lambda cast: self._graph.nodes[cast[0]].priority)
        for position, stage in enumerate(cost.stages):
            while casts and stage.rank is not None and casts[-1][1] <= stage.rank:
                self._enter(running)
                self._play(casts.pop()[0])
            if position:
                self._enter(running)
            on_their_way = {local for gradient in stage.gradients for local in gradient.locals}
            for number in _freed_first(cost, stage, held):
                if number not in on_their_way:
                    let_go(number)
            for change, local in _with_locals_freed(cost, stage, requests):
                if local is None:
                    requests.play(change)
                elif local not in on_their_way:
                    let_go(local)
            for local in stage.born:
                made = cost.locals[local]
                gradient = self._gradient(made.nbytes, made.shape, made.dtype)
                storages[local] = held[local] = requests.claim(gradient)
            leaving = [self._leaving(each, tensors, storages) for each in stage.gradients]
            for local in stage.freed:
                let_go(local)
            for each, tensor in zip(stage.gradients, leaving, strict=True):
                tensor.holders += each.is_shared
                self._deliver(node.operands[each.operand].slot, tensor, each.is_direct)
                tensor.holders -= each.is_shared
        # What is left was held for the length of this backward; a node's context lasts longer.
        for local in [local for local in held if local not in kept or self._is_saved(local, index)]:
            let_go(local)
        requests.close(are_freed=self._is_noisy)

    def _is_saved(self, local: int, index: int) -> bool:
        """Whether it is a saved tensor that only the recording saw."""
        return local < CLOSURE and self._heap.keep_of(index, local)[2]

    def _context(self, node: Node) -> BackwardContext:
        tensors = [None if o.slot is None else self._waiting.get(o.slot) for o in node.outputs]
        return BackwardContext(
            tuple([tensor.layout if tensor else None for tensor in tensors]),
            frozenset(i for i, t in enumerate(tensors) if t and self._takes_sums(t)),
            self._graph.abandoned_outputs(node),
            self._graph.own_casts(node),
        )

    def _take_incoming(
        self, node: Node, cost: Cost, storages: dict[int, int], held: dict[int, int]
    ) -> dict[int, _Tensor]:
        tensors = {
            position: self._waiting.pop(output.slot)
            for position, output in enumerate(node.outputs)
            if output.slot is not None and output.slot in self._waiting
        }
        incoming = {
            (b.position, b.part): n for n, b in enumerate(cost.locals) if b.role == "incoming"
        }
        if self._graph.calls[node.call].target.form != "object":
            # Autograd makes zeros for an output that gets no gradient, as an LSTM's last state.
            for (position, _), local in incoming.items():
                if position not in tensors:
                    made = cost.locals[local]
                    zeros = self._gradient(made.nbytes, made.shape, made.dtype)
                    storages[local] = held[local] = self._heap.allocate(zeros)
        for position, tensor in tensors.items():
            slot = node.outputs[position].slot
            if slot is not None and self._graph.slots[slot].retained and tensor.storages:
                self._new(tensor.layout, like=tensor)
            for part, number in enumerate(tensor.storages):
                local = incoming.get((position, part), len(cost.locals) + len(held))
                storages[local] = held[local] = number
            tensor.holders -= 1  # its references are now in `held`
        return tensors

    def _leaving(
        self, gradient: Gradient, tensors: dict[int, _Tensor], storages: dict[int, int]
    ) -> _Tensor:
        if gradient.tensor not in tensors:
            numbers = tuple(storages[local] for local in gradient.locals if local in storages)
            tensors[gradient.tensor] = _Tensor(numbers, gradient.layout, gradient.is_view)
        self._hold(tensors[gradient.tensor])
        for number in tensors[gradient.tensor].storages:
            if (allocation := self._heap.alive.get(number)) and allocation.ending is None:
                allocation.ending = []  # forward made it
        return tensors[gradient.tensor]

    def _deliver(self, slot: int | None, tensor: _Tensor, is_direct: bool = False) -> None:
        """Send a gradient to its slot, taking over the caller's hold on the tensor."""
        if slot is None:
            self._drop(tensor)
            return
        numbers, total = list(tensor.storages), tensor
        if not is_direct:
            old = self._waiting.get(slot)
            total = self._waiting[slot] = tensor if old is None else self._add(old, tensor)
            self._still_due[slot] -= 1
        if leaf := self._graph.slots[slot].leaf:
            numbers += total.storages
            if is_direct or not self._still_due[slot]:
                total = total if is_direct else self._waiting.pop(slot)
                if slot in self._stored:
                    self._drop(total)  # it is added to `.grad` in place
                elif total.layout != UNDEFINED:
                    self._stored[slot] = self._store(total, leaf)
                    numbers += self._stored[slot].storages
            for allocation in map(self._heap.allocations.get, numbers):
                if allocation and allocation.kind != "activation":
                    allocation.kind = "gradient"
                    allocation.leaf = next(iter(self._graph.slots[slot].leaf_storages), None)
        else:
            self._name_weight(slot, [*numbers, *total.storages])

    def _name_weight(self, slot: int, numbers: list[int]) -> None:
        """The gradient of a weight's view or cast is the weight's, unless an activation has it."""
        if slot not in self._weights:
            self._flowing.update(numbers)
        for number in numbers:
            allocation = self._heap.allocations.get(number)
            if allocation and allocation.kind == "activation_gradient":
                allocation.leaf = None if number in self._flowing else self._weights[slot]

    def _add(self, old: _Tensor, new: _Tensor) -> _Tensor:
        if UNDEFINED in (old.layout, new.layout):
            return new if old.layout == UNDEFINED else old
        if old.layout.kind.startswith("sparse"):
            old, new = new, old
        in_place = self._takes_sums(old)
        self.sums.append((self._running, Sum(old.layout, new.layout, in_place)))
        if in_place:
            self._drop(new)
            return old
        layout = summed_layout(old.layout, new.layout)
        sparse = layout.kind.startswith("sparse")
        total = self._new(layout, like=old, added_bytes=self._size(new) if sparse else 0)
        self._drop(old)
        self._drop(new)
        return total

    def _takes_sums(self, tensor: _Tensor) -> bool:
        """Whether the engine adds to it in place. A view's base is a second owner of a storage."""
        allocations = [self._heap.alive.get(number) for number in tensor.storages]
        is_exclusive = all(a is None or a.references == 1 for a in allocations)
        return is_exclusive and not tensor.is_view and tensor.layout.is_packed

    def _store(self, tensor: _Tensor, leaf: TensorLayout) -> _Tensor:
        """A leaf's `.grad`: the gradient if it is unshared and laid out alike, or else a copy."""
        wanted = leaf if leaf.is_packed else leaf.packed()
        fits = tensor.layout.kind != "dense" or tensor.layout.order == wanted.order
        if tensor.holders <= 1 and fits:
            return tensor
        layout = tensor.layout.packed() if tensor.layout.kind == "dense" else tensor.layout
        copy = self._new(layout, like=tensor)
        self._drop(tensor)
        return copy

    def _new(
        self, layout: TensorLayout, like: _Tensor | None = None, added_bytes: int = 0
    ) -> _Tensor:
        if layout.kind != "dense" and like:
            nbytes = self._size(like) + added_bytes
        else:
            nbytes = layout_bytes(layout) if layout.device == self._device else 0
        self._enter(self._running)
        number = self._heap.allocate(self._gradient(nbytes, layout.shape, layout.dtype))
        return _Tensor((number,), layout, holders=1)

    def _gradient(
        self, nbytes: int, shape: tuple[int, ...] | None, dtype: str | None
    ) -> Allocation:
        return Allocation(nbytes, self._running, shape, dtype, "activation_gradient")

    def _size(self, tensor: _Tensor) -> int:
        return sum(self._heap.alive[n].nbytes for n in tensor.storages if n in self._heap.alive)

    def _hold(self, tensor: _Tensor) -> None:
        tensor.holders += 1
        self._heap.acquire(tensor.storages)

    def _drop(self, tensor: _Tensor) -> None:
        tensor.holders -= 1
        self._heap.release(tensor.storages)


def _freed_first(cost: Cost, stage: Stage, held: dict[int, int]) -> list[int]:
    """The saved operands of a stage, which the engine lets go before it adds any gradients."""
    operands = [n for n in stage.freed if n != CLOSURE and cost.locals[n].role == "operand"]
    return operands + [local for local in held if local < 0] if CLOSURE in stage.freed else operands


def _with_locals_freed(
    cost: Cost, stage: Stage, requests: Requests
) -> Iterator[tuple[int, int | None]]:
    """Each change, and the local that it frees, if any.

    They take the last frees of their size, and any that no open request can explain.
    """
    waiting = collections.defaultdict(list)
    for local in reversed(stage.freed):
        # A trial's operands outlive it.
        if local != CLOSURE and cost.locals[local].role != "operand":
            waiting[-cost.locals[local].nbytes].append(local)
    to_come = collections.Counter(stage.changes)
    for change in stage.changes:
        locals_ = waiting.get(change)
        is_local = locals_ and (to_come[change] <= len(locals_) or not requests.has(-change))
        yield change, locals_.pop() if locals_ and is_local else None
        to_come[change] -= 1
