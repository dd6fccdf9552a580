"""Choosing which candidates to run, each in the light of the trials before it."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple, Protocol

from inspector.jobs.layout import DEFAULT_SCHEDULE, Layout
from inspector.results.errors import InspectorError
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.layouts.candidate import LayoutCandidate
from inspector.studies.fit.layouts.formulas import LayoutEstimate

LISTED = 5
_MAX_TRIALS = 12
_MAX_FAILURES = 16
_MAX_HOPELESS = 2  # trials of the smallest need, where the formulas expect nothing to fit
# So many trials run side by side on any machine, so that all machines choose the same ones.
_UNDER_WAY = 2
_NEED_ERROR = 0.08  # a candidate that is estimated this far over the limit may still fit
_NEED_SPARE = 0.015  # aimed for below the limit, since a miss costs a trial
_TIME_ERROR = 0.03  # a mesh that is estimated this much slower than the first may still win
_WORTH_A_TRIAL = 0.02  # the least gain for which a mesh that fits is run in another way
_SAME_SCHEDULE, _SAME_KINDS = 2, 3  # degrees of `_likeness`


class Estimates(Protocol):
    def estimate(self, candidate: LayoutCandidate) -> LayoutEstimate: ...

    def most_checkpointed(self, candidate: LayoutCandidate) -> int: ...


class TriedLayout(NamedTuple):
    candidate: LayoutCandidate
    outcome: JobOutcome
    leaves_margin: bool

    @property
    def seconds(self) -> float:
        return self.outcome.seconds or 0

    @property
    def needed_bytes(self) -> int:
        return self.outcome.needed_bytes or 0


class LayoutSearch:
    def __init__(
        self,
        estimates: Estimates,
        measure: Callable[[LayoutCandidate], JobOutcome],
        limit_bytes: float,
        checkpointed: int | None = None,
    ) -> None:
        """`checkpointed` fixes the count of blocks. By default it is the least that fits."""
        self._estimates, self._measure = estimates, measure
        self._limit, self._checkpointed = limit_bytes, checkpointed
        self.candidates: list[LayoutCandidate] = []
        self.tried: list[TriedLayout] = []
        self.failures: dict[LayoutCandidate, str] = {}
        self._under_way: collections.deque[tuple[LayoutCandidate, Future[JobOutcome]]]
        self._under_way = collections.deque()
        self._hopeless = 0

    def expects_a_fit(self) -> bool:
        needs = (self._expected(self._leanest(each)).needed_bytes for each in self.candidates)
        return any(need <= self._limit for need in needs)

    def run(self, threads: Executor, on_trial: Callable[[], None] = lambda: None) -> None:
        while True:
            while len(self._under_way) < _UNDER_WAY and (chosen := self._next()):
                self._under_way.append((chosen, threads.submit(self._measure, chosen)))
            if not self._under_way:
                return
            candidate, future = self._under_way.popleft()
            try:
                outcome = future.result()
            except InspectorError as error:
                self.failures[candidate] = str(error)
            else:
                # Without a verdict, what was measured has to do. The answer then says so.
                is_open = outcome.verdict is None and outcome.fits
                leaves = outcome.leaves(1 - self._limit / outcome.capacity_bytes) or (
                    is_open and (outcome.needed_bytes or 0) <= self._limit
                )
                self.tried.append(TriedLayout(candidate, outcome, leaves))
            on_trial()

    def ranked(self) -> list[TriedLayout]:
        """The quickest way of each mesh that leaves the margin free, quickest first."""
        return quickest_by_mesh([each for each in self.tried if each.leaves_margin])

    def _next(self) -> LayoutCandidate | None:
        under_way = [candidate for candidate, _ in self._under_way]
        if len(self.tried) + len(under_way) >= _MAX_TRIALS or len(self.failures) >= _MAX_FAILURES:
            return None
        busy, ranked = {each.layout for each in under_way}, self.ranked()
        plain = [c for c in self.candidates if c.layout not in busy and not self._is_barred(c)]
        options = sorted(filter(None, map(self._option, plain)), key=self._expected_seconds)
        listed = {each.candidate.layout for each in ranked}
        for option in options:
            if option.layout in listed:
                goal = (1 - _WORTH_A_TRIAL) * ranked[0].seconds
            elif len(listed | busy) < LISTED:
                return option
            elif ranked and (not under_way or len(ranked) > 1):
                goal = self._goal_for_new(option, ranked[0], under_way)
            else:
                continue
            if self._expected_seconds(option) < goal:
                return option
        return None if ranked or options else self._smallest(plain, under_way)

    def _goal_for_new(
        self, option: LayoutCandidate, first: TriedLayout, under_way: Sequence[LayoutCandidate]
    ) -> float:
        """The time that makes a further mesh worth a trial. A like one's trial removes doubt."""
        known = [*(each.candidate for each in self.tried), *under_way]
        is_known = any(_likeness(option, each) >= _SAME_KINDS for each in known)
        return first.seconds * (1 - _WORTH_A_TRIAL if is_known else 1 + _TIME_ERROR)

    def _smallest(
        self, plain: list[LayoutCandidate], under_way: list[LayoutCandidate]
    ) -> LayoutCandidate | None:
        known = {*(each.candidate.layout for each in self.tried), *(c.layout for c in under_way)}
        untried = [self._leanest(each) for each in plain if each.layout not in known]
        if not untried or (self._hopeless >= _MAX_HOPELESS and (self.tried or under_way)):
            return None
        self._hopeless += 1
        return min(untried, key=lambda each: self._expected(each).needed_bytes)

    def _counts(self, plain: LayoutCandidate) -> range:
        most = self._estimates.most_checkpointed(plain)
        if self._checkpointed is None:
            return range(1 if plain.splits_backward else most + 1)  # checkpoints would not help
        return range(min(self._checkpointed, most), min(self._checkpointed, most) + 1)

    def _leanest(self, plain: LayoutCandidate) -> LayoutCandidate:
        return plain._replace(checkpointed=self._counts(plain)[-1])

    def _option(self, plain: LayoutCandidate) -> LayoutCandidate | None:
        """With the fewest checkpoints that are expected to fit, unless a trial has ruled on it."""
        own = [each for each in self.tried if each.candidate.plain == plain]
        above = max((t.candidate.checkpointed for t in own if not t.leaves_margin), default=-1)
        below = min((t.candidate.checkpointed for t in own if t.leaves_margin), default=None)
        counts = [n for n in self._counts(plain) if above < n and (below is None or n < below)]

        def need(count: int) -> float:
            return self._expected(plain._replace(checkpointed=count)).needed_bytes

        def fits(count: int) -> bool:
            return need(count) <= (1 - _NEED_SPARE) * self._limit

        if counts and fits(counts[-1]):
            first = 0 if fits(counts[0]) else bisect.bisect_left(counts, True, key=fits)
            return plain._replace(checkpointed=counts[first])
        has_missed = any(t.candidate.layout == plain.layout for t in self.tried)
        doubt = 0 if has_missed else _NEED_ERROR
        if counts and need(counts[-1]) <= (1 + doubt) * self._limit:
            return plain._replace(checkpointed=counts[-1])
        return None

    def _expected_seconds(self, candidate: LayoutCandidate) -> float:
        return self._expected(candidate).seconds

    def _expected(self, candidate: LayoutCandidate) -> LayoutEstimate:
        """The estimate, corrected by as much as that of the most alike trial was wrong."""
        need, seconds = self._estimates.estimate(candidate)
        like = max(
            reversed(self.tried), key=lambda t: _likeness(candidate, t.candidate), default=None
        )
        likeness = _likeness(candidate, like.candidate) if like else 0
        if not (like and like.needed_bytes) or likeness < _SAME_SCHEDULE:
            return LayoutEstimate(need, seconds)
        known = self._estimates.estimate(like.candidate)
        if like.candidate.plain == candidate.plain:
            need += like.needed_bytes - known.needed_bytes
        else:
            need *= like.needed_bytes / known.needed_bytes
        return LayoutEstimate(need, seconds * like.seconds / known.seconds)

    def _is_barred(self, plain: LayoutCandidate) -> bool:
        """A failure is put down to what no successful trial has had, and else to the mesh."""
        worked = {trait for each in self.tried for trait in traits_of(each.candidate)}
        for failed in self.failures:
            suspects = set(traits_of(failed)) - worked
            if not suspects:
                is_alike = failed.layout == plain.layout
            else:  # a model that cannot be cut so often may still be cut less often
                is_shorter = "pp" in suspects and plain.stages < failed.stages
                is_alike = suspects <= set(traits_of(plain)) and not is_shorter
            if is_alike:
                return True
        return False


