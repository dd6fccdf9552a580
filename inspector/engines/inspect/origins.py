"""Which module and line made each tensor that a compiled region holds."""

from __future__ import annotations

import collections
from typing import NamedTuple

from inspector.engines.inspect.capture.recording import Recording
from inspector.results.graph import Origin
from inspector.results.notices import Notice
from inspector.results.progress import Progress
from inspector.runtime.compiled.origins import NEGLIGIBLE_BYTES, origin_notices
from inspector.simulation.ledger import Ledger


class Origins(NamedTuple):
    found: dict[int, Origin]  # by storage
    opened: set[str]  # the sealed modules whose held bytes all have one
    notices: list[Notice]


def find_origins(recording: Recording, ledger: Ledger, progress: Progress) -> Origins:
    graph = recording.graph
    found, unrecorded, unreported = {}, 0, 0
    unplaced: collections.Counter[str] = collections.Counter()  # by the region's module
    for number, held in ledger.held.items():
        if graph.op_of(held.node) != "compiled" or not held.nbytes:
            continue
        progress("Reading the compiler's graphs", 0, None)
        is_saved, find = bool(ledger.keepers.get(number)), recording.origins.get(number)
        if is_saved and find and (origin := find()):
            found[number] = origin
            continue
        unplaced[graph.nodes[held.node].module] += held.nbytes
        if is_saved and find:
            unrecorded += held.nbytes
        elif is_saved:
            unreported += held.nbytes
    closed = {module for module, size in unplaced.items() if size >= NEGLIGIBLE_BYTES}
    makers = {(node.module, graph.op_of(index)) for index, node in enumerate(graph.nodes)}
    opened = {
        module for module, op in makers if op == "compiled" and (module, "script") not in makers
    }
    return Origins(found, opened - closed, origin_notices(unrecorded, unreported))
