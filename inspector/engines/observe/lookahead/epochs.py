"""Shortening a pass over a `DataLoader` to the batches that can be its worst."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import dis
import inspect
import itertools
import sys
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Any, Protocol

import numpy as np
import torch.distributed as dist

from inspector.engines.observe.lookahead import selection
from inspector.engines.observe.lookahead.examples import ExampleSizes, size_of, sizes_of
from inspector.engines.observe.lookahead.typical import EpochScores
from inspector.results.schema import BatchesRecord
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import loaders_followed
from inspector.torch_compat import loaders
from inspector.torch_compat.source_lines import is_users

_MAX_DRAWN = 2_000_000  # batches of indices. A sampler with more is taken to have no end
_MAX_REMEMBERED = 4096  # of the first batches
_SCAN_SECONDS, _GLANCE_SECONDS = 15, 1.5
_EVALUATION_BATCHES = 4  # without a backward, after which a pass is taken to be an evaluation
_MIN_ALIKE = 100  # streamed batches of one size, after which all are taken to have it


class Guide(Protocol):
    """What a pass has to know of the job."""

    @property
    def is_hurried(self) -> bool: ...
    @property
    def shapes_vary(self) -> bool: ...
    @property
    def has_trainer(self) -> bool: ...
    def steps_left(self) -> int | None: ...
    def landmarks(self) -> Iterable[int]: ...
    def may_cut_evaluation(self, batches_left: int | None) -> bool: ...
    def on_pass(self, has_ended: bool) -> None: ...


@dataclasses.dataclass
class _Source:
    """What the passes over one data set have shown."""

    sizes: ExampleSizes | None = None
    scanned_seconds: float = 0
    per_step: int | None = None  # batches
    batch_size: int | None = None
    is_trained_on: bool = False
    has_others: bool = False  # the worst batch of the other ranks is among its own
    may_end: bool = True  # the script is ready for a pass to end early
    is_covered: bool = False  # its worst batch has been given to the script
    is_stream_read: bool = False
    largest_size: int = 0  # of a stream's batches
    highest: np.ndarray | None = None  # of each score
    worst: Any = None  # the batch with the highest first score


class _Pass:
    def __init__(self, source: _Source, iterator: Any, steps: int) -> None:
        self.source, self.sampler = source, loaders.sampler_of(iterator)
        self.iterator = weakref.ref(iterator)  # its data set may hold tensors on the GPU
        self.first_step = steps  # how many had ended as it began
        self.drawn = self.given = 0
        self.first_batches: list[Any] = []
        self.given_at_step: int | None = None
        self.is_training = self.is_hurried = False
        self.forwards = 0  # batches that a model was called on
        self.called_at, self.has_grad = 0, False
        self.plan: collections.deque[Any] = collections.deque()  # what comes before the sampler's
        self.is_cut = False  # it ends with its plan
        self.covered_at: int | None = None  # when so many have been given
        self.repeats, self.alike, self.is_scanned = 0, 0, False  # of a stream

    def take(self, most: int) -> list[Any]:
        """The batches of indices that are still to come."""
        planned, self.plan = self.plan, collections.deque()
        return list(itertools.islice(itertools.chain(planned, self.sampler), most))


class Epochs:
    def __init__(self, guide: Guide) -> None:
        self._guide = guide
        self._sources: dict[object, _Source] = collections.defaultdict(_Source)
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._giving: dict[int, _Pass] = {}  # since the latest step, the latest last
        self._steps = self._idle_steps = 0
        self._gaps: collections.deque[tuple[int, int]] = collections.deque()
        self._leader: weakref.ref[_Pass] | None = None  # of those that are zipped
        self.per_step = 1
        self.is_leading = False  # the latest step's loader decides which steps are left out
        self.has_cut = self.keeps_order = False
        self.scores: EpochScores | None = None  # of the first epoch, if it was hurried

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return loaders_followed(self._on_next, self._on_next_index)

    def on_forward(self, has_grad: bool) -> None:
        if current := next(reversed(self._giving.values()), None):
            current.forwards += current.called_at != current.given
            current.called_at, current.has_grad = current.given, current.has_grad or has_grad

    def on_backward(self) -> None:
        for each in self._giving.values():
            if each.forwards < _EVALUATION_BATCHES - 1 and (each.has_grad or not each.forwards):
                each.is_training = each.source.is_trained_on = True

    def on_step(self) -> int:
        """Returns how many of the job's steps are left out before the next."""
        self._steps += 1
        for each in self._giving.values():
            if each.is_training:
                if each.given_at_step is not None and not each.source.per_step:
                    each.source.per_step = max(each.given - each.given_at_step, 1)
                each.given_at_step = each.given
        # The last step of a pass may draw nothing, as its batch was drawn ahead.
        sources = [each.source for each in self._giving.values() if each.is_training]
        self._idle_steps = 0 if sources else self._idle_steps + 1
        if sources or self._idle_steps > 2:
            self.is_leading = any(each.may_end and not each.is_stream_read for each in sources)
        self._giving = {}
        left_out = 0
        while self._gaps and self._gaps[0][0] <= self._steps:
            left_out += self._gaps.popleft()[1]
        return left_out

    @property
    def has_larger_to_come(self) -> bool:
        return any(
            p.covered_at and p.given + 2 * self.per_step < p.covered_at
            for p in self._giving.values()
        )

    @property
    def has_covered_all(self) -> bool | None:
        """Whether the worst batch of all training data has run. None without any loader."""
        trained = [each for each in self._sources.values() if each.is_trained_on]
        return all(each.is_covered for each in trained) if trained else None

    def records(self) -> list[BatchesRecord]:
        found = []
        for source in self._sources.values():
            if source.sizes and (lengths := source.sizes.lengths) is not None and np.ptp(lengths):
                counts = sorted(collections.Counter(lengths.tolist()).items())
                found.append(
                    BatchesRecord(
                        is_evaluation=not source.is_trained_on,
                        batch_size=source.batch_size,
                        lengths=counts,
                    )
                )
        return found

    def _pass_of(self, iterator: Any) -> _Pass:
        current = self._passes.get(iterator)
        if current is None or current.sampler is not loaders.sampler_of(iterator):
            dataset = loaders.dataset_of(iterator)
            count = None if loaders.is_streamed(iterator) else length_hint(dataset)
            source = self._sources[id(dataset), type(dataset), count]
            current = self._passes[iterator] = _Pass(source, iterator, self._steps)
        return current

    def _on_next(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        current = self._pass_of(args[0])
        if not current.given:
            self._guide.on_pass(has_ended=False)
        try:
            if loaders.is_streamed(args[0]):
                batch = self._next_streamed(current, lambda: original(*args, **kwargs))
            else:
                batch = original(*args, **kwargs)
        except StopIteration:
            current.source.is_covered |= not (current.is_cut or current.is_scanned)
            self._guide.on_pass(has_ended=True)
            raise
        current.given += 1
        if current.given == current.covered_at:
            sizes = current.source.sizes
            current.source.is_covered = bool(sizes and sizes.is_complete)
        self._giving.pop(id(current), None)
        self._giving[id(current)] = current
        return batch

    def _on_next_index(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        if loaders.is_streamed(args[0]):
            return original(*args, **kwargs)
        current = self._pass_of(args[0])
        if not (current.is_cut or current.is_hurried) and self._steps:
            self._consider(current, loaders.batches_in(args[0]))
        if current.plan:
            index = current.plan.popleft()
        elif current.is_cut:
            raise StopIteration
        else:
            index = original(*args, **kwargs)
        if current.is_training and not current.source.may_end and current.drawn % 2:
            index = current.source.worst  # again and again, beside whatever starts late
        if isinstance(index, list):
            current.source.batch_size = max(len(index), current.source.batch_size or 0)
        if not current.is_hurried and current.drawn < _MAX_REMEMBERED:
            current.first_batches.append(index)
        current.drawn += 1
        return index

    def _consider(self, current: _Pass, length: int | None) -> None:
        guide, source = self._guide, current.source
        if not current.is_training:
            left = length and length - current.drawn
            is_evaluation = current.forwards >= _EVALUATION_BATCHES and left != 0
            if is_evaluation and guide.may_cut_evaluation(left) and self._may_end():
                self._plan_evaluation(current)
        elif source.per_step and current.drawn % source.per_step == 0:
            if guide.is_hurried or (_ranks() > 1 and not (source.has_others or self.keeps_order)):
                self._plan_training(current, source.per_step)
            elif guide.shapes_vary:
                self._scan(current, _GLANCE_SECONDS)

    def _scan(self, current: _Pass, seconds: float) -> ExampleSizes | None:
        source, dataset = current.source, loaders.dataset_of(current.iterator())
        is_done = source.sizes and source.sizes.is_complete
        if not is_done and seconds > source.scanned_seconds:
            source.sizes, source.scanned_seconds = sizes_of(dataset, seconds), seconds
        return source.sizes

    def _scores(self, current: _Pass, batches: list[Any], seconds: float) -> np.ndarray:
        if sizes := self._scan(current, seconds):
            with contextlib.suppress(TypeError, ValueError, IndexError):  # keys, and not positions
                return selection.scores_of(batches, sizes.by_field)
        current.source.sizes = None
        return np.ones((len(batches), 1))

    def _plan_evaluation(self, current: _Pass) -> None:
        if batches := current.take(_MAX_DRAWN):
            scores = self._scores(current, batches, 2 * _GLANCE_SECONDS)
            largest = selection.largest_batches(scores, None)[: selection.MAX_BATCHES // 4]
            # The last may be short, and a library may count on that.
            batches = [batches[at] for at in sorted({*largest, len(batches) - 1})]
        current.plan, current.is_cut = collections.deque(batches), True
        self.has_cut = True

    def _plan_training(self, current: _Pass, per_step: int) -> None:
        guide, source = self._guide, current.source
        may_cut = guide.is_hurried and self._may_end()
        current.is_hurried = guide.is_hurried
        # Workers have drawn ahead of the steps that have run.
        ahead = current.drawn // per_step - (self._steps - current.first_step)
        steps_left = guide.steps_left()
        most = _MAX_DRAWN if steps_left is None else max(steps_left - ahead, 0) * per_step
        if not (batches := current.take(min(most, _MAX_DRAWN))):
            return
        seconds = _SCAN_SECONDS if guide.shapes_vary else _GLANCE_SECONDS
        scores = self._scores(current, batches, seconds)
        if guide.is_hurried and not current.first_step and source.sizes:
            self._note_scores(current, scores, per_step)
        if _ranks() > 1:
            self._add_other_ranks(source, batches, scores)
        largest = selection.largest_batches(scores, source.highest)
        if largest and (source.highest is None or scores[largest[0], 0] > source.highest[0]):
            source.worst = batches[largest[0]]
        top = scores.max(0)
        source.highest = top if source.highest is None else np.maximum(top, source.highest)
        self.per_step = per_step
        if largest and per_step > 1:  # late in a step, gradients are beside it
            last = min((largest[0] // per_step + 1) * per_step, len(batches)) - 1
            batches[last], batches[largest[0]] = batches[largest[0]], batches[last]
        if not may_cut:  # all are given, and in a hurry the largest come first
            current.plan += batches
            if guide.is_hurried:
                current.plan.extendleft(batches[at] for at in largest[1:] for _ in range(2))
                source.may_end, current.covered_at = False, current.drawn + 2
            else:  # a hurry must still find them
                source.highest, source.has_others = None, True
            return
        batches[-1] = source.worst  # once more, after whatever has started late
        steps = -(-len(batches) // per_step)
        landmarks = (step - ahead for step in guide.landmarks())
        kept = selection.steps_to_keep(largest, per_step, steps, landmarks)
        for step in kept:
            current.plan += batches[step * per_step : (step + 1) * per_step]
        worst_step = largest[0] // per_step if largest else steps - 1
        through_worst = (kept.index(worst_step) + 1) * per_step
        current.covered_at = current.drawn + min(through_worst, len(current.plan))
        current.is_cut = True
        self.has_cut |= len(kept) < steps
        leader = self._leader and self._leader()
        if not (leader and leader.plan):
            self._leader = weakref.ref(current)
            for count, (before, step) in enumerate(itertools.pairwise([-1, *kept])):
                self._gaps.append((self._steps + ahead + count, step - before - 1))

    def _note_scores(self, current: _Pass, later: np.ndarray, per_step: int) -> None:
        sizes, steps = current.source.sizes, len(current.first_batches) // per_step
        if steps and sizes and sizes.is_complete and not self.scores:
            first = selection.scores_of(current.first_batches[: steps * per_step], sizes.by_field)
            mean = per_step * np.concatenate([first, later]).mean(0)
            self.scores = EpochScores(first.reshape(steps, per_step, -1).sum(1), mean)

    def _add_other_ranks(self, source: _Source, batches: list[Any], scores: np.ndarray) -> None:
        """Put in the worst batch that another rank could draw, from any part of the data."""
        counts = {len(each) if isinstance(each, list) else 0 for each in batches[:-1]}
        if source.sizes and len(counts) == 1 and (count := counts.pop()):
            order = np.random.default_rng(0).permutation(len(source.sizes.by_field))
            others = np.resize(order, (-(-len(order) // count), count)).tolist()
            theirs = selection.scores_of(others, source.sizes.by_field)
            if theirs[worst := theirs[:, 0].argmax(), 0] > scores[:, 0].max():
                at = scores[:, 0].argmax()
                batches[at], scores[at] = others[worst], theirs[worst]

    def _next_streamed(self, current: _Pass, draw: Any) -> Any:
        """A stream has no indices, so its batches are read, and only the largest yet are given."""
        guide, source = self._guide, current.source
        if not current.is_training:
            is_long = self._steps and current.forwards >= _EVALUATION_BATCHES
            if is_long and guide.may_cut_evaluation(None) and self._may_end():
                self.has_cut = True
                raise StopIteration
        if not (current.is_training and source.per_step and guide.is_hurried):
            return self._noted(current, draw())[0]
        per_step, steps_left = source.per_step, guide.steps_left()
        # One step is left for the last, which a trainer ends with its evaluation and its saving.
        most = _MAX_DRAWN if steps_left is None else (steps_left - 2) * per_step
        dropped, began = 0, time.monotonic()
        try:
            while not current.is_scanned:
                is_alike = current.alike >= _MIN_ALIKE and not guide.shapes_vary
                source.is_covered |= is_alike or dropped >= most
                seconds = source.scanned_seconds + time.monotonic() - began
                if source.is_covered or seconds > _SCAN_SECONDS:
                    current.is_scanned = source.is_stream_read = True
                    break
                batch, is_largest = self._noted(current, draw())
                if is_largest:
                    return batch
                dropped += 1
        finally:
            source.scanned_seconds += time.monotonic() - began
            self.per_step, self.has_cut = per_step, self.has_cut or dropped > 0
            self._gaps.append((self._steps + 1, dropped // per_step))
        may_end = current.repeats >= per_step and current.given % per_step == 0
        if may_end and steps_left is None and self._may_end():
            self.has_cut = True
            raise StopIteration
        current.repeats += 1  # beside whatever has started late
        return copy.copy(source.worst)

    def _noted(self, current: _Pass, batch: Any) -> tuple[Any, bool]:
        size, source = size_of(batch), current.source
        current.alike = current.alike + 1 if size == source.largest_size else 0
        if is_largest := size > source.largest_size:
            source.largest_size, source.worst = size, copy.copy(batch)
        return batch, is_largest

    def _may_end(self) -> bool:
        """Whether the script is ready for the pass to end. A bare `next` may not be."""
        return self._guide.has_trainer or next(_loop_instructions(), None) == "FOR_ITER"


def _loop_instructions() -> Iterator[str]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if is_users(code.co_filename) and not code.co_flags & inspect.CO_GENERATOR:
            yield dis.opname[code.co_code[frame.f_lasti]]


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
