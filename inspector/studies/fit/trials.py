"""Asking the runner for `fit`'s trials, each only once, and some ahead of when they are needed."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from inspector import emulation
from inspector.jobs.job import Job
from inspector.jobs.layout import layout_of
from inspector.jobs.runner import Runner
from inspector.jobs.tasks import Task
from inspector.remedies.kinds.chunked_loss import ChunkedLoss
from inspector.remedies.kinds.chunked_tokens import ChunkedTokens
from inspector.remedies.kinds.expandable_segments import ExpandableSegments
from inspector.remedies.remedy import GradientComparison, ModelStructure
from inspector.results.errors import InspectorError
from inspector.results.notices import notice
from inspector.studies.fit.job import MAX_STEPS, Conditions, JobOutcome, TargetFacts
from inspector.studies.fit.largest import MAX_SIZE, NEXT_SHARE, Largest, find_largest
from inspector.studies.fit.oversized import refuted
from inspector.studies.fit.sizes import as_pretrained, with_sizes
from inspector.studies.fit.stages import pipeline_trial

_SHARES = {"batch": 1.002, "seq": 1.01}  # the largest is exact to this factor
# A step in slices takes longer the more there are, and a small model can have thousands.
SLICING = frozenset({ChunkedLoss.name, ChunkedTokens.name})
_MAX_BATCH_GROWTH = 16
_SURVEYED = {"batch": 2, "seq": 64}  # at most; batch norm needs two examples


def acts_on_modules(job: Job) -> bool:
    """Whether applying or naming the job's remedies takes the structure of its model."""
    return bool(job.remedies.keys() - {ExpandableSegments.name})


