"""Accumulation for a loop that has none: each batch runs in parts, whose gradients add up."""

from __future__ import annotations

import math
from collections.abc import Iterator

from inspector.jobs.job import Job
from inspector.remedies.commands.loops.base import LoopRemedy, Scripts
from inspector.remedies.commands.loops.splitting import split_step
from inspector.remedies.commands.loops.step import backwards_of, step_code
from inspector.remedies.commands.remedy import PER_BATCH
from inspector.results.loop_schema import ForwardCall
from inspector.results.schema import RunDocument


def halvings(batch: int, least: int = 1) -> Iterator[int]:
    """Ever smaller sizes, each about half of the one before."""
    while batch > least and (batch := math.ceil(batch / 2)) >= least:
        yield batch


def _first_trained(run: RunDocument) -> ForwardCall | None:
    return next((each for each in run["script"]["loop"]["calls"] if each["is_trained"]), None)


class BatchInParts(LoopRemedy):
    name, phrase = "micro_batches", "a smaller batch with accumulation"
    suits_pipelines = False

    def __init__(self, base: Job, run: RunDocument, batch: int, size: int) -> None:
        super().__init__(base, run)
        self._batch, self._size, self._parts = batch, size, math.ceil(batch / size)
        self.leaves = {each: size / batch for each in PER_BATCH if each != "input"}
        self.extra_time_percent = 4 * math.log2(self._parts)
        self._has_batch_norm = any(each["has_batch_norm"] for each in self.trained_calls)

    @classmethod
    def strengths(cls, base: Job, run: RunDocument) -> Iterator[LoopRemedy]:
        if (call := _first_trained(run)) and call["shape"]:
            batch = call["shape"][0]
            for size in halvings(batch, 2 if call["has_batch_norm"] else 1):
                yield cls(base, run, batch, size)

    def is_wanted(self) -> bool:
        first, backwards = self.trained_calls[0], backwards_of(self.loop)
        # The first dimension has to be the batch's, and not a sequence's or a pair's.
        if first["loader"] is not None:
            is_batch = self.loop["loaders"][first["loader"]]["batch_size"] in (self._batch, None)
        else:
            is_batch = not (first["may_be_sequence_first"] or self.loop["loaders"])
        # DeepSpeed counts each backward as one of its own micro-batches.
        is_counted = any("DeepSpeedEngine" in each["wrappers"] for each in self.trained_calls)
        if not is_batch or is_counted or len(backwards) != 1:
            return False
        step = step_code(Scripts(self.base, self.base), self.loop, backwards[0])
        return all(each in step.calls for each in self.trained_calls)

    def edit(self, scripts: Scripts) -> None:
        is_exact = split_step(scripts, self.loop, self._batch, self._size)
        self.changes_results = self._has_batch_norm or not is_exact
        self.drawback = 4 if not self.changes_results else 14 + 40 / self._size

    def words(self) -> str:
        return f"batch {self._size} with accumulation over {self._parts}"

    def caveat(self) -> str | None:
        if self._has_batch_norm:
            return "Batch norm then takes its statistics from each part."
        if self.changes_results:
            return "Check that your loss is the mean of the parts' losses: that was not shown."
        return None
