"""What makes an older file look like one of today, so that no other code has to tell them apart.

A migration turns one version's JSON, not yet checked, into the next. After the check, `complete`
works out the fields that the schema marks as `Derived`, if the file lacks them.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable
from typing import Any

from inspector.results import schema
from inspector.results.graph import unknown_arguments
from inspector.results.sizes import allocated_size
from inspector.results.trace import TraceBuilder

Json = dict[str, Any]


def _profile_1(data: Json) -> None:
    data["graph"] = None


def _profile_2(data: Json) -> None:
    """Version 2 counts time in places, each with the bytes alive and the scratch space on top.

    Each place becomes a stage, whose actions rise as high and end at the next place's level.
    """
    if not (graph := data["graph"]):
        return
    nodes, storages = graph["nodes"], graph["storages"]
    graph["rounds_scratch"] = False
    rest_kind = "temporary" if "gradients" in graph else schema.UNSORTED
    places: list[Any] = []
    for phase, order in (("forward", range(len(nodes))), ("backward", graph["backward_order"])):
        for node in nodes:
            node[phase] = []
        places += [(i, phase, *level) for i in order for level in nodes[i][f"{phase}_levels"]]
    _add_dtypes(data)
    births, endings, named = _lifetimes(graph, [place[:2] for place in places])

    def allocate(nbytes: int, node: int, kind: str) -> tuple[schema.Action, schema.Action]:
        storages.append(_storage(kind, nbytes, node))
        return ("allocate", len(storages) - 1), ("drop", len(storages) - 1)

    levels = [*(place[2] for place in places), graph["left_bytes"]]
    rests = [0, *(max(level - size, 0) for level, size in zip(levels[1:], named[1:], strict=True))]
    ending_of_rest: list[schema.Action] = []
    for place, (index, phase, _, scratch) in enumerate(places):
        stage: list[schema.Action] = [("allocate", number) for number in births[0] if not place]
        nodes[index][phase].append(stage)
        born = births[place + 1]
        late: list[schema.Action] = []
        size = sum(allocated_size(storages[number], graph) for number in born)
        (stage if size <= scratch else late).extend(("allocate", number) for number in born)
        if scratch := scratch if late else scratch - size:
            stage += allocate(scratch, index, "temporary" if phase == "forward" else rest_kind)
        for number, action in endings[place + 1]:
            (late if number in born else stage).append(action)
        if rests[place + 1] != rests[place]:
            stage += ending_of_rest
            rest = allocate(rests[place + 1], index, rest_kind) if rests[place + 1] else ()
            late, ending_of_rest = [*late, *rest[:1]], list(rest[1:])
        stage += late


def _lifetimes(graph: Json, places: list[Any]) -> tuple[Any, Any, list[int]]:
    """By place: what is new, what ends, and the bytes alive in storages that the file lists."""
    storages, end = graph["storages"], len(places)
    for each in graph.get("gradients", ()):
        leaf = None if each["leaf"] is None else storages[each["leaf"]]
        storage = _storage("gradient" if leaf else "activation_gradient", 0, 0) | each
        storages.append(storage | {"name": leaf and leaf["name"], "dropped": each["freed"]})
    ends = [[(each["dropped"], ("drop", number))] for number, each in enumerate(storages)]
    first_places = {place: number for number, place in reversed(list(enumerate(places)))}
    graph["keeps"] = []
    for index, node in enumerate(graph["nodes"]):
        for number, until, is_droppable in node["keeps"]:
            if until is None and storages[number]["shape"] is None:
                # Only the levels say when bytes without a tensor go, so the rest takes them over.
                until = first_places.get((index, "backward"), end) + 1
            ends[number].append((until, ("release", len(graph["keeps"]))))
            graph["keeps"].append((index, number, is_droppable))
    births, endings = collections.defaultdict(list), collections.defaultdict(list)
    changes = [0] * (end + 2)
    for number, (storage, own) in enumerate(zip(storages, ends, strict=True)):
        for until, action in own:
            endings[until].append((number, action))
        if (born := storage["born"]) is not None:
            births[born].append(number)
            changes[born] += allocated_size(storage, graph)
            death = max(end + 1 if until is None else until for until, _ in own)
            changes[death] -= allocated_size(storage, graph)
    return births, endings, list(itertools.accumulate(changes[:-1]))


def _storage(kind: str, nbytes: int, maker: int) -> Json:
    unknown = dict.fromkeys(("name", "shape", "dtype"))
    return {"kind": kind, "bytes": nbytes, "maker": maker, "trained": False, **unknown}


def _add_dtypes(data: Json) -> None:
    graph = data["graph"]
    saved = {(row["node"], str(row["shape"])): row["dtype"] for row in data["saved"]}
    for storage in graph["storages"]:
        maker = None if storage["maker"] is None else data["nodes"][storage["maker"]]["node"]
        storage["dtype"] = saved.get((maker, str(storage["shape"])))
    for node, side in itertools.product(graph["nodes"], ("operands", "outputs")):
        for (numbers, _), tensor in zip(
            node[side], graph["calls"][node["call"]][side], strict=True
        ):
            for number in numbers[:1]:
                graph["storages"][number]["dtype"] = tensor["dtype"]


def _run_1(data: Json) -> None:
    """Version 1 has a row for each tensor and for each time, where version 2 has the trace."""
    tensors, rows = data.pop("tensors"), data.pop("events")
    device = data["environment"]["device"]
    builder = TraceBuilder([row | {"device": device, "call": None} for row in tensors])
    events = {row["allocated_at"]: (number, False) for number, row in enumerate(tensors)}
    events |= {row["freed_at"]: (number, True) for number, row in enumerate(tensors)}
    for time, where in enumerate(rows[1:], 1):
        builder.enter(where, where)
        builder.add(*events[time])
    data.update(trace=builder.record, module_types={})


def _plan_1(data: Json) -> None:
    data.update(accumulate=1, ranks=1, uniform=False, chunk=None, host_bytes=0)
    for choice in data["choices"]:
        choice.update(offload=False, layers=None, inside=None)


def complete(document: Any) -> None:
    if document["format"] == schema.FORMAT:
        complete_profile(document)
    elif document["format"] == schema.RUN_FORMAT:
        complete_run(document)
    elif document["format"] == schema.AUDIT_FORMAT:
        complete_audit(document)


def complete_profile(document: schema.ProfileDocument) -> None:
    for call in document["graph"]["module_calls"] if document["graph"] else ():
        call["arguments"] = call["arguments"] or unknown_arguments(call["inputs"])
        if call["draws_in_python"] is None:
            call["draws_in_python"] = "random generator" in (call["obstacle"] or "")


def complete_run(document: schema.RunDocument) -> None:
    if (failure := document["out_of_memory"]) and failure["event"] is None:
        failure["event"] = len(document["trace"]["events"])
    for leak in document["leaks"]:
        if leak["holder_kind"] is None:
            leak["holder_kind"], leak["variable"] = _holder_in(leak["held_by"])
        leak["device"] = leak["device"] or str(document["environment"].get("device"))


def _holder_in(held_by: str) -> tuple[schema.HolderKind, str | None]:
    """The kind and the variable of a leak's holder, which older files have only as words."""
    variable = held_by.removeprefix("the graph kept by ")
    if variable.startswith("`"):
        return "variable" if variable == held_by else "graph", variable
    return "cycle" if held_by == "a reference cycle" else "unknown", None


def complete_audit(document: schema.AuditDocument) -> None:
    if document["functions"] is None:
        advice = " ".join(row["advice"] for row in document["findings"])
        document["functions"] = sorted(set(re.findall(r"inspector\.remedies\.(\w+)\(", advice)))


# By format and by the version that it reads.
MIGRATIONS: dict[tuple[str, int], Callable[[Json], None]] = {
    (schema.FORMAT, 1): _profile_1,
    (schema.FORMAT, 2): _profile_2,
    (schema.RUN_FORMAT, 1): _run_1,
    (schema.PLAN_FORMAT, 1): _plan_1,
}
