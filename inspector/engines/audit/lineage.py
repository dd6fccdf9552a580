"""Where the values in a storage come from.

Equal or two-valued contents can be an accident of this batch and these weights: a model that is
new has layers of zeros and layers that are copies, and an example input is often all ones. A
finding must hold whatever the data, so its cause is looked for here.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch

from inspector.engines.audit.listener import AuditListener
from inspector.engines.audit.probe import StorageProbe
from inspector.engines.audit.routes import GradientRoutes
from inspector.engines.audit.saved_values import MANY
from inspector.engines.inspect.measurement import Measurement
from inspector.simulation.costs import layout_bytes

_DEEPEST = 8  # how many calls back a copy or a mask is followed


class StorageState(NamedTuple):
    """A storage as one node left it."""

    storage: int
    node: int | None  # None for what was there before the step


class Lineage:
    def __init__(self, measurement: Measurement, listener: AuditListener) -> None:
        self._measurement, self._listener = measurement, listener
        self._graph = graph = measurement.recording.graph
        self._probes: dict[tuple[int, int], StorageProbe] = {}
        self._latest = {n: StorageState(n, s.maker) for n, s in enumerate(graph.storages)}
        self._operands: list[list[list[StorageState]]] = []  # by node and operand
        self._numbers: dict[Hashable, int] = {}  # equal for equal calls on equal operands
        self._node_numbers: list[int] = []
        self._routes = GradientRoutes(graph)
        self._slots: dict[StorageState, int | None] = {}  # of those that the model had in hand
        self.unchecked: dict[int, str] = {}  # by node
        self._count = functools.cache(self._count_values)
        self._is_data_free = functools.cache(self._reads_no_data)
        for index in range(len(graph.nodes)):
            self._add(index)

    def _add(self, index: int) -> None:
        node = self._graph.nodes[index]
        states = [[self._latest[storage] for storage in value.storages] for value in node.operands]
        self._operands.append(states)
        for value, each in zip(node.operands, states, strict=True):
            for state in each:
                if state.node is None and value.slot is not None:
                    self._slots.setdefault(state, value.slot)
        operands = (self._operand_key(index, position) for position in range(len(states)))
        key = index if self._is_random(index) else (node.call, *operands)
        self._node_numbers.append(self._numbers.setdefault(key, len(self._numbers)))
        for operand, value in zip(
            self._graph.calls[node.call].operands, node.operands, strict=True
        ):
            for storage in value.storages if operand.written else ():
                self._latest[storage] = StorageState(storage, index)
        for value in node.outputs:
            for storage in value.storages:
                self._slots.setdefault(self._latest[storage], value.slot)

    def _is_random(self, index: int) -> bool:
        call = self._graph.calls[self._graph.nodes[index].call]
        has_generator = any(name == "generator" and text != "None" for name, text in call.keywords)
        return has_generator or index in self._listener.random_nodes

    def _operand_key(self, index: int, position: int) -> Hashable:
        offset = self._graph.nodes[index].operands[position].offset
        return offset, *map(self._number, self._operands[index][position])

    def _number(self, state: StorageState) -> Hashable:
        local = self._local_of(state)
        if state.node is None or local is None or state.node >= len(self._node_numbers):
            return state
        return "made", self._node_numbers[state.node], local

    def _local_of(self, state: StorageState) -> int | None:
        bound = {} if state.node is None else self._measurement.ledger.storages[state.node]
        return next((local for local, storage in bound.items() if storage == state.storage), None)

    def _probe(self, state: StorageState) -> StorageProbe | None:
        """The probe of the call that left this state, if it can run on other operands."""
        local = self._local_of(state)
        if state.node is None or local is None:
            return None
        job = self._measurement.recording.jobs[self._graph.nodes[state.node].call]
        cost = self._measurement.costs[state.node]
        if job.measured or cost.failure:
            return None
        if (id(cost), local) not in self._probes:
            self._probes[id(cost), local] = StorageProbe(self._listener.runner(job, cost), local)
        probe = self._probes[id(cost), local]
        if probe.obstacle:
            self.unchecked[state.node] = probe.obstacle
        return None if probe.obstacle else probe

    def _read_states(self, state: StorageState) -> list[StorageState] | None:
        if (probe := self._probe(state)) is None or state.node is None:
            return None
        return [each for position in probe.reads for each in self._operands[state.node][position]]

    def origin(self, storage: int) -> Hashable:
        """A key for where the values come from. With equal bytes, it proves two storages equal."""
        return self._origin(self._latest[storage], _DEEPEST)[0]

    def _origin(self, state: StorageState, depth: int) -> tuple[Hashable, str | None]:
        """A state's origin, and a dtype that holds its values exactly."""
        dtype = self._graph.storages[state.storage].dtype
        probe = self._probe(state) if depth else None
        if probe is None or state.node is None:
            return self._number(state), dtype
        node = self._graph.nodes[state.node]
        if probe.original is None:
            if self._is_random(state.node):
                return state, dtype
            read = (self._operand_key(state.node, position) for position in probe.reads)
            return ("computed", node.call, self._local_of(state), *read), dtype
        position, keeps_order = probe.original
        source = self._operands[state.node][position][0]
        layout = self._graph.calls[node.call].operands[position].layout
        original, exact = self._origin(source, depth - 1)
        if not _holds(dtype, exact):  # that it changed no value would be an accident
            original, exact = ("rounded", original, dtype), dtype
        if keeps_order and layout_bytes(layout) == self._graph.storages[source.storage].nbytes:
            return original, exact
        return ("part", original, node.operands[position].offset, layout.shape, layout.order), exact

    def route(self, storage: int) -> Hashable:
        """A key for the way that a storage's gradient goes, or None if it has no gradient."""
        state = self._latest[storage]
        for _ in range(_DEEPEST):
            if state.node is None or self._slots.get(state, 0) is None:
                break
            operands, probe = self._graph.nodes[state.node].operands, self._probe(state)
            if probe is None or probe.original is None:
                if state in self._slots:
                    break
                read = probe.reads if probe else range(len(operands))
                return tuple(self._routes.of(operands[position].slot) for position in read)
            route = self._routes.of(operands[probe.original[0]].slot)
            state = self._operands[state.node][probe.original[0]][0]
            if route != self._routes.of(self._slots.get(state)):
                return route
        return self._routes.of(self._slots.get(state))

    def is_mask(self, storage: int) -> bool:
        """Whether a storage that has two values now has two for any data."""
        state = self._latest[storage]
        if state.node is None:
            return False
        # Labels and indices may have two values as well, but are no masks.
        is_integer = "int" in (self._graph.storages[storage].dtype or "")
        is_one_hot = self._graph.op_of(state.node) == "one_hot"
        if is_integer and not is_one_hot and self.boolean_source(storage) is None:
            return False
        return self._count(state, _DEEPEST) < MANY or self._is_data_free(state, _DEEPEST)

    def _count_values(self, state: StorageState, depth: int) -> int:
        if self._graph.storages[state.storage].dtype == "bool":
            return 2
        if state.node is None or not depth:
            return MANY
        if (probe := self._probe(state)) is None:
            cost = self._measurement.costs[state.node]
            return 2 if self._listener.is_live_mask(cost, self._local_of(state)) else MANY
        if (count := probe.count_values({})) < MANY:
            return count
        counts = {
            # An input of integers that are all 0 or 1 is taken for a mask.
            position: 2
            if each.node is None and probe.is_binary(position)
            else self._count(each, depth - 1)
            for position, states in enumerate(self._operands[state.node])
            for each in states[:1]
        }
        return probe.count_values({i: count for i, count in counts.items() if count < MANY})

    def _reads_no_data(self, state: StorageState, depth: int) -> bool:
        """Whether it is made of constants and random draws alone."""
        read = self._read_states(state) if depth else None
        return read is not None and all(self._is_data_free(each, depth - 1) for each in read)

    def boolean_source(self, storage: int) -> int | None:
        """The one boolean tensor that a chain of calls has made it from."""
        state = self._latest[storage]
        for _ in range(_DEEPEST):
            read = self._read_states(state)
            if read is None or len(read) != 1:
                return None
            state = read[0]
            if self._graph.storages[state.storage].dtype == "bool":
                return state.storage
        return None


def _holds(wide: str | None, narrow: str | None) -> bool:
    """Whether one type has all values of another."""
    if narrow in (wide, "bool"):
        return True
    if not (wide and narrow and "float" in wide and "float" in narrow):
        return False
    outer, inner = (torch.finfo(getattr(torch, name)) for name in (wide, narrow))
    return outer.eps <= inner.eps and outer.max >= inner.max
