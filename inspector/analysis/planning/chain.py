"""Solving a deep stack by dynamic programming, in time that is proportional to its depth.

It takes the step for a chain: what a checkpoint frees is gone throughout the forward and backward
of all later nodes, and adds to what the others free. The caller checks that against the simulation.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from inspector.analysis.planning.options import Option
from inspector.simulation.step import Change, LiveRange, Simulation, levels_of

_MAX_STATES = 128  # trades of time against memory that are followed from each place


class _Link(NamedTuple):
    """One way to get from a place between nodes to a later one."""

    start: int
    stop: int
    peak: int  # while these nodes run, if nothing before them were checkpointed
    freed: int = 0
    time_ms: float = 0.0
    option: Option | None = None


class Chain:
    def __init__(self, step: Simulation, options: Sequence[Option], holds_shared: bool) -> None:
        """Build the chain from options, each of a module that is called once.

        An input of many blocks stays if any is chosen. `holds_shared` takes that for granted.
        """
        self._step = step
        self._last_holder: dict[int, int] = {}  # by storage: the node at which it begins
        self._shared: set[int] = set()  # inputs of many blocks, such as a mask
        first_stop: dict[int, int] = {}
        for option in sorted(options, key=lambda option: option.calls[0].start):
            for number in option.holds:
                self._last_holder[number] = (nodes := option.calls[0]).start
                if first_stop.setdefault(number, nodes.stop) <= nodes.start:
                    self._shared.add(number)
                first_stop[number] = min(first_stop[number], nodes.stop)
        longest = {number: step.death[number] for number in self._shared if holds_shared}
        for option in options:
            longest.update({n: max(longest[n], t) for n, t in option.holds.items() if n in longest})
        held = (LiveRange(step.death[n], until, step.sizes[n]) for n, until in longest.items())
        self._levels = step.levels + levels_of(held, range(step.end))
        links = [self._checkpointed(option) for option in options]
        places = sorted({0, len(step.nodes), *(place for link in links for place in link[:2])})
        highest = numpy.zeros(len(step.nodes), "int64")
        runs = [index for index, _ in step.schedule]
        numpy.maximum.at(highest, runs, numpy.maximum.reduceat(self._levels, step.starts[:-1]))
        self._plain = [_Link(a, b, int(highest[a:b].max())) for a, b in itertools.pairwise(places)]
        self._arriving = {link.stop: [link] for link in self._plain}
        for link in links:
            self._arriving[link.stop].append(link)

        # By place: the peak from there on with no checkpoint, and the lowest with its first link.
        self._unplanned = {places[-1]: 0}
        self._least: dict[int, tuple[int, _Link | None]] = {places[-1]: (0, None)}
        for plain in reversed(self._plain):
            self._unplanned[plain.start] = max(plain.peak, self._unplanned[plain.stop])
            for link in self._arriving[plain.stop]:
                peak = max(link.peak, self._least[link.stop][0] - link.freed)
                if link.start not in self._least or peak < self._least[link.start][0]:
                    self._least[link.start] = peak, link

    def _checkpointed(self, option: Option) -> _Link:
        step, (nodes,) = self._step, option.calls
        # What later checkpoints would hold is not freed, and what many hold is charged to none.
        holds = dict(option.holds)
        holds.update({n: min(holds[n], step.death[n]) for n in holds if n in self._shared})
        for number in (n for index in nodes for n in step.droppable[index] if n in step.born):
            if self._last_holder.get(number, -1) >= nodes.stop:
                holds[number] = max(step.death[number], holds.get(number, 0))
        extras = step.differences(Change(option.calls, holds, option.extras))
        stretches = [range(step.starts[nodes.start], step.starts[nodes.stop])]
        if starts := [step.backward_starts[i] for i in nodes if i in step.backward_starts]:
            stretches.append(range(min(starts), step.starts[step.position_at(max(starts)) + 1]))
        peak = 0
        for ticks in stretches:
            levels = self._levels[ticks.start : ticks.stop] + levels_of(extras, ticks)
            again = (levels[t - ticks.start] + n for t, n in option.recomputations if t in ticks)
            peak = int(max(peak, levels.max(), *again))
        last = step.forward_end - 1
        freed = sum(nbytes * ((stop <= last) - (start <= last)) for start, stop, nbytes in extras)
        return _Link(nodes.start, nodes.stop, peak, freed, option.time_ms, option)

    @property
    def least_bytes(self) -> int:
        """The peak of `lowest`, if the step is a chain."""
        return self._least[0][0]

    def lowest(self) -> list[Option]:
        chosen, link = [], self._least[0][1]
        while link:
            chosen += [link.option] if link.option else []
            link = self._least[link.stop][1]
        return chosen

    def quickest(self, limit: int) -> list[Option]:
        """The quickest plan under a limit. A state is the bytes freed and time spent so far."""
        limit = max(limit, self.least_bytes)
        states = {0: (numpy.zeros(1, "int64"), numpy.zeros(1))}
        origins = {}  # by place: each state's position among all that its links arrive with
        for place, links in self._arriving.items():
            before = numpy.concatenate([states[link.start][0] for link in links])
            times = numpy.concatenate([states[link.start][1] + link.time_ms for link in links])
            counts = [len(states[link.start][0]) for link in links]
            peaks, gains = numpy.repeat([link[2:4] for link in links], counts, axis=0).T
            freed = before + gains
            fits = numpy.flatnonzero(
                (peaks - before <= limit) & (self._least[place][0] - freed <= limit)
            )
            freed = numpy.minimum(
                freed, max(self._unplanned[place] - limit, 0)
            )  # no more is needed
            origins[place] = best = fits[_best_trades(freed[fits], times[fits])]
            states[place] = freed[best], times[best]
        chosen, place = [], self._plain[-1].stop
        state = int(states[place][1].argmin())
        while place:
            state = int(origins[place][state])
            for link in self._arriving[place]:
                if state < len(states[link.start][0]):
                    break
                state -= len(states[link.start][0])
            chosen += [link.option] if link.option else []
            place = link.start
        return chosen[::-1]


def _best_trades(freed: numpy.ndarray, times: numpy.ndarray) -> numpy.ndarray:
    """The states that no other beats in both bytes and time, thinned out if they are many."""
    order = numpy.lexsort((times, -freed))
    if len(order) < 2:
        return order
    quickest = numpy.minimum.accumulate(times[order])
    order = order[numpy.append(True, quickest[1:] < quickest[:-1])][::-1]
    if len(order) <= _MAX_STATES:
        return order
    # Of each of some equal ranges of bytes, the one that is furthest below the trend.
    freed, times = freed[order], times[order]
    ranges = ((freed - freed[0]) / (freed[-1] - freed[0]) * _MAX_STATES / 2).astype(int)
    firsts = numpy.flatnonzero(numpy.diff(ranges, prepend=-1))
    above = times - numpy.interp(freed, freed[firsts], times[firsts])
    return order[numpy.union1d(0, numpy.lexsort((above, ranges))[firsts])]