def traits_of(candidate: LayoutCandidate) -> list[str]:
    """What a trial of it does that the probes have not done."""
    layout = candidate.layout
    traits = [key for key in ("pp", "ddp") if getattr(layout, key) > 1]
    is_usual = layout.pp == 1 or candidate.schedule in (DEFAULT_SCHEDULE, "gpipe")
    return traits if is_usual else [*traits, candidate.schedule]


def quickest_by_mesh(tried: Sequence[TriedLayout]) -> list[TriedLayout]:
    best: dict[Layout, TriedLayout] = {}
    for each in sorted(tried, key=lambda each: (each.seconds, each.needed_bytes)):
        best.setdefault(each.candidate.layout, each)
    return list(best.values())


def _likeness(a: LayoutCandidate, b: LayoutCandidate) -> int:
    """How many of these hold, in order. The formulas err alike for candidates that are alike."""
    x, y = a.layout, b.layout
    sames = (
        (x.pp > 1) == (y.pp > 1),
        a.schedule == b.schedule,
        (x.fsdp > 1, x.tp > 1, x.cp > 1, x.ep > 1) == (y.fsdp > 1, y.tp > 1, y.cp > 1, y.ep > 1),
        (x.tp, x.cp, x.ep, x.pp) == (y.tp, y.cp, y.ep, y.pp),
        (a.batch, a.reshards, a.no_sync) == (b.batch, b.reshards, b.no_sync),
        x == y,
    )
    return (*sames, False).index(False)
