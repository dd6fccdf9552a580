"""The graph as a profile stores it, for the readers that need more than the tables."""

from __future__ import annotations

from collections.abc import Mapping

from inspector.engines.inspect.capture.recording import Recording
from inspector.engines.inspect.capture.repeatable import DRAWS_IN_PYTHON
from inspector.results.graph import Graph, Origin, unknown_arguments
from inspector.results.schema import (
    GraphRecord,
    ModuleCallRecord,
    NodeRecord,
    StorageRecord,
)
from inspector.runtime.meters.allocator_settings import allocator_record
from inspector.runtime.meters.base import Meter
from inspector.simulation.costs import Cost
from inspector.simulation.ledger import Ledger


def graph_record(
    recording: Recording,
    costs: list[Cost],
    ledger: Ledger,
    origins: Mapping[int, Origin],
    meter: Meter,
) -> GraphRecord:
    graph = recording.graph
    for node, cost in zip(graph.nodes, costs, strict=True):
        recording.jobs[node.call].record["kernels"] = cost.kernels
    record = GraphRecord(
        calls=[job.record for job in recording.jobs],
        nodes=[
            NodeRecord(
                call=node.call,
                operands=[(value.storages, value.slot) for value in node.operands],
                outputs=[(value.storages, value.slot) for value in node.outputs],
                forward=ledger.forward[index],
                backward=ledger.backward.get(index, []),
            )
            for index, node in enumerate(graph.nodes)
        ],
        storages=_storages(graph, ledger),
        keeps=ledger.heap.keeps,
        module_calls=[
            ModuleCallRecord(
                module=call.module,
                start=call.start,
                stop=call.stop,
                inputs=call.inputs,
                outputs=call.outputs,
                buffer_bytes=sum(map(meter.block_size, call.buffer_sizes)),
                obstacle=call.obstacle,
                draws_in_python=call.obstacle is DRAWS_IN_PYTHON,
                arguments=call.arguments or unknown_arguments(call.inputs),
            )
            for call in graph.module_calls
            if not call.inside_region
        ],
        backward_order=list(ledger.backward),
        loss=(graph.loss.storages, graph.loss.slot),
        granule_bytes=meter.block_size(1),
        rounds_scratch=meter.device.type == "cuda",
    )
    for number, origin in origins.items():
        record["storages"][number]["origin"] = (origin.module, origin.op, origin.source)
    if meter.device.type == "cuda":
        record["allocator"] = allocator_record(meter.device)
    return record


def _storages(graph: Graph, ledger: Ledger) -> list[StorageRecord]:
    allocations = ledger.heap.allocations
    trained = {number for slot in graph.slots for number in slot.leaf_storages}
    records = []
    for number in range(max(len(graph.storages), max(allocations, default=0) + 1)):
        made = allocations.get(number)
        source = made or graph.storages[number]
        named = made.leaf if made and made.leaf is not None else number
        seen = graph.storages[named] if named < len(graph.storages) else None
        kind = "attribute" if not made and seen and seen.is_attribute else source.kind
        records.append(
            StorageRecord(
                kind=kind,
                name=seen.name if seen else None,
                shape=source.shape,
                dtype=source.dtype,
                bytes=source.nbytes,
                trained=kind == "parameter" and number in trained,
                maker=made.node if made else None,
            )
        )
    return records
