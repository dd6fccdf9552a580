"""All the ways in which a global batch can be run on the ranks, before any checkpointing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from inspector.jobs.layout import DEFAULT_SCHEDULE, MAX_ACCUMULATE, SCHEDULES, Layout
from inspector.jobs.placement import ranks_per_node
from inspector.studies.fit.layouts.candidate import LayoutCandidate
from inspector.studies.fit.layouts.costs import ModelFacts

_LONG_SEQUENCE = 8192  # a shorter piece is not worth a ring, as long as something else fits
_SHORTEST_PIECE = 256
_USUAL_SCHEDULES = ("1f1b", "interleaved", "zero-bubble")


class Wishes(NamedTuple):
    """What the user has fixed. None leaves it to the search."""

    ranks: int
    global_batch: int
    batch: int | None = None
    accumulate: int | None = None
    schedule: str | None = None
    reshards: bool | None = None
    no_sync: bool | None = None


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def candidates_for(
    wishes: Wishes, facts: ModelFacts, is_wide: bool = False
) -> list[LayoutCandidate]:
    """With `is_wide`, tp may span two nodes, cp may leave short pieces, and a pipeline may have
    fewer micro-batches than stages."""
    return [
        candidate
        for layout in _layouts(wishes, facts, is_wide)
        for batch, accumulate in _micro_batches(wishes, layout)
        for candidate in _variants(
            LayoutCandidate(layout, batch, accumulate), wishes, len(facts.blocks)
        )
        if is_wide or accumulate >= layout.pp
    ]


def _layouts(wishes: Wishes, facts: ModelFacts, is_wide: bool) -> Iterator[Layout]:
    sizes, per_node = divisors(wishes.ranks), ranks_per_node(wishes.ranks)
    piece = _SHORTEST_PIECE if is_wide else _LONG_SEQUENCE
    tps = [n for n in sizes if (2 * per_node if is_wide else per_node) % n == 0]
    tps = [n for n in tps if n in facts.tensor_ranks]
    cps = [n for n in sizes if n == 1 or (facts.length >= n * piece and not facts.length % (2 * n))]
    eps = [n for n in sizes if (facts.experts or 1) % n == 0]
    pps = [n for n in sizes if n <= max(len(facts.blocks), 1)]
    for tp, cp, ep, pp in itertools.product(tps, cps, eps, pps):
        data, rest = divmod(wishes.ranks, tp * cp * ep * pp)
        for ddp in () if rest else divisors(data):
            layout = Layout(pp, ddp, data // ddp, ep, cp, tp)
            # A hybrid is for keeping the gathers within nodes, so its shards fill at least one.
            is_useful = 1 in (ddp, layout.fsdp) or layout.ranks // (pp * ddp) >= per_node
            if is_useful:
                yield layout


def _micro_batches(wishes: Wishes, layout: Layout) -> Iterator[tuple[int, int]]:
    examples, rest = divmod(wishes.global_batch, layout.batches)
    for batch in () if rest else divisors(examples):
        count = examples // batch
        is_wished = wishes.batch in (None, batch) and wishes.accumulate in (None, count)
        if is_wished and count <= MAX_ACCUMULATE:
            yield batch, count


def _variants(plain: LayoutCandidate, wishes: Wishes, blocks: int) -> Iterator[LayoutCandidate]:
    layout = plain.layout
    if layout.pp > 1:
        names = [wishes.schedule] if wishes.schedule else list(_USUAL_SCHEDULES)
        if not wishes.schedule and plain.accumulate < layout.pp:
            names = ["gpipe"]  # the only one that takes so few
        scheduled = (plain._replace(schedule=name) for name in names)
        yield from (each for each in scheduled if can_be_scheduled(each, blocks))
    elif layout.fsdp > 1:
        for reshards, no_sync in ((True, False), (False, False), (False, True)):
            is_wished = wishes.reshards in (None, reshards) and wishes.no_sync in (None, no_sync)
            if is_wished and (not no_sync or plain.accumulate > 1 or wishes.no_sync):
                yield plain._replace(reshards=reshards, no_sync=no_sync)
    else:
        yield plain


def can_be_scheduled(candidate: LayoutCandidate, blocks: int) -> bool:
    ranks, count = candidate.layout.pp, candidate.accumulate
    if candidate.stages > blocks:
        return False
    if SCHEDULES[candidate.schedule][1] > 1:
        return count % ranks == 0
    return count >= (ranks if candidate.schedule == DEFAULT_SCHEDULE else 1)
