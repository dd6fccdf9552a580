"""What a comparison needs of a profile or of a run."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple

from inspector.results import profile, run
from inspector.results.holdings import held_tensors
from inspector.results.provenance import is_from_snapshot
from inspector.results.result import document_of
from inspector.results.schema import ProfileDocument, RunDocument, SavedRow, Shape
from inspector.results.trace import Trace, lineage

_WRAPPED = "_orig_mod"


class Module(NamedTuple):
    name: str
    type: str
    held: int | None
    shape: Shape | None  # of its last result

    @property
    def look(self) -> Hashable:
        """What tells layers of one class apart."""
        return self[1:]


class Side(NamedTuple):
    document: ProfileDocument | RunDocument
    trace: Trace | None
    held: list[SavedRow]
    modules: list[Module]
    rename: Callable[[str], str] = str  # from a name in the trace to that in the rest

    @property
    def wrapped(self) -> set[str]:
        """The modules that `torch.compile` has put inside a wrapper."""
        return {each.name for each in self.modules if each.name.rpartition(".")[2] == _WRAPPED}

    def unwrapped(self) -> Side:
        """This side, with the names that its modules have without the compiler."""
        modules: dict[str, Module] = {}
        for module in self.modules:  # a wrapper comes first, and may hold the loss as well
            outer = modules.get(name := _plain_name(module.name), module)
            modules[name] = module._replace(name=name, held=outer.held)
        held: list[SavedRow] = [{**r, "module": _plain_name(r["module"] or "")} for r in self.held]
        return self._replace(held=held, modules=list(modules.values()), rename=_plain_name)

    def without_modules(self) -> Side:
        """This side without modules, to set beside a snapshot, which has none."""
        return self._replace(held=[{**row, "module": ""} for row in self.held], modules=[])


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def side_of(result: profile.Profile | run.Run) -> Side:
    if isinstance(result, run.Run):
        return _side_of_run(document_of(result), run.trace_of(result))
    document = document_of(result)
    shapes = {node["module"]: node["shape"] for node in document["nodes"]}
    modules = [
        Module(row["module"], row["type"], row["mem_held"], shapes.get(row["module"]))
        for row in document["modules"]
    ]
    return Side(document, profile.trace_of(result), held_tensors(document), modules)


def _side_of_run(document: RunDocument, trace: Trace) -> Side:
    """A run's side, from its forward that holds most. What backward frees counts as saved."""
    held, lacks_ops = [], is_from_snapshot(document["environment"])
    for number in max(trace.held_by_forwards(), key=trace.size_of, default=()):
        storage, made = trace.storages[number], trace.event_rows[trace.allocated_at[number]]
        freed = trace.event_rows[time] if (time := trace.freed_at[number]) < trace.end else None
        is_saved = bool(freed and freed["phase"] == "backward" and (freed["op"] or lacks_ops))
        held.append(
            SavedRow(
                bytes=storage["bytes"],
                kind="activation",
                shape=storage["shape"] if is_saved else None,
                dtype=storage["dtype"] if is_saved else None,
                node=None,
                op=made["op"],
                module=made["module"] or "",
                source=made["source"],
                saved_by=("backward",) if is_saved else (),
                name=None,
            )
        )
    sizes: collections.Counter[str] = collections.Counter()
    for row in held:
        sizes.update(dict.fromkeys(lineage(row["module"] or ""), row["bytes"]))
    types, shapes = document["module_types"], {row["module"]: row["shape"] for row in held}
    names = {**types, **{span.name or "": "" for span in trace.spans if span.kind == "module"}}
    modules = [Module(name, types.get(name, ""), sizes[name], shapes.get(name)) for name in names]
    return Side(document, trace, held, modules)
