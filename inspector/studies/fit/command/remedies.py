"""The remedies of a command that does not fit, as the rows of `fit`'s document."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
import shlex

import numpy as np

from inspector.jobs.job import Job
from inspector.jobs.launching.command import runnable_words
from inspector.remedies.commands.catalogue import command_kinds
from inspector.remedies.commands.options import CommandOptions, difference, setup_of, text_of
from inspector.remedies.commands.options.batch_size import batch_size_option
from inspector.remedies.commands.options.files import lines_of
from inspector.remedies.commands.remedy import PER_WEIGHT, CommandRemedy
from inspector.results.errors import InspectorError, describe, listed
from inspector.results.fit_schema import FitDocument, LineChange, RemedyRow, ShortRemedyRow
from inspector.results.notices import Notice, add_notices, notice
from inspector.results.rank_tables import has_stages
from inspector.results.schema import RunDocument
from inspector.results.trace import Trace
from inspector.studies.fit.command.forecast import Forecast
from inspector.studies.fit.command.search import CommandSearch, Finding, Remedies, tier_of
from inspector.studies.fit.command.trials import CommandTrials

# What a change is worth avoiding, as a percentage of time. So the simpler wins if times are close.
_EACH_REMEDY, _A_FILE, _CODE, _EACH_LINE_OF_CODE = 5, 2, 6, 0.5
_NOTABLE = 0.05  # of the need: a remedy that could save this much is named if it cannot be tried


def add_remedies(trials: CommandTrials, document: FitDocument) -> None:
    job, run, room = trials.job, trials.first.document, trials.room_bytes()
    assert run
    remedies, faults = _proposals(job, run)
    forecast = Forecast(run, list(remedies))
    efforts = {each: effort for each, effort in remedies.items() if not each.obstacle()}
    search = CommandSearch(
        trials, job, forecast, efforts, room, _known(job, run, document, list(efforts))
    )
    search.run()
    document["remedies"] = rows = _ranked_rows(trials, search, efforts)
    document["not_enough"] = [
        ShortRemedyRow(
            remedy=_words(each.candidate.remedies), needed_bytes=each.outcome.needed_bytes
        )
        for each in search.short
    ]
    notices: list[Notice] = []
    if (lasting := _lasting_bytes(run)) > room:
        notices.append(
            notice("too_large", what="weights, gradients and optimizer state", bytes=lasting)
        )
    need = forecast.needs([]).max()
    obstacles = [
        (each.phrase, obstacle)
        for each in remedies
        if (obstacle := each.obstacle()) and forecast.needs([each]).max() < (1 - _NOTABLE) * need
    ]
    failures = [(_words(suspects), reason) for suspects, reason in search.failures]
    notices += (
        notice("remedy_failed", remedy=words, reason=reason)
        for words, reason in dict.fromkeys(obstacles + faults + failures)
    )
    if trials.is_emulated and any(row["extra_time_percent"] is not None for row in rows):
        notices.append(notice("estimated_times"))
    add_notices(document, notices if rows else [*notices, notice("no_remedy")])


def add_remedy_at_home(trials: CommandTrials, document: FitDocument) -> None:
    """Only the first that is found among those that need no other GPUs."""
    job, run = trials.job, trials.first.document
    assert run
    efforts = {
        each: effort
        for each, effort in _proposals(job, run)[0].items()
        if not (each.needs_other_hardware or each.obstacle())
    }
    forecast = Forecast(run, list(efforts))
    search = CommandSearch(trials, job, forecast, efforts, trials.room_bytes(), {})
    search.run(wants_one=True)
    document["remedies"] = _ranked_rows(trials, search, efforts)[:1]


def _ranked_rows(
    trials: CommandTrials, search: CommandSearch, efforts: dict[CommandRemedy, float]
) -> list[RemedyRow]:
    rows = [(each.candidate.remedies, _row(trials, each)) for each in search.fitting]
    return [row for _, row in sorted(rows, key=lambda pair: _order(pair[0], pair[1], efforts))]


def _lasting_bytes(run: RunDocument) -> int:
    sizes = Trace(run["trace"]).by_category
    return int(np.sum([sizes[name] for name in PER_WEIGHT], axis=0).max())


def _proposals(
    job: Job, run: RunDocument
) -> tuple[dict[CommandRemedy, float], list[tuple[str, str]]]:
    """The remedies that can be applied, with their efforts, and the kinds that met a fault."""
    efforts: dict[CommandRemedy, float] = {}
    faults = []
    for kind in command_kinds():
        if has_stages(run) and not kind.suits_pipelines:
            continue
        try:
            for remedy in kind.proposals(job, run):
                with contextlib.suppress(InspectorError):
                    if (changed := remedy.change(job)) != job:
                        efforts[remedy] = _effort(job, changed)
        except Exception as error:  # the user's files can hold anything, and other kinds may do
            faults.append((kind.phrase, f"Inspector could not work it out: {describe(error)}."))
    return efforts, faults


def _effort(job: Job, changed: Job) -> float:
    lines = difference(job, changed).lines
    code = sum(max(len(each.new), 1) for each in lines if each.path.endswith(".py"))
    return _EACH_REMEDY + (_CODE + _EACH_LINE_OF_CODE * code if code else _A_FILE if lines else 0)


def _known(
    job: Job, run: RunDocument, document: FitDocument, remedies: list[CommandRemedy]
) -> dict[CommandRemedy, bool]:
    """What the search for the largest batch has shown about smaller batches."""
    option, size = batch_size_option(CommandOptions(job, setup_of(run))), document["recommended"]
    if option is None or size is None or document["size"] != option.value:
        return {}
    if (document["varied"] or "").lstrip("-") != option.name.lstrip("-"):
        return {}
    return {each: each.batch_size <= size for each in remedies if each.batch_size}


def _words(remedies: Remedies) -> str:
    return listed((each.words() for each in remedies), "and")


def _order(
    remedies: Remedies, row: RemedyRow, efforts: dict[CommandRemedy, float]
) -> tuple[int, float]:
    time = row["extra_time_percent"]
    if time is None:
        time = sum(each.extra_time_percent for each in remedies)
    return tier_of(remedies).value, time + sum(efforts[r] + r.drawback for r in remedies)


def _row(trials: CommandTrials, finding: Finding) -> RemedyRow:
    (remedies, *_), job, outcome = finding
    base, before, after = trials.job, trials.first.step_seconds, outcome.step_seconds
    assert outcome.needed_bytes
    hardware = {
        name: getattr(job, name)
        for name in ("gpu", "ranks", "gpu_count")
        if getattr(job, name) != getattr(base, name)
    }
    if job.gpu_memory != base.gpu_memory:
        hardware["gpu"] = job.gpu
    changes = [
        LineChange(path=path, line=line, old=old, new=new)
        for path, line, old, new in difference(base, job).lines
    ]
    words = runnable_words(job.command)
    after = after and after * math.prod(each.steps_for_one() for each in remedies)
    if any(each.needs_other_hardware for each in remedies):
        after = None
    is_comparable = True
    if trials.first.document and trials.first.document["script"].get("batches"):
        # The few steps that were timed then have other padding, which says little of an epoch.
        is_comparable = not finding.candidate.names & {"micro_batches", "length_cap"}
    return RemedyRow(
        remedy=_words(remedies),
        needed_bytes=outcome.needed_bytes,
        recommended=None,
        largest=None,
        extra_time_percent=round(100 * (after / before - 1), 1)
        if before and after and is_comparable
        else None,
        changes_results=any(each.changes_results for each in remedies),
        host_bytes=sum(each.host_bytes() for each in remedies),
        settings={each.name: each.batch_size or True for each in remedies} | hardware,
        code=_code(base, job),
        training_arguments=None,
        trainer_needed_bytes=None,
        command=None if changes or hardware else words,
        launch_line=words,
        changes=changes,
        caveats=[caveat for each in remedies if (caveat := each.caveat())],
        step_seconds=after,
    )


def _code(base: Job, job: Job) -> str:
    """The changed lines, as `patch -p0` takes them, and then the launch line if it is another."""
    lines: list[str] = []
    for path in sorted(job.files):
        old, new = (
            [line.rstrip("\r\n") for line in lines_of(text_of(each, path) or "")]
            for each in (base, job)
        )
        shown = path if (near := os.path.relpath(path)).startswith(os.pardir) else near
        lines += difflib.unified_diff(old, new, shown, shown, n=1, lineterm="")
    if job.command != base.command:
        lines += [""] * bool(lines) + [shlex.join(runnable_words(job.command))]
    return "\n".join(lines)
