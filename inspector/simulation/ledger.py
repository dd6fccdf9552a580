"""Binding each node's cost to the storages of the recorded step, which gives the step's actions.

A node is measured alone, so its cost speaks of "locals": its first operand, its output. Here they
become storages that several nodes share. Take `y = relu(linear(x))`, where the linear layer's
output is storage 3 and `y` is storage 4:

    linear   allocate 3                      it keeps x, which was there before the step
    relu     allocate 4, keep 4, drop 3      Python lets go of 3 and nothing keeps it, so it dies

Storage 4 dies once Python has dropped it and relu's backward has released its keep. If the next
node keeps it too, it is still counted once. `Simulation` plays these actions.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from inspector.results.graph import Graph, Node
from inspector.results.schema import Action
from inspector.simulation.backward import Backward
from inspector.simulation.costs import (
    CLOSURE,
    UNNAMED,
    BackwardContext,
    Cost,
    Keep,
    LocalStorage,
    Sum,
    local_for,
)
from inspector.simulation.heap import Allocation, Heap, Requests


@dataclass
class Ledger:
    """The state at the end of forward, and the actions of the whole step."""

    heap: Heap
    forward: list[list[list[Action]]]  # by node: its stages
    held: dict[int, Allocation] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)  # of all that forward allocated
    # For each storage that backward keeps: the nodes, and whether checkpointing would drop it.
    keepers: dict[int, dict[int, bool]] = field(default_factory=dict)
    held_by_python: set[int] = field(default_factory=set)
    doubts: dict[int, str] = field(default_factory=dict)  # by node
    # By node: the storage behind each of its cost's locals, and behind those that it still keeps.
    storages: list[dict[int, int]] = field(default_factory=list)
    kept: list[dict[int, int]] = field(default_factory=list)
    backward: dict[int, list[list[Action]]] = field(default_factory=dict)  # in the order they run
    sums: list[tuple[int, Sum]] = field(default_factory=list)
    contexts: dict[int, BackwardContext] = field(default_factory=dict)  # of those same nodes


def add_up(graph: Graph, costs: list[Cost], device: str, is_noisy: bool) -> Ledger:
    ledger = Ledger(Heap(len(graph.storages)), [[] for _ in graph.nodes])
    forward = _Forward(graph, ledger)
    for index, cost in enumerate(costs):
        forward.run(index, cost)
    forward.finish()
    backward = Backward(graph, ledger.heap, device, is_noisy)
    backward.run(costs, ledger.storages, ledger.kept)
    ledger.backward, ledger.sums = backward.stages, backward.sums
    ledger.contexts = backward.contexts
    return ledger


class _Forward:
    def __init__(self, graph: Graph, ledger: Ledger) -> None:
        self._graph, self._ledger, self._heap = graph, ledger, ledger.heap
        self._requests = Requests(ledger.heap, 0)  # of the running node
        self._python_releases: dict[int, list[int]] = collections.defaultdict(list)
        self._autograd_releases: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        self._users: dict[int, list[int]] = collections.defaultdict(list)
        for index, node in enumerate(graph.nodes):
            for number in {*(s for value in node.operands for s in value.storages), *node.saved}:
                self._users[number].append(index)
        self._open_checkpoints: set[int] = set()  # those that will run their function again

    def run(self, index: int, cost: Cost) -> None:
        node, heap = self._graph.nodes[index], self._heap
        heap.begin_stage(self._ledger.forward[index])
        self._requests = requests = Requests(heap, index)
        for number in node.adopted:
            self._allocate_recorded(number, index)
        for change in cost.changes:
            requests.play(change)
        for position in cost.context.own_casts if cost.context else ():
            if cast := heap.alive.get(number := node.operands[position].storages[0]):
                requests.take_over(number, self._ledger.forward[cast.node][0])

        unmatched = [n for n in node.internal if self._graph.storages[n].kind == "activation"]
        own: list[int] = []  # allocations that nothing but this node's keeps refers to
        storages = {}
        for position, local in enumerate(cost.locals):
            if (bound := self._bind(index, node, local, unmatched, own)) is not None:
                storages[position] = bound
        keeps = [keep for keep in cost.keeps if keep.local in storages]
        if not cost.failure:
            keeps = self._as_recorded(index, node, keeps, storages, cost)

        unnamed = cost.unnamed
        for number in unmatched:
            storage = self._graph.storages[number]
            if number not in self._ledger.sizes and (
                storage.released_at is None or storage.released_at > index
            ):
                # It outlived the call without being returned: a cache, or an attribute.
                self._allocate_recorded(number, index)
                unnamed -= storage.nbytes if storage.nbytes <= unnamed else 0
        if unnamed:
            storages[UNNAMED] = requests.claim(Allocation(unnamed, index))
            own.append(storages[UNNAMED])
            keeps.append(Keep(UNNAMED, checkpointable=False))
        requests.close(are_freed=True)

        self._ledger.storages.append(storages)
        self._ledger.kept.append({keep.local: storages[keep.local] for keep in keeps})
        for keep in keeps:
            heap.keep(index, keep.local, storages[keep.local], keep.checkpointable)
            self._schedule_release(index, node, keep)
        heap.drop(own)
        if (
            self._graph.op_of(index) == "checkpoint"
            and (keeps or any(CLOSURE in stage.freed for stage in cost.stages))
            and self._outlives_forward(node)
        ):
            self._open_checkpoints.add(index)
        self._release_due(index + 1)

    def _outlives_forward(self, node: Node) -> bool:
        """Whether a node's own history outlives forward. A result can be a passed-on operand."""
        own = {output.slot for output in node.outputs} - {each.slot for each in node.operands}
        return any(self._graph.slots[slot].released_at is None for slot in own if slot is not None)

    def _bind(
        self, index: int, node: Node, local: LocalStorage, unmatched: list[int], own: list[int]
    ) -> int | None:
        """The storage that a local of the measurement stands for, allocated if it is new."""
        allocation = Allocation(local.nbytes, index, local.shape, local.dtype)
        number = None
        if local.role in ("operand", "output"):
            values = node.operands if local.role == "operand" else node.outputs
            parts = values[local.position].storages
            number = parts[local.part] if local.part < len(parts) else None
            if local.role == "operand" or number is None:
                return number
        elif local.role == "recorded":
            number = local.position
        elif local.role == "internal":
            number = self._match(local, unmatched)
            if number is None:
                own.append(self._requests.claim(allocation))
                return own[-1]
        if (
            number is not None
            and self._graph.storages[number].maker == index
            and number not in self._ledger.sizes
        ):
            self._allocate_for_python(number, allocation)
        return number

    def _match(self, local: LocalStorage, unmatched: list[int]) -> int | None:
        """The recorded twin of a storage that a node saved for itself."""
        wanted = (local.nbytes, local.shape, local.dtype)
        candidates = [(n, self._graph.storages[n]) for n in unmatched]
        twins = [n for n, s in candidates if (s.nbytes, s.shape, s.dtype) == wanted] or [
            n for n, s in candidates if s.nbytes == local.nbytes
        ]
        if not twins:
            return None
        unmatched.remove(twins[0])
        return twins[0]

    def _allocate_recorded(self, number: int, index: int) -> None:
        storage = self._graph.storages[number]
        self._allocate_for_python(
            number, Allocation(storage.nbytes, index, storage.shape, storage.dtype)
        )

    def _allocate_for_python(self, number: int, allocation: Allocation) -> None:
        self._requests.claim(allocation, number)
        self._ledger.sizes[number] = allocation.nbytes
        self._ledger.held_by_python.add(number)
        released_at = self._graph.storages[number].released_at
        if released_at is not None:
            last_use = max([allocation.node, *self._users[number][-1:]])
            self._python_releases[max(released_at, last_use + 1)].append(number)

    def _schedule_release(self, index: int, node: Node, keep: Keep) -> None:
        """End a keep during forward, if the model drops the results whose history has it."""
        outputs = node.outputs if keep.outputs is None else [node.outputs[i] for i in keep.outputs]
        times = [self._graph.slots[o.slot].released_at for o in outputs if o.slot is not None]
        known = [time for time in times if time is not None]
        if times and len(known) == len(times):
            self._autograd_releases[max(*known, index + 1)].append((index, keep.local))

    def _release_due(self, time: int) -> None:
        numbers = self._python_releases.pop(time, [])
        self._ledger.held_by_python.difference_update(numbers)
        self._heap.drop(numbers)
        for index, local in self._autograd_releases.pop(time, ()):
            del self._ledger.kept[index][local]
            self._heap.end_keep(index, local)

    def _as_recorded(
        self, index: int, node: Node, keeps: list[Keep], storages: dict[int, int], cost: Cost
    ) -> list[Keep]:
        """The keeps of the model's own call. A second run can differ, if state has changed."""
        graph = self._graph
        # Fake kernels save other tensors than real ones, and TorchScript changes as it settles.
        if graph.on_meta or graph.op_of(index) == "script":
            return keeps
        recorded, kept = {*node.saved, *node.stashed}, {storages[keep.local] for keep in keeps}

        def is_surplus(keep: Keep) -> bool:
            allocation = self._heap.alive.get(number := storages[keep.local])
            is_certain = keep.checkpointable or number < len(graph.storages)
            return is_certain and number not in recorded and bool(allocation and allocation.nbytes)

        surplus = list(filter(is_surplus, keeps))
        missed = [
            number
            for number in sorted(recorded - kept)
            if graph.storages[number].kind == "activation" and graph.storages[number].nbytes
        ]
        if not (surplus or missed):
            return keeps
        operands = {number for value in node.operands for number in value.storages}
        if operands.issuperset([*missed, *(storages[keep.local] for keep in surplus)]):
            graph.note("kept_otherwise", op=graph.op_of(index), source=node.source)
        else:  # its own columns are wrong too
            self._ledger.doubts[index] = (
                "run alone, it kept other tensors than it kept in the model"
            )
        keeps = [keep for keep in keeps if keep not in surplus]
        for number in missed:
            if number not in self._ledger.sizes and graph.storages[number].maker == index:
                self._allocate_recorded(number, index)
            storages[local_for(number)] = number
            keeps.append(Keep(local_for(number)))
        return keeps

    def finish(self) -> None:
        graph = self._graph
        keepers: dict[int, dict[int, bool]] = collections.defaultdict(dict)
        for index, kept in enumerate(self._ledger.kept):
            for local, number in kept.items():
                keepers[number][index] = self._heap.keep_of(index, local)[2]
        leaves = {number for slot in graph.slots for number in slot.leaf_storages}
        for number in sorted(self._ledger.held_by_python):
            if graph.storages[number].owned_by_graph:
                self._hand_to_graph(number, keepers[number], number in leaves)
        self._ledger.held, self._ledger.keepers = dict(self._heap.alive), dict(keepers)

    def _hand_to_graph(self, number: int, keepers: dict[int, bool], is_leaf: bool) -> None:
        """Account for a storage that the recording could only see the graph as a whole holding."""
        self._ledger.held_by_python.remove(number)
        users = self._users[number]
        # A checkpoint holds its closure until its backward. Anything else stays to the end.
        is_cast = self._graph.op_of(self._heap.alive[number].node) == "autocast"
        closures = [index for index in users if index in self._open_checkpoints]
        if not (closures or keepers or is_leaf):
            # An argument that no call reads, such as positions. The earliest checkpoint ends last.
            maker = self._heap.alive[number].node
            closures = sorted(index for index in self._open_checkpoints if index > maker)[:1]
        for index in () if is_cast else closures:
            if index not in keepers and number not in self._graph.nodes[index].internal:
                keepers[index] = False
                self._ledger.kept[index][local_for(number)] = number
                self._heap.keep(index, local_for(number), number, False)
        if not keepers:
            keepers.update(dict.fromkeys(users or [self._heap.alive[number].node], False))
            return
        if not is_leaf:
            self._heap.drop([number])
