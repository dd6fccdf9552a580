"""Runs of layers in a flat `Sequential`, as if each were a module."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator

from inspector.results.schema import ModuleCallRecord
from inspector.simulation.step import Simulation

_FEWEST_LAYERS = 6  # a shorter one is a block itself
_MAX_CUTS, _MAX_SPANNED = 24, 8  # so that a long one has no more than 200 segments


def flat_sequences(step: Simulation) -> dict[str, list[ModuleCallRecord]]:
    """By name, the calls of the layers of each long `Sequential` that runs once."""
    children, calls = collections.defaultdict(list), collections.defaultdict(list)
    for call in step.graph["module_calls"]:
        calls[call["module"]].append(call)
    for row in step.document["modules"]:
        if row["module"]:
            children[row["module"].rpartition(".")[0]].append(row["module"])
    found = {}
    for row in step.document["modules"]:
        name, names = row["module"], children[row["module"]]
        if row["type"] != "Sequential" or len(names) < _FEWEST_LAYERS:
            continue
        if all(len(calls[each]) == 1 for each in (name, *names)):
            # A layer that is listed twice has one name, and would shift the others' positions.
            lasts = [each.rpartition(".")[2] for each in names]
            is_whole = all(last == str(n) for n, last in enumerate(lasts) if last.isdigit())
            layers = [calls[each][0] for each in names]
            if is_whole and all(a["stop"] == b["start"] for a, b in itertools.pairwise(layers)):
                found[name] = layers
    return found


def spans(layers: list[ModuleCallRecord], written: dict[int, int]) -> Iterator[tuple[int, int]]:
    """The segments to offer. None begins at a layer whose input is changed in place."""
    cuts = [
        position
        for position, call in enumerate(layers)
        if all(written.get(number, -1) < call["start"] for number in call["inputs"])
    ]
    cuts = [*cuts[:: math.ceil(len(cuts) / _MAX_CUTS) or 1], len(layers)]
    for place, start in enumerate(cuts):
        stops = cuts[place + 1 : place + 1 + _MAX_SPANNED]
        yield from ((start, stop) for stop in stops if stop - start > 1)


def joined(module: str, layers: list[ModuleCallRecord]) -> ModuleCallRecord:
    return {
        **layers[0],
        "module": module,
        "stop": layers[-1]["stop"],
        "outputs": tuple(number for call in layers for number in call["outputs"]),
        "buffer_bytes": sum(call["buffer_bytes"] for call in layers),
        "obstacle": next(filter(None, (call["obstacle"] for call in layers)), None),
    }
