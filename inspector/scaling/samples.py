"""What a fit needs of one measured point."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from inspector.budget import Overheads, Scope, all_scopes
from inspector.profile import graph_of
from inspector.schema import Document, Level
from inspector.screen.text import line_text, pattern


class Site(NamedTuple):
    """Nodes in repeated blocks and in loops share one."""

    module: str
    source: str
    op: str

    def __str__(self) -> str:
        return f"{self.op} at {line_text(self.source)}"


class Sample(NamedTuple):
    held_bytes: int
    peak_bytes: int
    held: collections.Counter[Site]
    # By site, phase and step within the node: a level for each time that it is passed.
    levels: dict[tuple[Site, str, int], list[Level]]
    shapes: dict[tuple[Site, int], int]  # by site and dimension, of its first node
    # The sites, each with whether it allocates, and how many of its storages are saved.
    path: frozenset[tuple[Site, bool, int]]
    overheads: dict[Scope, Overheads]
    unmeasured: list[str]
    has_regions: bool


def sample_of(document: Document) -> Sample:
    graph = graph_of(document)
    saved = collections.Counter(row["node"] for row in document["saved"])
    held: collections.Counter[Site] = collections.Counter()
    levels = collections.defaultdict(list)
    shapes: dict[tuple[Site, int], int] = {}
    path = set()
    for row, node in zip(document["nodes"], graph["nodes"], strict=True):
        site = Site(pattern(row["module"]), row["source"], row["op"])
        held[site] += row["mem_held"]
        path.add((site, bool(row["mem_run"]), saved[row["node"]]))
        for phase, own in (
            ("forward", node["forward_levels"]),
            ("backward", node["backward_levels"]),
        ):
            for step, level in enumerate(own):
                levels[site, phase, step].append(level)
        for dimension, size in enumerate(row["shape"] or ()):
            shapes.setdefault((site, dimension), size)
    return Sample(
        document["held_bytes"],
        document["peak_bytes"],
        held,
        dict(levels),
        shapes,
        frozenset(path),
        {scope: scope.overheads(document) for scope in all_scopes()},
        document["unmeasured"],
        any(call["op"] in ("checkpoint", "compiled", "script") for call in graph["calls"]),
    )


def matched_levels(samples: Sequence[Sample]) -> list[list[Level]]:
    """For each sample, the levels at the same places.

    A loop may run more often in one than in another. Memory then climbs or falls along it, so its
    first and its last rounds stand for it.
    """
    matched: list[list[Level]] = [[] for _ in samples]
    for key in samples[0].levels:
        counts = {len(sample.levels.get(key, ())) for sample in samples}
        least = min(counts)
        one_round = math.gcd(*(count - least for count in counts)) or least
        if end := min(max(least // 2, one_round), least):
            for own, sample in zip(matched, samples, strict=True):
                own += sample.levels[key][:end] + sample.levels[key][-end:]
    return matched


def difference(one: Sample, other: Sample) -> str:
    """The first place where two code paths part."""
    sites = {site for site, _, _ in one.path ^ other.path}
    return str(next((site for site in (*one.held, *other.held) if site in sites), "its sizes"))
