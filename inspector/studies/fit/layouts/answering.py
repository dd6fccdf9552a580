"""The answer of `fit --shard auto`."""

from __future__ import annotations

import sys

from inspector.jobs.job import Job
from inspector.jobs.layout import AUTO, MAX_ACCUMULATE, Layout, check_options
from inspector.jobs.runner import Runner
from inspector.results import fit_schema
from inspector.results.errors import InspectorError
from inspector.results.progress import Counting, Progress
from inspector.results.run import Run
from inspector.studies.fit.answering import verdict_document
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.layouts.candidate import LayoutCandidate
from inspector.studies.fit.layouts.code import code_for, flags_of
from inspector.studies.fit.layouts.estimator import LayoutEstimator
from inspector.studies.fit.layouts.search import (
    LayoutSearch,
    TriedLayout,
    quickest_by_mesh,
    traits_of,
)
from inspector.studies.fit.layouts.space import Wishes, candidates_for
from inspector.studies.fit.sizes import no_size_remedy
from inspector.studies.fit.trials import Trials


class LayoutFitting:
    def __init__(
        self,
        runner: Runner,
        job: Job,
        global_batch: int | None,
        margin_percent: float,
        may_checkpoint: bool = True,
    ) -> None:
        _check_options(job)
        self._runner, self._home, self._margin_percent = runner, job, margin_percent
        self._trials = Trials(runner, job, None, margin_percent / 100)
        self._wishes = _wishes_of(job, self._trials.job, global_batch)
        most_batch = max(self._wishes.global_batch // self._wishes.ranks, 2)
        self._estimator = estimator = LayoutEstimator(runner, self._trials, job, most_batch)
        given = job.shard_keywords.get("checkpoint", None if may_checkpoint else 0)
        self._search = LayoutSearch(
            estimator,
            lambda candidate: self._trials.measure(estimator.job_of(candidate)),
            (1 - margin_percent / 100) * estimator.gpu.memory_bytes,
            sys.maxsize if given is True else given,
        )

    def search(self, progress: Progress) -> None:
        search, estimator = self._search, self._estimator
        for is_wide in (False, True):
            possible = candidates_for(self._wishes, estimator.facts, is_wide)
            search.candidates = estimator.usable(possible)
            if search.expects_a_fit():
                break
        if not search.candidates:
            raise self._no_candidate()
        phase = Counting("Trying layouts", "runs")
        search.run(
            self._runner.threads(self._runner.workers),
            lambda: progress(phase, len(search.tried) + len(search.failures), None),
        )
        if not search.tried:
            candidate, reason = next(iter(search.failures.items()))
            raise InspectorError(
                f"No layout could be run. With --shard {candidate.layout}: {reason}"
            )

    def answer(self, is_tracked: bool) -> tuple[fit_schema.FitDocument, Run | None]:
        """With `is_tracked`, the first layout runs once more, for its tensors."""
        search = self._search
        listed = search.ranked() or quickest_by_mesh([t for t in search.tried if t.outcome.fits])
        first = listed[0] if listed else min(search.tried, key=_need_of)
        job, outcome = self._estimator.job_of(first.candidate), first.outcome
        if is_tracked:
            outcome = outcome._replace(run=self._tracked(job).run)
        environment = self._trials.target.environment | {"ranks": job.ranks}
        environment["nccl_bytes"] = outcome.nccl_bytes
        name = self._estimator.facts.name
        document = verdict_document(outcome, name, environment, self._margin_percent)
        others = sorted((each for each in search.tried if each not in listed), key=_need_of)
        document["layouts"] = [*map(self._row, listed)]
        document["layout_search"] = fit_schema.LayoutSearchRecord(
            global_batch=self._wishes.global_batch,
            considered=len(search.candidates),
            run=len({each.candidate.plain for each in search.tried}),
            others=[*map(self._row, others)],
            left_out=self._left_out(),
            lasting_bytes=outcome.lasting_bytes,
            code=code_for(job, self._estimator.facts, outcome) if listed else None,
        )
        return document, outcome.run

    def _tracked(self, job: Job) -> JobOutcome:
        margin, target = self._trials.margin, self._trials.target
        return Trials(self._runner, self._home, None, margin, target=target).measure(job, True)

    def _row(self, tried: TriedLayout) -> fit_schema.LayoutRow:
        candidate, outcome, _ = tried
        job, time = self._estimator.job_of(candidate), outcome.step_time
        count = job.shard_keywords.get("checkpoint", 0)
        blocks = len(self._estimator.facts.blocks)
        return fit_schema.LayoutRow(
            shard=str(job.shard),
            batch=job.keywords.get("batch"),
            accumulate=job.accumulate,
            needed_bytes=outcome.needed_bytes,
            step_seconds=outcome.seconds,
            fits=outcome.verdict,
            schedule=job.schedule,
            remedy=_checkpointing_words(count, blocks, candidate) if count else None,
            communication_seconds=time["communication_seconds"] if time else None,
            bubble_seconds=time.get("bubble_seconds") if time else None,
            shard_set=dict(job.shard_keywords),
            flags=flags_of(job),
        )

    def _left_out(self) -> list[fit_schema.LeftOut]:
        """The kinds of splitting that never worked, and any other trial that failed."""
        estimator, search = self._estimator, self._search
        reasons = {"fsdp": estimator.fsdp_obstacle} if estimator.fsdp_obstacle else {}
        if self._wishes.ranks > 1:
            facts = estimator.facts
            if not facts.blocks:
                reasons["pp"] = "The model has no repeated blocks to make stages of."
            if not any(self._wishes.ranks % n == 0 for n in facts.tensor_ranks[1:]):
                reasons["tp"] = "No number that divides --ranks divides the model's heads."
        for inner, reason in sorted(estimator.obstacles.items(), key=lambda pair: pair[0].ranks):
            keys = _keys_of(inner)
            never = [k for k in keys if not any(k in _keys_of(c.layout) for c in search.candidates)]
            if not reasons.keys() & {*never}:
                reasons[never[0] if len(keys) == 1 and never else str(inner)] = reason
        worked = {trait for each in search.tried for trait in traits_of(each.candidate)}
        for candidate, reason in sorted(search.failures.items(), key=_by_traits):
            suspects = [trait for trait in traits_of(candidate) if trait not in worked]
            if not reasons.keys() & {*suspects}:
                reasons[" with ".join(suspects) or str(candidate.layout)] = reason
        return [fit_schema.LeftOut(what=what, reason=reason) for what, reason in reasons.items()]

    def _no_candidate(self) -> InspectorError:
        ranks, examples, batch, accumulate, *_ = self._wishes
        given = f" in micro-batches of {batch:,}" if batch else ""
        given += f", {accumulate:,} to a step," if accumulate else ""
        unit = ranks * (batch or 1) * (accumulate or 1)
        remedy = f"Give --global-batch a multiple of {unit:,}, or change --ranks or --batch."
        if examples % unit == 0:
            remedy = f"A step can have {MAX_ACCUMULATE:,} micro-batches. Give a smaller one."
        obstacles = "".join(f" Left out: {x['what']}. {x['reason']}" for x in self._left_out()[:1])
        return InspectorError(
            f"No layout of {ranks:,} ranks can share out a global batch of {examples:,}{given} "
            f"for this model. {remedy}{obstacles}"
        )


def _check_options(job: Job) -> None:
    options = job.shard_keywords
    if "replicas" in options:
        raise InspectorError("--shard auto chooses the replicas. Leave --shard-set replicas out.")
    check_options(AUTO, options)
    if not (isinstance(count := options.get("checkpoint", 0), int) and count >= 0):
        raise InspectorError(
            f"Cannot checkpoint {count!r} blocks. Give --shard-set checkpoint a number, or true."
        )


def _wishes_of(given: Job, spelled_out: Job, global_batch: int | None) -> Wishes:
    """By default, the global batch is the one that `--shard fsdp` has with the same flags."""
    assert given.ranks
    batch = spelled_out.keywords.get("batch")
    if batch is None and global_batch:
        raise InspectorError(f"{given.target} has no batch to share out. {no_size_remedy('batch')}")
    if not (batch is None or (type(batch) is int and batch > 0)):
        raise InspectorError(f"batch cannot be {batch!r}. Give a whole number from 1 up.")
    chosen = {name: bool(value) for name, value in given.shard_keywords.items()}
    return Wishes(
        ranks=given.ranks,
        global_batch=global_batch or given.ranks * (batch or 1) * given.accumulate,
        batch=given.keywords.get("batch") if batch else 1,
        accumulate=given.accumulate if global_batch and given.accumulate > 1 else None,
        schedule=given.schedule,
        reshards=None if chosen.get("no_sync") else chosen.get("reshard_after_forward"),
        no_sync=chosen.get("no_sync"),
    )


def _keys_of(layout: Layout) -> list[str]:
    return [key for key, size in layout._asdict().items() if size > 1]


def _by_traits(failure: tuple[LayoutCandidate, str]) -> tuple[int, int]:
    return len(traits_of(failure[0])), failure[0].stages


def _need_of(tried: TriedLayout) -> float:
    return tried.needed_bytes or float("inf")


def _checkpointing_words(count: int, blocks: int, candidate: LayoutCandidate) -> str:
    if count is True or count >= blocks:
        return "checkpointing all blocks"
    if candidate.stages > 1:
        return f"checkpointing {count} of each stage's blocks"
    return f"checkpointing {count} of {blocks} blocks"
