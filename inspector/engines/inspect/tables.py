"""The rows of a profile's three tables."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from inspector.engines.inspect.capture.recording import Recording
from inspector.results.graph import Graph, Origin
from inspector.results.holdings import held_by_module
from inspector.results.schema import ModuleRow, NodeRow, SavedRow
from inspector.results.trace import lineage
from inspector.simulation.costs import Cost
from inspector.simulation.ledger import Ledger


def node_rows(recording: Recording, costs: list[Cost], ledger: Ledger) -> list[NodeRow]:
    graph = recording.graph
    held: collections.Counter[int] = collections.Counter()
    for allocation in ledger.held.values():
        held[allocation.node] += allocation.nbytes
    codes = [job.snippet.code for job in recording.jobs]
    rows = []
    for index, (node, cost) in enumerate(zip(graph.nodes, costs, strict=True)):
        call = graph.calls[node.call]
        first = call.outputs[0].layout if call.outputs else None
        run, forgotten = cost.mem_run, cost.mem_fgt
        rows.append(
            NodeRow(
                node=graph.node_name(index),
                op=call.target.op,
                module=node.module,
                source=node.source,
                code=codes[node.call],
                shape=first.shape if first else None,
                dtype=first.dtype if first else None,
                mem_run=run,
                mem_fgt=forgotten,
                mem_saved=None if run is None or forgotten is None else run - forgotten,
                mem_held=held[index],
                overhead_fwd=cost.overhead_fwd,
                overhead_bwd=cost.overhead_bwd,
                time_fwd_ms=cost.time_fwd_ms,
                time_bwd_ms=cost.time_bwd_ms,
            )
        )
    return rows


def saved_rows(
    graph: Graph, nodes: list[NodeRow], ledger: Ledger, origins: Mapping[int, Origin]
) -> list[SavedRow]:
    rows = []
    for number, keepers in ledger.keepers.items():
        saved_by = tuple(nodes[index]["node"] for index in sorted(keepers))
        if allocation := ledger.held.get(number):
            maker = nodes[allocation.node]
            origin = origins.get(number) or Origin(maker["module"], maker["op"], maker["source"])
            row = SavedRow(
                bytes=allocation.nbytes,
                kind="activation",
                shape=allocation.shape,
                dtype=allocation.dtype,
                node=maker["node"],
                op=origin.op,
                module=origin.module,
                source=origin.source,
                saved_by=saved_by,
                name=None,
            )
        elif (storage := graph.storages[number]).kind != "activation":
            row = SavedRow(
                bytes=storage.nbytes,
                kind=storage.kind,
                shape=storage.shape,
                dtype=storage.dtype,
                node=None,
                op=None,
                module=None if storage.name is None else storage.name.rpartition(".")[0],
                source=None,
                saved_by=saved_by,
                name=storage.name,
            )
        else:
            continue
        if row["bytes"]:
            rows.append(row)
    return sorted(rows, key=lambda row: -row["bytes"])


def module_rows(
    graph: Graph,
    nodes: list[NodeRow],
    saved: list[SavedRow],
    ledger: Ledger,
    opened: set[str],
    timing: bool,
) -> list[ModuleRow]:
    """A row per module. `opened` are the sealed ones whose held bytes all have an origin."""
    held, closed = held_by_module(nodes, saved), graph.sealed_modules - opened
    members = collections.defaultdict(list)
    for node in nodes:
        for name in lineage(node["module"]):
            members[name].append(node)
    calls = collections.Counter(call.module for call in graph.module_calls)
    in_regions = {call.module for call in graph.module_calls if call.inside_region}
    freed = _freed_by_checkpoint(graph, ledger)
    rows = []
    for name, module_type in graph.module_types.items():
        own = members[name]
        # Inside a region, a module's work is part of a node that belongs to another module.
        unseen = not own and not calls[name] and not graph.sealed_modules.isdisjoint(lineage(name))
        timed = timing and bool(own or not (unseen or in_regions.intersection(lineage(name))))
        rows.append(
            ModuleRow(
                module=name,
                type=module_type,
                calls=None if unseen else calls[name],
                mem_held=held[name]
                if held[name] or not unseen or closed.isdisjoint(lineage(name))
                else None,
                mem_freed_by_checkpoint=freed.get(name),
                time_fwd_ms=_total([node["time_fwd_ms"] for node in own]) if timed else None,
                time_bwd_ms=_total([node["time_bwd_ms"] for node in own]) if timed else None,
            )
        )
    return rows


def _total(times: list[float | None]) -> float | None:
    return None if None in times else sum(time or 0.0 for time in times)


def _freed_by_checkpoint(graph: Graph, ledger: Ledger) -> dict[str, int]:
    """For each module that is called: what it alone keeps, less the inputs that it would keep."""
    calls = [call for call in graph.module_calls if not call.inside_region]
    around: list[set[str]] = [set() for _ in graph.nodes]
    for call in calls:
        for index in range(call.start, call.stop):
            around[index].add(call.module)

    saves_before = [0] * (len(graph.nodes) + 1)
    savers = {
        i for keepers in ledger.keepers.values() for i, droppable in keepers.items() if droppable
    }
    for index in range(len(graph.nodes)):
        saves_before[index + 1] = saves_before[index] + (index in savers)
    inputs: dict[str, set[int]] = {call.module: set() for call in calls}
    for call in calls:
        if saves_before[call.stop] > saves_before[call.start]:  # else there is nothing to recompute
            inputs[call.module].update(call.inputs)

    freed = {
        module: -sum(ledger.sizes.get(number, 0) for number in numbers if number not in ledger.held)
        for module, numbers in inputs.items()
    }
    for number, keepers in ledger.keepers.items():
        allocation = ledger.held.get(number)
        if allocation and number not in ledger.held_by_python and all(keepers.values()):
            for module in around[allocation.node].intersection(*(around[i] for i in keepers)):
                if number not in inputs[module]:
                    freed[module] += allocation.nbytes
    return freed