class Trials:
    """The trials of one `fit`. Any thread may ask, and gets the answer that a single one would.

    A job that names no GPU runs where the user's does. An emulated GPU can go on past its capacity,
    and so tells how much a job would need.
    """

    def __init__(
        self,
        runner: Runner,
        job: Job,
        varied: str | None,
        margin: float,
        also_on: tuple[str, ...] = (),
        target: TargetFacts | None = None,
    ) -> None:
        """`margin` is the share of the GPU's memory that a remedy or a size has to leave free.

        The GPUs of `also_on` will borrow these trials. `target` saves importing it once more.
        """
        self._also_on = also_on
        self._runner, self._home, self.margin = runner, job, margin
        self._lock = threading.Lock()
        self._answers: dict[Hashable, Future[Any]] = {}
        self._spare = runner.threads(runner.workers - 1) if runner.workers > 1 else None
        self._for_stages = runner.threads(runner.workers)
        self.on_trial: Callable[[], None] = lambda: None
        self.is_emulated = bool(job.gpu or emulation.emulated_gpu())
        self.target: TargetFacts = target or self._run("describe_target", job)
        anywhere = job.changed(device=None, gpu=None, gpu_memory=None)
        self.job, self.varied = with_sizes(
            self.target, as_pretrained(self.target, anywhere), varied
        )

    def ahead(self, search: Callable[..., object], *arguments: Any) -> None:
        """Run a search on a spare core, so that its trials are done when it is called again."""
        if self._spare:
            self._spare.submit(search, *arguments)

    def measure_users_job(self) -> JobOutcome:
        """The first trial. It switches the cache off for good if the model cannot train with it."""
        try:
            return self.measure(self.job, is_tracked=True)
        except InspectorError:
            ours = [key for key in self.target.settings if key in self.job.keywords]
            if not ours or any(key in self._home.keywords for key in ours):
                raise
        self.job = self.job.with_keywords(**dict.fromkeys(ours, False))
        trial = self.measure(self.job, is_tracked=True)
        return trial._replace(notices=(*trial.notices, notice("cache_switched_off")))

    def measure(self, job: Job, is_tracked: bool = False) -> JobOutcome:
        """Whether a job fits, and what it needs."""
        return self._once(("measure", job.key), lambda: self._measure(job, is_tracked))

    def _measure(self, job: Job, is_tracked: bool) -> JobOutcome:
        if absurd := refuted(job, self._unhindered):
            return absurd
        trial = self._unhindered(job, is_tracked)
        is_remedy = job != self.job  # which must not be tight, if there is a margin
        if trial.fits or not self._is_unlimited(job) or (is_remedy and self.margin):
            return trial
        # When it is short of memory, the allocator gives cached blocks back and tries again.
        could_fit = (trial.allocated_bytes or 0) + trial.outside_bytes <= trial.capacity_bytes
        if could_fit and (tight := self.attempt(job)).fits:
            return tight._replace(run=trial.run, asked_at=trial.asked_at)
        return trial

    def _is_unlimited(self, job: Job) -> bool:
        return self.is_emulated or job.gpu is not None

    def _unhindered(self, job: Job, is_tracked: bool = False) -> JobOutcome:
        return self._trial(job, Conditions(self._is_unlimited(job), is_tracked=is_tracked))

    def attempt(self, job: Job, steps: int = MAX_STEPS) -> JobOutcome:
        """Whether a job fits, without what it needs. One that does not fit ends early."""
        return self._trial(job, Conditions(False, steps))

    def sizes(self, job: Job, is_rough: bool = True) -> tuple[Largest, Largest]:
        """The largest `varied` size that leaves the margin free, and the largest that fits.

        Rough ones are within 3%, from fewer steps.
        """
        varied, trial = self.varied, self.measure(job)
        assert varied
        # Expandable segments are steady soonest.
        steps = (2 if ExpandableSegments.name in job.remedies else 3) if is_rough else MAX_STEPS
        known = {job.keywords[varied]: trial}
        if trial.smaller is not None:  # the search must not start from an absurd size
            start = job.with_keywords(**{varied: trial.smaller[varied]})
            if start != job:
                return self.sizes(start, is_rough)

        def attempt(size: int) -> JobOutcome:
            known[size] = self.attempt(job.with_keywords(**{varied: size}), steps)
            return known[size]

        share = NEXT_SHARE if is_rough else _SHARES[varied]
        most = MAX_SIZE
        if varied == "batch" and SLICING & job.remedies.keys():
            most = _MAX_BATCH_GROWTH * max(self.job.keywords[varied], 4)
        search = functools.partial(find_largest, attempt, known, trial.capacity_bytes, share)
        largest = search(0, most)
        if not (self.margin and largest.size):
            return largest, largest
        if largest.obstacle and known[largest.size].leaves(self.margin):
            return largest, largest
        return search(self.margin, most), largest

    def structure(self, job: Job) -> ModelStructure:
        """What the job's model is made of, found at a small size, unwrapped and uncompiled."""
        # The user's own sizes, so that the answer does not depend on which job asks first.
        sizes = {name: size for name, size in self.job.keywords.items() if name in _SURVEYED}
        whole = Job(job.target, {**job.keywords, **sizes}, job.dtype, self.job.autocast)
        small = whole.with_keywords(**{name: min(sizes[name], _SURVEYED[name]) for name in sizes})

        def surveyed() -> ModelStructure:
            with contextlib.suppress(InspectorError):  # a model may need its full length
                return self._run("survey", small)
            return self._run("survey", whole)

        structure: ModelStructure = self._once(("survey", whole.key), surveyed)
        return structure._replace(comparison=self.comparison())

    def comparison(self) -> GradientComparison:
        """Which remedies keep the results of the user's job."""

        def compared() -> GradientComparison:
            try:
                return self._run("compare_results", self.job)
            except InspectorError as error:  # its process died
                return GradientComparison(obstacle=str(error))

        return GradientComparison() if self.job.generate else self._once("comparison", compared)

    def _trial(self, job: Job, conditions: Conditions) -> JobOutcome:
        if not ((layout := layout_of(job)) and layout.pp > 1):
            return self._of_one_rank(job, conditions)
        trial = functools.partial(
            pipeline_trial, job, layout, conditions, self._of_one_rank, self._for_stages
        )
        return self._once(("pipeline", job.key, conditions), trial)

    def _of_one_rank(self, job: Job, conditions: Conditions) -> JobOutcome:
        def tried() -> JobOutcome:
            structure = self.structure(job) if acts_on_modules(job) else None
            with self._lock:
                self.on_trial()
            # Later trials would only repeat the warnings of the first, which is the tracked one.
            lent = conditions._replace(also_on=self._also_on)
            return self._run("run_trial", job, lent, structure, is_shown=conditions.is_tracked)

        return self._once((job.key, conditions), tried)

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        new: Future[Any] = Future()
        if (answer := self._answers.setdefault(key, new)) is new:
            try:
                new.set_result(compute())
            except BaseException as error:
                new.set_exception(error)
        return answer.result()

    def _run(self, function: str, job: Job, *arguments: Any, is_shown: bool = False) -> Any:
        home = self._home
        job = job.changed(device="cuda", writable=home.writable)
        if job.gpu is None:
            job = job.changed(gpu=home.gpu, gpu_memory=home.gpu_memory)
        task = Task(
            f"inspector.studies.fit.in_process:{function}", job, arguments, uses_terminal=is_shown
        )
        return self._runner.run(task).result()
