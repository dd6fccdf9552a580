"""Where the values in a storage come from.

Equal or two-valued contents can be an accident of this batch and these weights: a model that is
new has layers of zeros and layers that are copies, and an example input is often all ones. A
finding must hold whatever the data, so its cause is looked for here.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from inspector.auditing.makeup import Makeup
from inspector.auditing.needs import Needs
from inspector.auditing.rig import Rig, unless_it_fails
from inspector.measure.costs import layout_bytes
from inspector.measurement import Measurement

_DEEPEST = 8  # how many calls back a copy or a mask is followed


class State(NamedTuple):
    """A storage as one node left it."""

    storage: int
    node: int | None  # None for what was there before the step


class Lineage:
    def __init__(self, measurement: Measurement, needs: Needs, device: torch.device) -> None:
        self._measurement, self._needs, self._device = measurement, needs, device
        self._graph = graph = measurement.recording.graph
        self._makeups: dict[tuple[int, int], Makeup | None] = {}
        self._latest = {n: State(n, s.maker) for n, s in enumerate(graph.storages)}
        self._operands: list[list[list[State]]] = []  # by node and operand
        self._numbers: dict[Hashable, int] = {}  # equal for equal calls on equal operands
        self._node_numbers: list[int] = []
        self._has_float_data: list[bool] = []  # by node: among all that leads to it
        for index in range(len(graph.nodes)):
            self._add(index)

    def _add(self, index: int) -> None:
        node = self._graph.nodes[index]
        states = [[self._latest[storage] for storage in value.storages] for value in node.operands]
        self._operands.append(states)
        key = (node.call, *(self._operand_key(index, i) for i in range(len(states))))
        self._node_numbers.append(self._numbers.setdefault(key, len(self._numbers)))
        self._has_float_data.append(any(self._is_from_data(s) for each in states for s in each))
        for operand, value in zip(
            self._graph.calls[node.call].operands, node.operands, strict=True
        ):
            for storage in value.storages if operand.written else ():
                self._latest[storage] = State(storage, index)

    def _is_from_data(self, state: State) -> bool:
        if state.node is None or state.node >= len(self._has_float_data):
            return _is_floating(self._graph.storages[state.storage].dtype)
        return self._has_float_data[state.node]

    def _operand_key(self, index: int, position: int) -> Hashable:
        offset = self._graph.nodes[index].operands[position].offset
        return offset, *map(self._number, self._operands[index][position])

    def _number(self, state: State) -> Hashable:
        block = self._block_of(state)
        if state.node is None or block is None or state.node >= len(self._node_numbers):
            return state
        return "made", self._node_numbers[state.node], block

    def _block_of(self, state: State) -> int | None:
        bound = {} if state.node is None else self._measurement.ledger.storages[state.node]
        return next((block for block, storage in bound.items() if storage == state.storage), None)

    def _makeup(self, state: State) -> Makeup | None:
        """None if the call cannot be run on other operands."""
        block = self._block_of(state)
        if state.node is None or block is None:
            return None
        job = self._measurement.recording.jobs[self._graph.nodes[state.node].call]
        cost = self._measurement.costs[state.node]
        if (id(cost), block) not in self._makeups:
            self._makeups[id(cost), block] = None
            if not (job.measured or cost.failure):
                with unless_it_fails():
                    self._makeups[id(cost), block] = Makeup(Rig(job, cost, self._device), block)
        return self._makeups[id(cost), block]

    def origin(self, storage: int) -> Hashable:
        """Two storages with equal bytes and equal origins are equal for any data."""
        return self._origin(self._latest[storage], _DEEPEST)

    def _origin(self, state: State, depth: int) -> Hashable:
        makeup = self._makeup(state) if depth else None
        if makeup is None or state.node is None:
            return self._number(state)
        node = self._graph.nodes[state.node]
        if makeup.copy_of is None:
            read = (self._operand_key(state.node, position) for position in makeup.reads)
            return "computed", node.call, self._block_of(state), *read
        source = self._operands[state.node][makeup.copy_of][0]
        layout = self._graph.calls[node.call].operands[makeup.copy_of].layout
        original = self._origin(source, depth - 1)
        if (
            makeup.keeps_order
            and layout_bytes(layout) == self._graph.storages[source.storage].nbytes
        ):
            return original
        return "part", original, node.operands[makeup.copy_of].offset, layout.shape, layout.order

    def is_mask(self, storage: int) -> bool:
        """Whether a storage that has two values now has two for any data."""
        state = self._latest[storage]
        if state.node is None:
            return False
        if not _is_floating(self._graph.storages[storage].dtype):
            return self.boolean_source(storage) is not None  # else labels or indices
        return self._is_mask(state, _DEEPEST)

    def _is_mask(self, state: State, depth: int) -> bool:
        if self._graph.storages[state.storage].dtype == "bool" or not self._is_from_data(state):
            return True
        if state.node is None or not depth:
            return False
        if (makeup := self._makeup(state)) is None:
            cost = self._measurement.costs[state.node]
            return self._needs.is_live_mask(cost, self._block_of(state))
        operands = (each for states in self._operands[state.node] for each in states)
        return makeup.is_mask or all(self._is_mask(each, depth - 1) for each in operands)

    def boolean_source(self, storage: int) -> int | None:
        """The boolean tensor that a chain of calls with one operand each has made it from."""
        state = self._latest[storage]
        for _ in range(_DEEPEST):
            operands = [] if state.node is None else self._operands[state.node]
            if len(operands) != 1 or len(operands[0]) != 1:
                return None
            state = operands[0][0]
            if self._graph.storages[state.storage].dtype == "bool":
                return state.storage
        return None


def _is_floating(dtype: str | None) -> bool:
    return dtype is None or "float" in dtype or "complex" in dtype
