"""Which nodes write to a storage in place, and so make a copy or a shared tensor mean otherwise."""

from __future__ import annotations

import collections

from inspector.results.graph import Graph, TensorLayout, Value
from inspector.simulation.costs import layout_bytes


class Writes:
    def __init__(self, graph: Graph) -> None:
        self._writers: dict[int, list[int]] = collections.defaultdict(list)  # nodes, by storage
        self._first_part: dict[int, int] = {}  # the node that first takes a view of a part
        self._strided: set[int] = set()  # a view of it is used to reach beyond that view
        for index, node in enumerate(graph.nodes):
            call = graph.calls[node.call]
            for operand, value in zip(call.operands, node.operands, strict=True):
                for storage in value.storages if operand.written else ():
                    self._writers[storage].append(index)
                if call.target.op == "as_strided" and _is_part(graph, value, operand.layout):
                    self._strided.update(value.storages)
            for output, value in zip(call.outputs, node.outputs, strict=True):
                if _is_part(graph, value, output.layout):
                    self._first_part.setdefault(value.storages[0], index)

    def to(self, storage: int) -> list[int]:
        return self._writers.get(storage, [])

    def views_can_be_cloned(self, storage: int) -> bool:
        """Whether clones can replace the views. A clone shares no later write with its base."""
        since = self._first_part.get(storage, 0)
        return storage not in self._strided and all(index < since for index in self.to(storage))


def _is_part(graph: Graph, value: Value, layout: TensorLayout) -> bool:
    sizes = [graph.storages[storage].nbytes for storage in value.storages]
    return len(sizes) == 1 and layout_bytes(layout) < sizes[0]
