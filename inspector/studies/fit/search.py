"""Choosing the remedies to try, alone and combined, so that few runs are wasted."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

from inspector.emulation.catalogue import CATALOGUE
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.studies.fit.bench import Bench
from inspector.studies.fit.changes import ApplicableChanges, Change, sharded, with_all
from inspector.studies.fit.elsewhere import measure_elsewhere
from inspector.studies.fit.job import JobOutcome

_MAX_RANKS = 1024
_TRIES = 3  # of more ranks, of more checkpointed blocks, and of larger GPUs


class TriedRemedy(NamedTuple):
    job: Job
    trial: JobOutcome
    largest: int | None = None  # only if it was found in another process


class RemedySearch:
    """`fitting` gets the remedies to offer, and `short` those that were not enough."""

    def __init__(self, bench: Bench, job: Job, varied: str | None) -> None:
        self._bench, self._job, self._varied = bench, job, varied
        self._trial = bench.measure(job)
        self._room = bench.capacity_bytes - self._trial.outside_bytes
        self.is_too_large = self._is_too_large(self._trial)
        self.fitting: dict[str, TriedRemedy] = {}
        self.short: dict[str, TriedRemedy] = {}
        self.failures: dict[str, tuple[Job, str]] = {}
        self.anatomy_error: str | None = None
        try:
            self._changes = ApplicableChanges(job, bench.anatomy(job))
        except InspectorError as error:  # on a real GPU, the weights may not fit
            self._changes, self.anatomy_error = ApplicableChanges(job, None), str(error)

    def run(self) -> None:
        if not self.is_too_large:
            self._offer_keeping_results()
        has_one = bool(self.fitting)
        for job in self._changing_results():
            if not self._offer(job, is_alone=True) and not has_one:
                self._combine(job, self._changes.at_any_batch(), prunes=False)
        if self._job.generate is None:
            self._offer_sharding()
        self._offer_larger_gpu()

    def _offer_keeping_results(self) -> None:
        job, changes = self._job, self._changes
        for change in changes.alone():
            self._offer(change(job), is_alone=True)
        if all(each.job.accumulate == job.accumulate for each in self.fitting.values()):
            self._combine(job, changes.at_any_batch(), prunes=True)
        self._combine(job, changes.at_the_same_batch(), prunes=True)
        self._offer_fewer_checkpoints()
        if self._varied == "seq":  # the longest that this GPU allows. A batch can be split
            self._offer(with_all(job, changes.at_the_same_batch()))

    def _measure(self, job: Job) -> JobOutcome | None:
        if job.key not in self.failures:
            try:
                return self._bench.measure(job)
            except InspectorError as error:
                self.failures[job.key] = job, str(error)
        return None

    def _fits(self, job: Job) -> bool:
        trial = self._measure(job)
        return trial is not None and trial.fits

    def _offer(self, job: Job, is_alone: bool = False) -> bool:
        if job == self._job or (trial := self._measure(job)) is None:
            return False
        if trial.fits:
            job = self._with_largest_micro_batch(job)
            self.fitting[job.key] = TriedRemedy(job, self._bench.measure(job))
        elif is_alone:
            self.short[job.key] = TriedRemedy(job, trial)
        return trial.fits

    def _is_too_large(self, trial: JobOutcome) -> bool:
        return (trial.lasting_bytes or 0) > self._room

    def _with_largest_micro_batch(self, job: Job) -> Job:
        """`job` fits. If it has split the batch, that was into the smallest parts."""
        if (
            job.keywords.get("batch") == self._job.keywords.get("batch")
            or job.ranks != self._job.ranks
        ):
            return job
        jobs = [self._changes.with_batch(job, size) for size in self._changes.micro_batches]
        first_failing = bisect.bisect_left(jobs, True, lo=1, key=lambda each: not self._fits(each))
        return jobs[first_failing - 1]

    def _combine(self, start: Job, changes: list[Change], prunes: bool) -> None:
        """Add remedies until it fits. Then leave out those that it can do without."""
        if (trial := self._measure(start)) is None or self._is_too_large(trial):
            return
        chosen: list[Change] = []
        for change in changes:
            if (trial := self._measure(with_all(start, [*chosen, change]))) is None:
                continue
            chosen.append(change)
            if trial.fits:
                break
        else:
            self._offer(with_all(start, chosen), is_alone=not self.fitting)
            return
        for change in reversed(chosen[:-1]) if prunes else ():
            others = [each for each in chosen if each is not change]
            chosen = others if self._fits(with_all(start, others)) else chosen
        self._offer(with_all(start, chosen))

    def _offer_fewer_checkpoints(self) -> None:
        """Each block that is checkpointed saves about as much as the others."""
        whole = [
            f
            for f in self.fitting.values()
            if f.job.remedies.get("checkpointed", 0) and "offload" not in f.job.remedies
        ]
        if not whole:
            return
        job, trial, _ = min(whole, key=lambda each: each.trial.seconds or 0)
        without = self._measure(job.with_remedies(checkpointed=0))
        if not (without and without.pass_bytes and trial.pass_bytes):
            return
        count, saved = job.remedies.get("checkpointed", 0), without.pass_bytes - trial.pass_bytes
        least = math.ceil(count * (without.pass_bytes - self._room) / saved) if saved > 0 else count
        for blocks in range(max(least, 1), count, math.ceil(count / 16))[:_TRIES]:
            if self._offer(job.with_remedies(checkpointed=blocks)):
                return

    def _offer_sharding(self) -> None:
        base = self._job
        if base.shard == "tp" or (base.ranks and not base.shard) or "quantize" in base.keywords:
            return
        for job in (base, with_all(base, self._changes.beside_sharding())):
            for ranks in self._ranks_to_try(job):
                if self._offer(sharded(job, ranks)):
                    return

    def _ranks_to_try(self, job: Job) -> list[int]:
        """Those at which a rank's share of the weights and of the batch could fit."""
        now, trial = job.ranks or 1, self._measure(job)
        counts = [now * 2**power for power in range(job.shard != "ddp", _MAX_RANKS.bit_length())]
        counts = [count for count in counts if 1 < count <= _MAX_RANKS]
        if trial is None or trial.pass_bytes is None or trial.lasting_bytes is None:
            return counts[:_TRIES]
        whole = trial.lasting_bytes * (now if job.shard == "fsdp" else 1)
        activations = max(trial.pass_bytes - trial.lasting_bytes, 0)
        batch = job.keywords.get("batch", 1)

        def could_fit(ranks: int) -> bool:
            share = sharded(job, ranks).keywords.get("batch", 1) / batch
            return whole / ranks + activations * share < self._room

        return list(filter(could_fit, counts))[:_TRIES]

    def _offer_larger_gpu(self) -> None:
        need, tries = max(self._trial.allocated_bytes or 0, self._room), 0
        for gpu in sorted(CATALOGUE.values(), key=lambda each: each.memory_bytes):
            if gpu.usable_bytes <= need or (tries := tries + 1) > _TRIES:
                continue
            job = self._job.changed(gpu=gpu.name)
            self._bench.on_trial()
            try:
                trial, largest = measure_elsewhere(job, self._varied)
            except InspectorError as error:
                self.failures[job.key] = job, str(error)
                continue
            if trial.fits:
                self.fitting[job.key] = TriedRemedy(job, trial, largest)
                return
            if gpu.capability[0] >= 8:  # an older one lacks kernels, and may need far more
                need = max(need, trial.allocated_bytes or 0)

    def _changing_results(self) -> Iterator[Job]:
        """Each alone, and then each on top of the last, while the weights are too large."""
        job, shrinking = self._job, self._changes.shrinking_weights()
        for change in (*self._changes.autocast(), *shrinking):
            yield change(job)
        for change in shrinking if self.is_too_large else ():
            trial = self._measure(job := change(job))
            if trial and not self._is_too_large(trial):
                yield job
                return
