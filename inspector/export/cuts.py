"""Where a single activation passes from one part of forward to the next."""

from __future__ import annotations

import collections
import itertools

from inspector.export.source import Source, storages_of
from inspector.results.names import pattern

Storages = tuple[int, ...]


def cuts(source: Source) -> dict[int, Storages]:
    """In order: the node before which each stage ends, and the storages of its output."""
    count, loss = len(source.nodes), source.graph["loss"][0]
    settled = {number: index for index, made in enumerate(source.made) for number in made}
    settled.update((n, index) for index in range(count) for n in source.written_by(index))
    last = min((source.storages[number]["maker"] or 0 for number in loss), default=count)
    depths = _depths(source)
    best: dict[Storages, int] = {}
    for boundary, numbers in _lone_crossings(source).items():
        # A stage that wrote to its input could not be run twice.
        if boundary > last or any(settled[number] >= boundary for number in numbers):
            continue
        # One cut for each storage, or a view would be a stage. Prefer the end of a module.
        if numbers not in best or depths[boundary] < depths[best[numbers]]:
            best[numbers] = boundary
    found = {boundary: numbers for numbers, boundary in best.items()}
    return {**dict(sorted(found.items())), count: tuple(n for n in loss if n in source.born)}


def _lone_crossings(source: Source) -> dict[int, Storages]:
    readers: dict[int, list[int]] = collections.defaultdict(list)
    for index, node in enumerate(source.nodes):
        for number in storages_of(node["operands"]):
            readers[number].append(index)
    activations = source.born.keys() - _shared(source, readers)

    # Slots tell views of one storage apart, and show gradients that pass without any storage.
    spans: dict[tuple[str, Storages], list[int]] = {}
    for index, node in enumerate(source.nodes):
        for is_output, values in enumerate((node["operands"], node["outputs"])):
            for numbers, slot in values:
                own = tuple(number for number in numbers if number in activations)
                keys = [("storage", own)] if own else []
                if slot is not None and (own or not numbers):
                    keys.append(("slot", (slot,)))
                for key in keys:
                    if key in spans and not is_output:
                        spans[key][1] = index
                    elif key[0] == "storage":
                        spans.setdefault(key, [source.storages[own[0]]["maker"] or 0, index])
                    elif is_output:
                        spans[key] = [index, index]
    changes = collections.defaultdict(list)
    for key, (first, last) in spans.items():
        if first < last:
            changes[first + 1].append(key)
            changes[last + 1].append(key)
    crossing: dict[str, set[Storages]] = {"storage": set(), "slot": set()}
    found = {}
    for boundary in range(1, len(source.nodes)):
        for kind, numbers in changes[boundary]:
            crossing[kind] ^= {numbers}
        if len(crossing["storage"]) == 1 and len(crossing["slot"]) <= 1:
            (found[boundary],) = crossing["storage"]
    return found


def _shared(source: Source, readers: dict[int, list[int]]) -> set[int]:
    """What may cross a cut beside the activation: weight casts, masks, tables and labels."""
    shared, differentiable = set(), set()
    weighted = {n for n, storage in enumerate(source.storages) if storage["kind"] == "parameter"}
    for index, node in enumerate(source.nodes):
        values = (*node["operands"], *node["outputs"])
        differentiable.update(storages_of(value for value in values if value[1] is not None))
        if weighted.intersection(storages_of(node["operands"])):
            weighted.update(source.made[index], source.written_by(index))
        if source.rows[index]["op"] == "autocast":
            shared.update(source.made[index])

    reached = set(source.graph["backward_order"])
    before = list(itertools.accumulate((i in reached for i in range(len(source.nodes))), initial=0))
    for number in readers.keys() & source.born.keys() - differentiable:
        # A frozen layer's output needs no gradient either, but the next layer takes it up at once.
        # A teacher's output waits for the loss, and a `hidden.new_ones` mask serves all blocks.
        first_use = next((i for i in readers[number] if source.made[i]), readers[number][-1])
        waited = before[first_use] - before[source.storages[number]["maker"] or 0]
        if (
            number not in weighted
            or waited > len(reached) / 2
            or _is_read_by_blocks(source, readers[number])
        ):
            shared.add(number)
    return shared


def _is_read_by_blocks(source: Source, readers: list[int]) -> bool:
    """Whether one line reads a storage in modules whose names differ only in their numbers."""
    modules = collections.defaultdict(set)
    for index in readers:
        row = source.rows[index]
        line = (source.nodes[index]["call"], row["source"], pattern(row["module"]))
        modules[line].add(row["module"])
    return any(len(names) > 1 for names in modules.values())


def _depths(source: Source) -> list[int]:
    """For each boundary, the number of module calls that it would split."""
    changes = [0] * (len(source.nodes) + 1)
    for call in source.graph["module_calls"]:
        if call["start"] < call["stop"]:
            changes[call["start"] + 1] += 1
            changes[call["stop"]] -= 1
    return list(itertools.accumulate(changes))
