"""Where to cut a model into a pipeline's stages, so that their time and memory are even."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

_COPIES_OF_A_WEIGHT = 4  # itself, its gradient, and Adam's two moments


class Piece(NamedTuple):
    """The cost of a stretch of the forward, for one micro-batch."""

    work: float = 0  # in any unit of time
    weight_bytes: int = 0
    saved_bytes: int = 0

    @staticmethod
    def total(pieces: Iterable[Piece]) -> Piece:
        return Piece(*map(sum, zip(*pieces, strict=True)))


def even_cuts(
    pieces: Sequence[Piece], in_flight: Sequence[int], forbidden: Collection[int] = ()
) -> list[int] | None:
    """The first block of each stage, and then the number of blocks. None if there is no way.

    The slowest stage sets the pace, so it is made as quick as it can be. Of the cuts that achieve
    that, those are taken whose fullest stage holds the least, and then the most even ones.

    Args:
        pieces: One for each block, with what comes before it, and one for what follows the last.
        in_flight: For each stage, the most micro-batches whose saved tensors it holds.
        forbidden: The blocks with which no stage can begin.
    """
    blocks = len(pieces) - 1
    works, weights, saved = (
        [0, *itertools.accumulate([*each[:-2], each[-2] + each[-1]])]
        for each in zip(*pieces, strict=True)
    )

    def work(_: int, start: int, stop: int) -> float:
        return works[stop] - works[start]

    def memory(stage: int, start: int, stop: int) -> float:
        state = _COPIES_OF_A_WEIGHT * (weights[stop] - weights[start])
        return state + in_flight[stage] * (saved[stop] - saved[start])

    limits: list[tuple[_Cost, float]] = []

    def best(cost: _Cost, combine: Callable[[float, float], float]) -> tuple[float, list[int]]:
        ways = {0: (0.0, [0])}  # by the next stage's first block
        for stage in range(len(in_flight)):
            longer: dict[int, tuple[float, list[int]]] = {}
            for start, (so_far, cuts) in ways.items():
                for stop in range(start + 1, blocks + 1):
                    if any(limited(stage, start, stop) > most for limited, most in limits):
                        break
                    total = combine(so_far, cost(stage, start, stop))
                    if stop not in forbidden and (stop not in longer or total < longer[stop][0]):
                        longer[stop] = total, [*cuts, stop]
            ways = longer
        return ways.get(blocks, (0.0, []))

    for cost in (work, memory):
        limits.append((cost, best(cost, max)[0]))
    return best(lambda *span: work(*span) ** 2, lambda a, b: a + b)[1] or None


_Cost = Callable[[int, int, int], float]
