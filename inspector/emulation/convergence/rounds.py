"""One run of a loop that waits for made-up values: whether it gets nearer its end by itself."""

from __future__ import annotations

import ast
import collections
import functools
import math
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from inspector.emulation import caveats
from inspector.emulation.convergence import attempts, bounds
from inspector.emulation.decisions import Site
from inspector.emulation.decisions.exits import WaitingLoop
from inspector.results.errors import InspectorError
from inspector.torch_compat.autograd import next_sequence_number

PATIENCE = 10  # in rounds that read a value
LONG_PATIENCE = 1_000  # in such rounds, or in an optimizer's steps
MAX_ROUNDS = 5_000
_ROUNDS_AN_ATTEMPT = 3
_UNWATCHED_READS = 200  # tracing slows Python down, so a loop that advances is seldom looked at
_MIN_GROWTH_BYTES = 4096  # in a round. Less is a history of numbers.


class History:
    """What is known of a loop from its earlier runs."""

    def __init__(self) -> None:
        self.unwatched_reads = 0.0
        self.ending_at_once: set[Site] = set()  # reads after which it has left without a round


class _Steps:
    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add)

    def _add(self, *_: object) -> None:
        self.count += 1


optimizer_steps = functools.cache(_Steps)


class Rounds:
    def __init__(self, loop: WaitingLoop, code: CodeType, history: History, site: Site) -> None:
        self._loop, self._history, self._first_site = loop, history, site
        self.line = loop.source.line_of(loop.node)
        self._start = _first_instruction(loop.node, code)
        self._other_exits = set(loop.other_exits)
        self._gaps: dict[ast.AST, float] = {}
        self._steps_before = optimizer_steps().count
        # By each read's site, the last few figures of the memory and of autograd's nodes.
        self._samples: dict[Site, collections.deque[tuple[int, int]]] = {}
        self._count = self._idle = 0
        self._has_read = self._is_hopeless = False
        self._waits_for_choices = True
        self.has_advanced = self.was_changed = False
        self.attempt: int | None = None

    def note_read(self, loop: WaitingLoop, site: Site, is_choice: bool) -> int:
        """Returns the number of the place that is reading.

        Raises:
            InspectorError: No value that can be made up has ended the loop.
        """
        if self._is_hopeless:
            raise InspectorError(
                f"The loop at {self.line} did not end in {self._count:,} rounds. It waits for "
                "values that depend on weights, which an emulated GPU makes up. Give it a largest "
                "number of rounds, such as a real run takes."
            )
        self._has_read = True
        self._waits_for_choices &= is_choice
        self._other_exits.intersection_update(loop.other_exits)
        samples = self._samples.setdefault(site, collections.deque(maxlen=3))
        samples.append((_requested_bytes(), next_sequence_number()))
        return list(self._samples).index(site)

    def at_line(self, frame: FrameType, variables: dict[str, Any]) -> bool:
        node = self._loop.node
        if not node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0):
            self.at_return()
            return False
        scope = collections.ChainMap(variables, frame.f_globals)
        if self._steps and self.attempt is None and self._has_counter(scope):
            return self._leave(math.inf)
        if self._start in (frame.f_lasti, None) and self._has_read:
            self._has_read = False
            return self._after_round(scope)
        return True

    def at_return(self) -> None:
        if not (self._count or self.was_changed):
            self._history.ending_at_once.add(self._first_site)
        grows = not self._steps and any(map(_grows, self._samples.values()))
        if grows or self.was_changed:
            caveats.current().note_ended_loop(self.line, grows=grows)

    @property
    def _steps(self) -> int:
        return optimizer_steps().count - self._steps_before

    def _after_round(self, variables: Any) -> bool:
        self._count += 1
        self._idle = 0 if self._is_nearer(variables) else self._idle + 1
        may_end_otherwise = any(bounds.gap(e, variables) is None for e in self._other_exits)
        if self.attempt is None:
            if may_end_otherwise and (
                self._steps or self._waits_for_choices
            ):  # it trains or decodes
                return self._leave(math.inf)
            if not self._idle:
                return self._leave(_UNWATCHED_READS)
            patience = LONG_PATIENCE if may_end_otherwise else PATIENCE
            is_due = self._idle >= patience and not 0 < self._steps < LONG_PATIENCE
            if self._waits_for_choices:
                self._is_hopeless = self._count >= MAX_ROUNDS
            elif is_due:
                self.attempt, self._idle = 0, 0
        elif self._idle == _ROUNDS_AN_ATTEMPT:
            self.attempt, self._idle = self.attempt + 1, 0
        if self.attempt == attempts.COUNT or self._count > 2 * MAX_ROUNDS:
            if may_end_otherwise:
                return self._leave(math.inf)
            self._is_hopeless = True
        return True

    def _leave(self, reads: float) -> bool:
        self.has_advanced, self._history.unwatched_reads = True, reads
        return False

    def _has_counter(self, variables: Any) -> bool:
        return any(type(bounds.gap(each, variables)) is int for each in self._loop.comparisons)

    def _is_nearer(self, variables: Any) -> bool:
        """Whether the sides of one of its comparisons are closer than they have been."""
        is_nearer = False
        for node in self._loop.comparisons:
            if (gap := bounds.gap(node, variables)) is not None:
                is_nearer |= gap < self._gaps.setdefault(node, gap) < math.inf
                self._gaps[node] = min(gap, self._gaps[node])
        return is_nearer


def _first_instruction(loop: ast.While | ast.For, code: CodeType) -> int | None:
    """That of the loop's body, or None if the whole loop is one line."""
    if loop.body[0].lineno == loop.lineno:
        return None
    lines = range(loop.body[0].lineno, (loop.body[-1].end_lineno or 0) + 1)
    return min((start for start, _, line in code.co_lines() if line in lines), default=None)


def _requested_bytes() -> int:
    statistics = torch.cuda.memory_stats_as_nested_dict()
    return statistics["requested_bytes"]["all"]["current"]


def _grows(samples: collections.deque[tuple[int, int]]) -> bool:
    """A second round has more variables than the first, so there only a graph counts as growth."""
    if len(samples) < 2:
        return False
    (before, nodes_before), (now, nodes) = samples[-2], samples[-1]
    return now - before >= _MIN_GROWTH_BYTES and (len(samples) > 2 or nodes > nodes_before)
