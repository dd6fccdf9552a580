"""The three answers of `fit`, in the order in which they are shown."""

from __future__ import annotations

import contextlib

from inspector.jobs.job import Job
from inspector.remedies.combination import Combination
from inspector.remedies.remedy import ModelStructure
from inspector.results import fit_schema
from inspector.results.errors import InspectorError
from inspector.results.notices import add_notices, notice
from inspector.results.optimizers import find_optimizer
from inspector.results.progress import Counting, Progress
from inspector.results.result import document_of
from inspector.runtime.environment import describe_environment
from inspector.studies.fit.bench import Bench
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.search import RemedySearch, TriedRemedy
from inspector.studies.fit.sizes import largest_of, no_size_remedy, with_sizes

_NEGLIGIBLE_BYTES = 2 * 2**20  # one segment of small blocks


class Fitting:
    """Each method adds to `document`."""

    def __init__(self, job: Job, varied: str | None) -> None:
        job = job.changed(
            optimizer=find_optimizer(job.optimizer, dict(job.optimizer_keywords)).name
        )
        self._bench = bench = Bench(job.target)
        self._job, self._varied = with_sizes(bench, job, varied)
        self._trial = trial = bench.measure(self._job, is_tracked=True)
        self.run = bench.run
        run = document_of(self.run) if self.run else None
        self.document = fit_schema.FitDocument(
            format="inspector-fit",
            version=1,
            model=run["module_types"].get("base_model.model", run["model"]) if run else job.target,
            environment=run["environment"] if run else describe_environment(bench.device, False),
            fits=trial.fits,
            needed_bytes=trial.needed_bytes,
            capacity_bytes=bench.capacity_bytes,
            allocated_bytes=trial.allocated_bytes,
            reserved_bytes=trial.reserved_bytes,
            outside_bytes=trial.outside_bytes,
            at_peak=run["at_peak"] if run else None,
            varied=self._varied,
            size=self._job.keywords[self._varied] if self._varied else None,
            largest=None,
            remedies=[],
            not_enough=[],
            notices=[],
            notice_codes=[],
        )
        add_notices(self.document, trial.notices)

    def find_largest(self, progress: Progress) -> None:
        if self._varied is None:
            add_notices(self.document, [notice("no_size", remedy=no_size_remedy("batch"))])
            return
        self._count_trials(progress, f"Finding the largest {self._varied}")
        largest = largest_of(self._bench, self._job, self._varied)
        self.document["largest"] = largest.size
        at_largest = self._job.with_keywords(**{self._varied: largest.size})
        if largest.size and self._bench.attempt(at_largest).is_tight:
            add_notices(
                self.document, [notice("tight_fit", size=f"{self._varied} {largest.size:,}")]
            )
        if largest.obstacle:
            size, reason = f"{self._varied} {largest.size:,}", largest.obstacle.rstrip(".")
            add_notices(self.document, [notice("not_limited_by_memory", size=size, reason=reason)])

    def find_remedies(self, progress: Progress) -> None:
        self._count_trials(progress, "Trying remedies")
        search = RemedySearch(self._bench, self._job, self._varied)
        notices = []
        if search.is_too_large:
            what = "weights" if self._job.generate else "weights, gradients and optimizer state"
            if self._trial.pass_bytes:
                notices.append(notice("too_large", what=what, bytes=self._trial.lasting_bytes))
            else:
                notices.append(notice("too_large_unmeasured", what=what))
        else:
            notices += search.notices
        search.run()
        remedies = [(self._remedy(each.job), each) for each in search.fitting.values()]
        rows = [(remedy, self._row(remedy, finding)) for remedy, finding in remedies]
        rows.sort(key=lambda pair: _cost(*pair))
        self.document["remedies"] = [row for _, row in rows]
        self.document["not_enough"] = [
            fit_schema.ShortRemedyRow(
                remedy=self._remedy(job).words(), needed_bytes=trial.needed_bytes
            )
            for job, trial, _ in search.short.values()
        ]
        reasons = {reason: job for job, reason in reversed(search.failures.values())}
        notices += (
            notice("remedy_failed", remedy=self._remedy(job).words(), reason=reason)
            for reason, job in reasons.items()
        )
        if self._bench.gpu and any(row["extra_time_percent"] is not None for _, row in rows):
            notices.append(notice("estimated_times"))
        add_notices(self.document, notices)

    def finish(self) -> None:
        if (left := self._bench.leftover_bytes) > _NEGLIGIBLE_BYTES:
            add_notices(self.document, [notice("left_between_runs", bytes=left)])

    def _count_trials(self, progress: Progress, phase: str) -> None:
        count = 0

        def on_trial() -> None:
            nonlocal count
            progress(Counting(phase, "runs"), count := count + 1, None)

        self._bench.on_trial = on_trial

    def _remedy(self, job: Job) -> Combination:
        with contextlib.suppress(InspectorError):
            return Combination(self._job, job, self._bench.anatomy(job))
        return Combination(self._job, job, ModelStructure())

    def _row(self, remedy: Combination, finding: TriedRemedy) -> fit_schema.RemedyRow:
        job, trial, largest = finding
        if self._varied and job.gpu is None:
            largest = largest_of(self._bench, job, self._varied, is_rough=True).size
        assert trial.needed_bytes
        return fit_schema.RemedyRow(
            remedy=remedy.words(),
            needed_bytes=trial.needed_bytes,
            largest=largest,
            extra_time_percent=None
            if remedy.needs_other_hardware
            else self._extra_time(job, trial),
            changes_results=remedy.changes_results,
            host_bytes=trial.host_bytes,
            settings=remedy.settings,
            code=remedy.code(),
            training_arguments=remedy.training_arguments(),
        )

    def _extra_time(self, job: Job, trial: JobOutcome) -> float | None:
        """For as many examples. A real GPU has no time for the job that does not fit it."""
        if not (trial.seconds and self._trial.seconds):
            return None
        turns = (
            self._job.keywords.get("batch", 1) / job.keywords.get("batch", 1) if job.generate else 1
        )
        return round(100 * (turns * trial.seconds / self._trial.seconds - 1), 1)


def _cost(remedy: Combination, row: fit_schema.RemedyRow) -> tuple[object, ...]:
    """More or larger GPUs cost money, and so come after what only costs time."""
    time = row["extra_time_percent"]
    return row["changes_results"], remedy.needs_other_hardware, time or 0, len(row["settings"])
