"""The ways to checkpoint each module that are worth offering to the solver."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from inspector.analysis.planning import segments
from inspector.analysis.planning.eligibility import Eligibility
from inspector.results.schema import ModuleCallRecord
from inspector.simulation.checkpoint import Checkpoint
from inspector.simulation.step import Change, Simulation, levels_of

_MAX_LABELS_IN_FULL = 6  # beyond that, only the best one, the best two, and so on


class Choice(NamedTuple):
    """Checkpointing every call of one module."""

    module: str
    keep: tuple[str, ...] = ()  # labels of the matmuls that are not recomputed
    offload: bool = False
    layers: tuple[int, int] | None = None  # only these of a `Sequential`
    inner: tuple[str, ...] = ()  # modules inside it that have checkpoints of their own


@dataclass(kw_only=True)
class Option(Change):
    """A choice, as a change to one simulation."""

    choice: Choice
    has_buffers: bool
    time_ms: float
    moved: set[int]  # the storages that go to the host

    @property
    def module(self) -> str:
        return self.choice.module

    @property
    def keep(self) -> tuple[str, ...]:
        return self.choice.keep

    def freed_bytes(self, step: Simulation) -> int:
        """The bytes that it frees at the end of forward, if it were the only one chosen."""
        last = range(step.forward_end - 1, step.forward_end)
        return -int(levels_of(step.differences(self), last)[0])


class Options:
    def __init__(self, step: Simulation, link_bytes_per_second: float = float("inf")) -> None:
        self.step, self._link = step, link_bytes_per_second
        self._eligibility = Eligibility(step)
        self.written = self._eligibility.last_write
        self.calls: dict[str, list[ModuleCallRecord]] = {}
        for call in step.graph["module_calls"]:
            if call["module"]:  # recomputing all of the model would bring the same peak back
                self.calls.setdefault(call["module"], []).append(call)
        for own in self.calls.values():
            own.sort(key=lambda call: call["start"])
        self._frames = functools.cache(self._new_frames)

    def of(self, choice: Choice) -> Option:
        frames, keep = self._frames(choice.module, choice.layers, choice.inner), choice.keep
        option = Option(
            choice=choice,
            has_buffers=any(frame.call["buffer_bytes"] for frame in frames),
            time_ms=sum(frame.time_ms(keep) for frame in frames),
            moved={number for frame in frames for number in frame.movable if choice.offload},
        )
        for frame in frames:
            frame.add_to(option, keep, choice.offload)
            option.time_ms += frame.transfer_ms(self._link) if choice.offload else 0
        return option

    @functools.cached_property
    def obstacles(self) -> dict[str, str]:
        """For each module that cannot be checkpointed, why not."""
        found = {}
        for module, own in self.calls.items():
            if any(later["start"] < call["stop"] for call, later in itertools.pairwise(own)):
                found[module] = "calls itself"
            elif obstacle := next(filter(None, map(self._eligibility.obstacle, own)), None):
                found[module] = obstacle
        return found

    def is_possible(self, module: str) -> bool:
        return module not in self.obstacles

    @functools.cached_property
    def simple(self) -> list[Option]:
        """The options of whole modules, with no checkpoint of the plan's inside."""
        modules = filter(self.is_possible, self.calls)
        return [self.of(choice) for module in modules for choice in self._worthwhile(module)]

    @functools.cached_property
    def further(self) -> list[Option]:
        """Segments and nested checkpoints."""
        return [self.of(choice) for choice in (*self._segments(), *self._nested())]

    def offloaded(self, options: list[Option]) -> list[Option]:
        """Offloading forms of the options with an input to move, even if it frees no more."""
        choices = dict.fromkeys(option.choice for option in options if not option.keep)
        if options is self.simple:
            modules = filter(self.is_possible, self.calls)
            choices.update(dict.fromkeys(Choice(m) for m in modules if self._has_own_checkpoint(m)))
        return [
            self.of(choice._replace(offload=True))
            for choice in choices
            for frames in [self._frames(choice.module, choice.layers, choice.inner)]
            if any(number in self.step.born for frame in frames for number in frame.movable)
        ]

    def _has_own_checkpoint(self, module: str) -> bool:
        runs = (self.step.calls[call["start"] : call["stop"]] for call in self.calls[module])
        return any(call["op"] == "checkpoint" for run in runs for call in run)

    @functools.cached_property
    def _sequences(self) -> dict[str, list[ModuleCallRecord]]:
        return segments.flat_sequences(self.step)

    def _new_frames(
        self, module: str, layers: tuple[int, int] | None, inner: tuple[str, ...]
    ) -> list[Checkpoint]:
        if layers:
            calls = [segments.joined(module, self._sequences[module][slice(*layers)])]
        else:
            calls = self.calls[module]
        inside = [frame for name in inner for frame in self._frames(name, None, ())]
        return [Checkpoint(self.step, call, self.written, inside) for call in calls]

    def _worthwhile(self, module: str) -> Iterator[Choice]:
        """The options that are quicker than all that free more."""
        frames = self._frames(module, None, ())
        if sum(frame.freeable_bytes(()) for frame in frames) <= 0:
            return

        def totals(keep: tuple[str, ...]) -> tuple[int, float]:
            return sum(f.freeable_bytes(keep) for f in frames), sum(f.time_ms(keep) for f in frames)

        quickest = float("inf")
        candidates = {keep: totals(keep) for keep in _label_sets(frames)}
        for keep, (size, time) in sorted(candidates.items(), key=lambda c: (-c[1][0], c[1][1])):
            if size > 0 and (time < quickest or not keep):
                quickest = min(time, quickest)
                yield Choice(module, keep)

    def _segments(self) -> Iterator[Choice]:
        for module, layers in self._sequences.items():
            for span in segments.spans(layers, self.written):
                obstacle = self._eligibility.obstacle(segments.joined(module, layers[slice(*span)]))
                if not obstacle and self._frames(module, span, ())[0].freeable_bytes(()) > 0:
                    yield Choice(module, layers=span)

    def _nested(self) -> Iterator[Choice]:
        """Options that checkpoint a module and also the outermost ones inside it."""
        once = [o.module for o in self.simple if not o.keep and len(o.calls) == 1]
        calls = [self.calls[module][0] for module in once]
        inner = [call for call in calls if call["arguments"]["positional"]]
        inner.sort(key=lambda call: (call["start"], -call["stop"], call["module"]))
        starts = [call["start"] for call in inner]
        for outer in calls:
            names, place = [], bisect.bisect_left(starts, outer["start"])
            while place < len(inner) and (call := inner[place])["start"] < outer["stop"]:
                length = call["stop"] - call["start"]
                if call["stop"] <= outer["stop"] and length < outer["stop"] - outer["start"]:
                    names.append(call["module"])
                    place = bisect.bisect_left(starts, call["stop"])
                else:
                    place += 1
            if names:
                yield Choice(outer["module"], inner=tuple(names))


def _label_sets(frames: list[Checkpoint]) -> list[tuple[str, ...]]:
    if not all(frame.can_be_selective for frame in frames):
        return [()]
    gains: dict[str, float] = collections.defaultdict(float)
    sizes: collections.Counter[str] = collections.Counter()
    for frame in frames:
        for matmul in frame.matmuls:
            gains[matmul.label] += matmul.ms
            sizes[matmul.label] += matmul.nbytes
    spoiled = set().union(*(frame.spoiled_labels for frame in frames))
    labels = [label for label in gains if gains[label] and label not in spoiled]
    labels.sort(key=lambda label: sizes[label] / gains[label])
    if len(labels) > _MAX_LABELS_IN_FULL:
        return [tuple(labels[:count]) for count in range(len(labels) + 1)]
    counts = range(len(labels) + 1)
    return [keep for count in counts for keep in itertools.combinations(labels, count)]
