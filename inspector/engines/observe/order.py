"""What only the order of ops tells: the phase of some, and which one made an autograd node."""

from __future__ import annotations

import bisect

from inspector.engines.observe.allocations import TrackedOp
from inspector.results.schema import Phase


class Phases:
    """Gives an op that does not tell its phase, such as `torch.randn`, the one that follows."""

    def __init__(self, first: Phase) -> None:
        self.latest = first
        self.undecided: list[TrackedOp] = []

    def decide(self, phase: Phase) -> None:
        for op in self.undecided:
            op.phase = phase
        self.undecided, self.latest = [], phase


class NodeMakers:
    """Finds the op that made an autograd node. Nodes are numbered in order, so each has a run."""

    def __init__(self, first: int) -> None:
        self.first = first
        self._ends = [first]
        self._makers: list[TrackedOp | None] = [None]

    def claim(self, end: int, op: TrackedOp | None) -> None:
        """The op made all nodes below `end` that no other has claimed."""
        if end > self._ends[-1]:
            self._ends.append(end)
            self._makers.append(op)

    def keep_latest(self, count: int) -> None:
        """Forget the ops before these. Their nodes then have no maker."""
        if len(self._ends) > count + 1:
            self._ends[:-count], self._makers[:-count] = [self._ends[-count - 1]], [None]

    def maker_of(self, number: int) -> TrackedOp | None:
        position = bisect.bisect_right(self._ends, number)
        return self._makers[position] if position < len(self._makers) else None
