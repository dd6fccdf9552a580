"""Every byte of `held_bytes`, as a list of tensors."""

from __future__ import annotations

import collections

from inspector.results.schema import ModuleRow, NodeRow, ProfileDocument, SavedRow
from inspector.results.trace import lineage

_CONTAINERS = ("ModuleList", "ModuleDict")


def held_tensors(document: ProfileDocument) -> list[SavedRow]:
    """The held tensors in execution order. The loss, a cache and the like have no `saved_by`."""
    return _held(document["nodes"], document["saved"])


def held_by_module(nodes: list[NodeRow], saved: list[SavedRow]) -> collections.Counter[str]:
    """Held bytes by module, children included, also for the modules inside compiled code."""
    sizes: collections.Counter[str] = collections.Counter()
    for row in _held(nodes, saved):
        sizes.update(dict.fromkeys(lineage(row["module"] or ""), row["bytes"]))
    return sizes


def holds_by_calls(row: ModuleRow) -> bool:
    """Whether a module holds bytes and is called. A container only repeats its children."""
    is_called = row["type"] not in _CONTAINERS if row["calls"] is None else row["calls"] > 0
    return is_called and bool(row["mem_held"])


def _held(nodes: list[NodeRow], saved: list[SavedRow]) -> list[SavedRow]:
    made = collections.defaultdict(list)
    for row in saved:
        if row["kind"] == "activation":
            made[row["node"]].append(row)
    rows = []
    for node in nodes:
        rows += made[node["node"]]
        if rest := node["mem_held"] - sum(row["bytes"] for row in made[node["node"]]):
            rows.append(
                SavedRow(
                    bytes=rest,
                    kind="activation",
                    shape=None,
                    dtype=None,
                    node=node["node"],
                    op=node["op"],
                    module=node["module"],
                    source=node["source"],
                    saved_by=(),
                    name=None,
                )
            )
    return rows
