"""The three answers of `fit`, in the order in which they are shown."""

from __future__ import annotations

import contextlib
import math

from inspector.jobs.job import Job
from inspector.jobs.layout import has_stages
from inspector.jobs.runner import Runner
from inspector.remedies.combination import Combination
from inspector.remedies.kinds.released_outputs import ReleasedOutputs
from inspector.remedies.remedy import ModelStructure
from inspector.results import fit_schema
from inspector.results.errors import InspectorError
from inspector.results.notices import Notice, add_notices, missing_bytes, notice
from inspector.results.progress import Counting, Progress
from inspector.results.result import document_of
from inspector.results.schema import Environment
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.pipeline_remedies import find_pipeline_remedies
from inspector.studies.fit.ranking import Offer, ranked
from inspector.studies.fit.search import RemedySearch, TriedRemedy
from inspector.studies.fit.sizes import no_size_remedy
from inspector.studies.fit.trials import Trials, acts_on_modules


class Fitting:
    """One `fit`. Making it gives the verdict, and each method adds to `document`."""

    def __init__(
        self,
        runner: Runner,
        job: Job,
        varied: str | None,
        margin_percent: float,
        trials: Trials | None = None,
    ) -> None:
        self._trials = trials = trials or Trials(runner, job, varied, margin_percent / 100)
        self._trial = trial = trials.measure_users_job()
        self._job, self._varied = trials.job, trials.varied
        self.run = trial.run
        self.document = verdict_document(
            trial, job.target, trials.target.environment, margin_percent
        )
        if self._varied:
            self.document["varied"] = self._varied
            self.document["size"] = self._job.keywords[self._varied]
        # No size and no remedy can be vouched for if a size in the model was made up.
        self.can_search = not math.isinf(missing_bytes(trial.notices))

    def begin_remedies(self) -> None:
        """Let spare cores begin the search, while the largest size is looked for."""
        if not has_stages(self._job):
            self._trials.ahead(lambda: RemedySearch(self._trials).look_ahead())

    def find_largest(self, progress: Progress) -> None:
        if self._varied is None:
            add_notices(self.document, [notice("no_size", remedy=no_size_remedy("batch"))])
            return
        self._count_trials(progress, f"Finding the largest {self._varied}")
        recommended, largest = self._trials.sizes(self._job, is_rough=False)
        self.document["recommended"], self.document["largest"] = recommended.size, largest.size
        if self._varied == "batch" and recommended.size not in (0, self.document["size"]):
            job = self._job.with_keywords(batch=recommended.size)
            percent = self._extra_time(job, self._trials.attempt(job))
            self.document["recommended_time_percent"] = percent
        at_largest = self._job.with_keywords(**{self._varied: largest.size})
        tried = self._trials.measure if at_largest == self._job else self._trials.attempt
        if largest.size and tried(at_largest).is_tight:
            add_notices(
                self.document, [notice("tight_fit", size=f"{self._varied} {largest.size:,}")]
            )
        if largest.obstacle:
            size = f"{self._varied} {largest.size:,}"
            add_notices(self.document, [_not_limited(size, largest.obstacle)])

    def skip_sizes(self) -> None:
        """Look for no largest sizes, which take most of the runs."""
        self._varied = self._trials.varied = None

    def find_remedies(self, progress: Progress) -> None:
        self._count_trials(progress, "Trying remedies")
        if has_stages(self._job):
            find_pipeline_remedies(self._trials, self.document)
            return
        search = RemedySearch(self._trials)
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
        # The spare cores have begun with the first.
        rows = [(remedy, self._row(remedy, found)) for remedy, found in reversed(remedies)][::-1]
        self.document["remedies"] = _ranked(rows)
        notices += dict.fromkeys(each for remedy, _ in rows for each in remedy.notices())
        self.document["not_enough"] = [
            fit_schema.ShortRemedyRow(remedy=self._words(job), needed_bytes=trial.needed_bytes)
            for job, trial in search.short.values()
        ]
        for remedy, found in remedies if self._varied else ():
            _, largest = self._trials.sizes(found.job)
            if largest.obstacle:
                size = f"{self._varied} {largest.size:,} with {remedy.words()}"
                notices.append(_not_limited(size, largest.obstacle))
        reasons = {reason: job for job, reason in reversed(search.failures.values())}
        notices += (
            notice("remedy_failed", remedy=self._words(job), reason=reason)
            for reason, job in reasons.items()
        )
        if self._trials.is_emulated and any(
            row["extra_time_percent"] is not None for _, row in rows
        ):
            notices.append(notice("estimated_times"))
        add_notices(self.document, notices)

    def find_remedy_at_home(self) -> None:
        """Only the best that needs no other GPU, and without its sizes."""
        if not self.can_search:
            return
        self.skip_sizes()
        if has_stages(self._job):
            find_pipeline_remedies(self._trials, self.document)
            del self.document["remedies"][1:]
            return
        search = RemedySearch(self._trials)
        search.run(wants_one_at_home=True)
        remedies = [(self._remedy(each.job), each) for each in search.fitting.values()]
        rows = [(remedy, self._row(remedy, found, is_brief=True)) for remedy, found in remedies]
        self.document["remedies"] = _ranked(rows)[:1]

    def _count_trials(self, progress: Progress, phase: str) -> None:
        count = 0

        def on_trial() -> None:
            nonlocal count
            progress(Counting(phase, "runs"), count := count + 1, None)

        self._trials.on_trial = on_trial

    def _remedy(self, job: Job) -> Combination:
        with contextlib.suppress(InspectorError):
            return Combination(self._job, job, self._trials.structure(job))
        return Combination(self._job, job, ModelStructure())

    def _words(self, job: Job) -> str:
        """A remedy's words, without surveying a model whose parts they do not count."""
        if acts_on_modules(job):
            return self._remedy(job).words()
        return Combination(self._job, job, ModelStructure()).words()

    def _row(
        self, remedy: Combination, finding: TriedRemedy, is_brief: bool = False
    ) -> fit_schema.RemedyRow:
        job, trial = finding
        assert trial.needed_bytes
        recommended, largest = self._trials.sizes(job) if self._varied else (None, None)
        return fit_schema.RemedyRow(
            remedy=remedy.words(),
            needed_bytes=trial.needed_bytes,
            recommended=recommended and recommended.size,
            largest=largest and largest.size,
            extra_time_percent=None
            if remedy.needs_other_hardware
            else self._extra_time(job, trial),
            changes_results=remedy.changes_results,
            host_bytes=trial.host_bytes,
            settings=remedy.settings,
            code=remedy.code(),
            training_arguments=(arguments := remedy.training_arguments()),
            trainer_needed_bytes=self._needed_by_trainer(job)
            if arguments and not is_brief
            else None,
            command=None,
            launch_line=None,
            changes=[],
            caveats=[],
            step_seconds=None if remedy.needs_other_hardware else self._seconds(job, trial),
        )

    def _needed_by_trainer(self, job: Job) -> int | None:
        """Trainer keeps no outputs and makes no cache, so it mostly needs less than the loop."""
        with contextlib.suppress(InspectorError):
            released = ReleasedOutputs(self._job, ModelStructure()).change(job)
            return self._trials.measure(released).needed_bytes
        return None

    def _seconds(self, job: Job, trial: JobOutcome) -> float | None:
        """The time of as many examples as one step of the user's job has."""
        return trial.seconds and trial.seconds * _examples(self._job) / _examples(job)

    def _extra_time(self, job: Job, trial: JobOutcome) -> float | None:
        """How much longer as many examples take, in percent. None if a job has no time."""
        before, after = self._trial.seconds, self._seconds(job, trial)
        return round(100 * (after / before - 1), 1) if before and after else None


