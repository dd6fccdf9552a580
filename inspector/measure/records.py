"""The graph as a profile stores it, for the readers that need more than the tables."""

from __future__ import annotations

from inspector.capture.recording import Recording
from inspector.measure.ledger import Ledger
from inspector.schema import GraphRecord, ModuleCallRecord, NodeRecord, StorageRecord


def graph_record(recording: Recording, ledger: Ledger) -> GraphRecord:
    graph = recording.graph
    trained = {number for slot in graph.slots for number in slot.leaf_storages}
    return GraphRecord(
        calls=[job.record for job in recording.jobs],
        nodes=[
            NodeRecord(
                call=node.call,
                operands=[(value.storages, value.slot) for value in node.operands],
                outputs=[(value.storages, value.slot) for value in node.outputs],
                forward_levels=ledger.forward_levels[index],
                backward_levels=ledger.backward_levels.get(index, []),
            )
            for index, node in enumerate(graph.nodes)
        ],
        storages=[
            StorageRecord(
                kind=storage.kind,
                bytes=ledger.sizes.get(number, storage.nbytes),
                trained=storage.kind == "parameter" and number in trained,
            )
            for number, storage in enumerate(graph.storages)
        ],
        module_calls=[
            ModuleCallRecord(module=call.module, start=call.start, stop=call.stop)
            for call in graph.module_calls
            if not call.inside_region
        ],
        loss=(graph.loss.storages, graph.loss.slot),
        left_bytes=max(ledger.left_bytes, 0),
    )
