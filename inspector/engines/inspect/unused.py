"""Parameters that a step leaves out: a sign that its inputs reach only a part of the model."""

from __future__ import annotations

import collections

import torch

from inspector.results.graph import Graph, Storage
from inspector.results.notices import Notice, notice
from inspector.results.sizes import format_size
from inspector.results.trace import lineage

_MAX_NAMED = 5


def unused_notices(graph: Graph, model: torch.nn.Module) -> list[Notice]:
    weights = {
        number: storage
        for number, storage in enumerate(graph.storages)
        if storage.kind == "parameter" and storage.name and storage.nbytes
    }
    used = {number for node in graph.nodes for value in node.operands for number in value.storages}
    used.update(number for node in graph.nodes for number in node.saved)
    if not (left_out := {n: storage for n, storage in weights.items() if n not in used}):
        return []
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    called = {call.module for call in graph.module_calls}
    is_traced = all(call.target.op != "untraced" for call in graph.calls)
    unused, unseen = set(), set()
    for number, storage in left_out.items():
        *modules, name = lineage(storage.name or "")
        if storage.shape is not None and set(storage.shape) <= {1} and modules[-1] in called:
            continue  # it may have been read with `item()`, which makes no node
        # Code that cannot be seen shows only the weights that it saves or gives a gradient.
        if not graph.sealed_modules.isdisjoint(modules):
            unseen |= set() if name in frozen else {number}
        elif is_traced or name not in frozen:
            unused.add(number)
    return [
        notice(code, bytes=sum(weights[n].nbytes for n in found), modules=_named(found, weights))
        for code, found in (("unused_parameters", unused), ("parameters_unseen", unseen))
        if found
    ]


def _named(found: set[int], weights: dict[int, Storage]) -> str:
    """These weights' names, as the outermost modules with no others, the largest first."""
    names = {number: lineage(storage.name or "") for number, storage in weights.items()}
    shared = {"", *(name for number in weights.keys() - found for name in names[number])}
    sizes: collections.Counter[str] = collections.Counter()
    for number in sorted(found):
        outermost = next((name for name in names[number] if name not in shared), names[number][-1])
        sizes[outermost] += weights[number].nbytes
    shown = [f"{name} ({format_size(size)})" for name, size in sizes.most_common(_MAX_NAMED)]
    others = len(sizes) - len(shown)
    return ", ".join(shown) + (f" and {others} more" if others else "")