def verdict_document(
    trial: JobOutcome, model: str, environment: Environment, margin_percent: float
) -> fit_schema.FitDocument:
    """The answer of one trial. A tracked one has its own `model` and `environment`."""
    run = document_of(trial.run) if trial.run else None
    document = fit_schema.FitDocument(
        format="inspector-fit",
        version=1,
        model=run["module_types"].get("base_model.model", run["model"]) if run else model,
        environment=run["environment"] if run else environment,
        job=trial.record,
        fits=trial.verdict,
        needed_bytes=trial.needed_bytes,
        capacity_bytes=trial.capacity_bytes,
        allocated_bytes=trial.allocated_bytes,
        reserved_bytes=trial.reserved_bytes,
        outside_bytes=trial.outside_bytes,
        at_peak=run["at_peak"] if run else None,
        varied=None,
        size=None,
        margin_percent=margin_percent,
        recommended=None,
        largest=None,
        remedies=[],
        not_enough=[],
        command=None,
        not_reached=[],
        moments=[],
        moment=None,
        ran_out=None,
        at_least_bytes=None,
        stages=[*trial.stages],
        step_seconds=trial.seconds,
        step_time=trial.step_time,
        planned_steps=None,
        job_seconds=None,
        recommended_time_percent=None,
        gpus=[],
        layouts=[],
        layout_search=None,
        notices=[],
        notice_codes=[],
    )
    add_notices(document, trial.notices)
    return document


def _ranked(rows: list[tuple[Combination, fit_schema.RemedyRow]]) -> list[fit_schema.RemedyRow]:
    return ranked([Offer(row, each.needs_other_hardware, each.complexity) for each, row in rows])


def _examples(job: Job) -> int:
    batch = job.keywords.get("batch")
    return (batch if type(batch) is int and batch > 0 else 1) * job.accumulate


def _not_limited(size: str, obstacle: str) -> Notice:
    return notice("not_limited_by_memory", size=size, reason=obstacle.rstrip("."))
