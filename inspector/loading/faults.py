"""Figures in a file that no measurement gives: impossible ones, and those that contradict others.

Each function has the first such fault of a document as a phrase, or None.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from inspector.results import schema
from inspector.results.holdings import held_by_module
from inspector.results.trace import CATEGORIES, Trace

_KINDS = (*get_args(schema.Category), *schema.RESIDENT_KINDS, schema.UNSORTED)
_TIMES = ("time_fwd_ms", "time_bwd_ms")
_MAX_FIGURE = 2**60  # so that sums stay within 64 bits


def fault_of_profile(document: schema.ProfileDocument) -> str | None:
    return next(filter(None, _profile_faults(document)), None)


def _profile_faults(document: schema.ProfileDocument) -> Iterator[str | None]:
    """Each check may rely on those before it."""
    nodes, held = document["nodes"], document["held_bytes"]
    # The process meter's readings are noisy, and any call may free more than it allocates.
    is_exact = document["meter"] != "process"
    overheads = ("overhead_fwd", "overhead_bwd") if is_exact else ()
    yield _impossible("nodes", nodes, "mem_held", *overheads, *_TIMES)
    yield _impossible("saved", document["saved"], "bytes")
    yield _impossible("modules", document["modules"], "calls", "mem_held", *_TIMES)
    yield _impossible("", [document], "held_bytes", "peak_bytes", "resident_bytes")
    if document["verification"] and is_exact:
        yield _impossible("verification", [document["verification"]], "peak_bytes")
    if sum(node["mem_held"] for node in nodes) != held:
        yield "its nodes do not add up to held_bytes"
    if document["peak_bytes"] < held:
        yield "its peak_bytes is less than its held_bytes"
    for node in nodes:
        run, forgotten = node["mem_run"], node["mem_fgt"]
        if run is not None and forgotten is not None and node["mem_saved"] != run - forgotten:
            yield f"the mem_saved of {node['node']} is not its mem_run less its mem_fgt"
    names = {node["node"] for node in nodes}
    if not all({row["node"], *row["saved_by"]} - {None} <= names for row in document["saved"]):
        yield "its saved tensors name nodes that it does not have"
    yield from _table_faults(document)
    if graph := document["graph"]:
        yield _impossible("graph.storages", graph["storages"], "bytes")
        yield _impossible("graph.module_calls", graph["module_calls"], "buffer_bytes")
        for number, call in enumerate(graph["calls"]):
            place = f"graph.calls.{number}.kernels"
            yield _impossible(f"{place}.products", _products(call), "ms", "other_bytes")
            yield _impossible(place, filter(None, [call["kernels"]]), "count", "extra_bytes")
        if not _is_whole(graph, len(nodes)):
            yield "its graph does not match its nodes"
        yield from _step_faults(document, graph)


def _impossible(table: str, rows: Iterable[Mapping[str, Any]], *names: str) -> str | None:
    for number, row in enumerate(rows):
        for name in names:
            if (value := row[name]) is not None and not 0 <= value < _MAX_FIGURE:
                place = f"{table}.{number}.{name}" if table else name
                problem = "is not a number" if math.isnan(value) else "is too large"
                return f"{place} is {value}, which {'is negative' if value < 0 else problem}"
    return None


def _products(call: schema.CallRecord) -> list[schema.ProductRecord]:
    return call["kernels"]["products"] if call["kernels"] else []


def _table_faults(document: schema.ProfileDocument) -> Iterator[str]:
    saved: collections.Counter[str | None] = collections.Counter()
    for tensor in document["saved"]:
        saved[tensor["node"]] += tensor["bytes"]
    for node in document["nodes"]:
        if saved[node["node"]] > node["mem_held"]:
            yield f"the saved tensors of {node['node']} are more than its mem_held"
    held = held_by_module(document["nodes"], document["saved"])
    for row in document["modules"]:
        if row["mem_held"] not in (None, held[row["module"]]):
            yield f"the mem_held of the module {row['module']!r} is not that of its nodes"


def _step_faults(document: schema.ProfileDocument, graph: schema.GraphRecord) -> Iterator[str]:
    from inspector.simulation.step import Simulation

    modules = {row["module"] for row in document["modules"]}
    if not all(call["module"] in modules for call in graph["module_calls"]):
        yield "its graph calls a module that it does not have"
    if (
        sum(storage["bytes"] for storage in graph["storages"]) >= _MAX_FIGURE
        or graph["granule_bytes"] > 2**32
    ):
        yield "its graph's storages are too large"
    step = Simulation(document)
    if any(step.death[number] <= born for number, born in step.born.items()):
        yield "its graph frees a storage before it is allocated"
    figures = {
        "peak_bytes": int(step.levels.max()),
        "resident_bytes": sum(
            s["bytes"] for s in step.storages if s["kind"] in schema.RESIDENT_KINDS
        ),
    }
    for name, value in figures.items():
        if (stated := document.get(name)) != value:
            yield f"its {name} is {stated:,}, but its graph gives {value:,}"


def _is_whole(graph: schema.GraphRecord, count: int) -> bool:
    calls, nodes = graph["calls"], graph["nodes"]
    values = [value for node in nodes for value in (*node["operands"], *node["outputs"])]
    used = [number for numbers, _ in values for number in numbers]
    used += graph["loss"][0]
    used += (number for _, number, _ in graph["keeps"])
    used += (n for call in graph["module_calls"] for n in (*call["inputs"], *call["outputs"]))
    given = (call["arguments"] for call in graph["module_calls"])
    used += (number for each in given for number in (*each["positional"], *each["movable"]))
    indices = [*graph["backward_order"], *(storage["maker"] or 0 for storage in graph["storages"])]
    indices += (index for index, _, _ in graph["keeps"])
    actions = [a for node in nodes for stage in node["forward"] + node["backward"] for a in stage]
    made = [number for number, each in enumerate(graph["storages"]) if each["maker"] is not None]
    used += (number for verb, number in actions if verb == "drop")
    return (
        len(nodes) == count > max(indices, default=0)
        and all(node["call"] < len(calls) for node in nodes)
        and all(len(n["operands"]) == len(calls[n["call"]]["operands"]) for n in nodes)
        and all(len(n["outputs"]) == len(calls[n["call"]]["outputs"]) for n in nodes)
        and all(0 <= n < len(call["operands"]) for call in calls for n in call["written"])
        and all((p["output"] or 0) < max(len(c["outputs"]), 1) for c in calls for p in _products(c))
        and all(
            _is_argument([c["arguments"], *c["keywords"].values()], len(c["operands"]))
            for c in calls
        )
        and all(node["forward"] for node in nodes)
        and sorted(graph["backward_order"]) == [i for i, n in enumerate(nodes) if n["backward"]]
        and sorted(number for verb, number in actions if verb == "allocate") == made
        and all(number < len(graph["keeps"]) for verb, number in actions if verb == "release")
        and all(storage["kind"] in _KINDS for storage in graph["storages"])
        and max(used, default=-1) < len(graph["storages"])
        and all(call["start"] <= call["stop"] <= count for call in graph["module_calls"])
    )


def _is_argument(value: Any, operands: int) -> bool:
    if isinstance(value, dict):
        if type(number := value.get("tensor")) is int and len(value) == 1:
            return 0 <= number < operands
        value = list(value.values())
    if isinstance(value, list):
        return all(_is_argument(each, operands) for each in value)
    return not isinstance(value, float) or math.isfinite(value)


def fault_of_plan(document: schema.PlanDocument) -> str | None:
    choices: list[Any] = [*document["choices"], *filter(None, [document["chunk"]])]
    head = document["chunk"]
    is_known = not head or head["module"] in (*document["module_types"], *document["weight_shapes"])
    if not is_known or not all(
        c["module"] in document["module_types"] for c in document["choices"]
    ):
        return "it chooses a module that its model does not have"
    if document["needed_bytes"] > document["budget_bytes"]:
        return "its needed_bytes is more than its budget_bytes"
    return _impossible("", [document], "unplanned_time_ms", "extra_time_ms") or _impossible(
        "choices", choices, "extra_time_ms"
    )


def fault_of_audit(document: schema.AuditDocument) -> str | None:
    return _impossible("findings", document["findings"], "bytes")


def fault_of_run(document: schema.RunDocument) -> str | None:
    devices: list[schema.DeviceFigures] = [document, *document["other_devices"]]
    if fault := next(filter(None, map(_fault_of_device, devices)), None):
        return fault
    failure = document["out_of_memory"]
    if failure and failure["event"] > len(document["trace"]["events"]):
        return "it runs out of memory after the end of its trace"
    return None


def _fault_of_device(document: schema.DeviceFigures) -> str | None:
    record = document["trace"]
    if fault := _impossible("trace.storages", record["storages"], "bytes"):
        return fault
    spans = [event.span for event in record["events"]]
    spans += (storage["call"] for storage in record["storages"] if storage["call"] is not None)
    links = record["links"]
    spans += (span for link in links for span in (link.span, link.forward or 0))
    if (
        any(event.storage >= len(record["storages"]) for event in record["events"])
        or any(number >= len(record["storages"]) for link in links for number in link.reads)
        or max(spans, default=-1) >= len(record["spans"])
        or any(
            n <= span.parent for n, span in enumerate(record["spans"]) if span.parent is not None
        )
    ):
        return "its trace refers to storages or spans that it does not have"
    trace = Trace(record)
    # A file lacks the categories that came after it.
    stored = {**document, "at_peak": dict.fromkeys(CATEGORIES, 0) | document["at_peak"]}
    if not trace.totals().items() <= stored.items():
        return "its tensors do not add up to its totals"
    if any(map(operator.gt, trace.allocated_at, trace.freed_at)):
        return "its trace frees a storage before it is allocated"
    return None
