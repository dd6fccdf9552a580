"""The answers of `fit` for a command, in the order in which they are shown."""

from __future__ import annotations

import itertools
import math

from inspector.results.errors import InspectorError
from inspector.results.fit_schema import FitDocument
from inspector.results.names import line_text
from inspector.results.notices import add_notices, notice, notices_of
from inspector.results.progress import Counting, Progress
from inspector.results.run import Run
from inspector.studies.fit.command.remedies import add_remedies, add_remedy_at_home
from inspector.studies.fit.command.trials import CommandTrials
from inspector.studies.fit.command.varying import add_sizes, varied_option

_OF_WATCH_ONLY = ("out_of_memory", "script_raised")  # the verdict says these


class CommandFitting:
    """One `fit` of a command. Making it gives the verdict, and `search` adds to `document`."""

    def __init__(self, trials: CommandTrials, varied: str | None, margin_percent: float) -> None:
        self._trials = trials
        first = trials.first
        if first.verdict is None or first.document is None:
            raise InspectorError(first.error_with_output)
        run, verdict = first.document, first.verdict
        self.run = Run(run)
        self._varied = varied_option(trials.job, first, varied)
        self.document = FitDocument(
            format="inspector-fit",
            version=1,
            model=run["script"]["name"],
            environment=run["environment"],
            job=None,
            fits=verdict.fits,
            needed_bytes=verdict.needed_bytes,
            capacity_bytes=verdict.capacity_bytes,
            allocated_bytes=verdict.allocated_bytes if verdict.is_complete else None,
            reserved_bytes=verdict.reserved_bytes if verdict.is_complete else None,
            outside_bytes=verdict.outside_bytes,
            at_peak=run["at_peak"],
            varied=self._varied.name if self._varied else None,
            size=self._varied.size if self._varied else None,
            margin_percent=margin_percent,
            recommended=None,
            largest=None,
            remedies=[],
            not_enough=[],
            command=list(trials.job.command),
            not_reached=run["not_reached"],
            moments=sorted(run["script"].get("moments", []), key=lambda each: -each["peak_bytes"]),
            moment=verdict.moment,
            ran_out=verdict.ran_out,
            at_least_bytes=verdict.at_least_bytes,
            stages=run["script"].get("stages", []),
            step_seconds=first.step_seconds,
            step_time=run.get("step_time"),
            planned_steps=run["script"].get("planned_steps") or None,
            job_seconds=self.run.job_seconds,
            recommended_time_percent=None,
            gpus=[],
            layouts=[],
            layout_search=None,
            notices=[],
            notice_codes=[],
        )
        notices = [each for each in notices_of(run) if each.code not in _OF_WATCH_ONLY]
        if verdict.ran_out and run["out_of_memory"] and not trials.is_emulated:
            source = line_text(verdict.ran_out["source"]) or "an unknown line"
            notices.append(notice("ran_out", source=source))
        add_notices(self.document, [*trials.notices, *notices])
        # No size and no remedy can be vouched for if a size in the model was made up.
        self._can_search = not math.isinf(verdict.missing_bytes)

    def search(self, tries_remedies: bool, progress: Progress) -> None:
        """Add the largest size, and the remedies of a job that does not surely fit."""
        if not self._can_search:
            return
        if self._varied:
            self._count_trials(progress, f"Finding the largest {self._varied.name}")
            add_sizes(self._trials, self._varied, self.document)
        if tries_remedies and not self.document["fits"]:
            self._count_trials(progress, "Trying remedies")
            add_remedies(self._trials, self.document)

    def find_remedy_at_home(self) -> None:
        if self._can_search:
            add_remedy_at_home(self._trials, self.document)

    def _count_trials(self, progress: Progress, phase: str) -> None:
        counter = itertools.count(1)
        self._trials.on_trial = lambda: progress(Counting(phase, "runs"), next(counter), None)
