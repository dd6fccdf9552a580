"""The remedies for a target's pipeline. Each is a change of flags, and a trial of every stage."""

from __future__ import annotations

from collections.abc import Iterator

from inspector.jobs.job import Job
from inspector.jobs.layout import DEFAULT_SCHEDULE, check_pipeline
from inspector.results.errors import InspectorError
from inspector.results.fit_schema import FitDocument, RemedyRow, ShortRemedyRow
from inspector.results.notices import add_notices, notice
from inspector.studies.fit.trials import Trials


def find_pipeline_remedies(trials: Trials, document: FitDocument) -> None:
    """Try each change alone, and all together if none is enough."""
    job, before = trials.job, trials.measure(trials.job).seconds
    changes, every = [*_changes(job)], job
    for _, _, change in changes:
        every = every.changed(**change)
    jobs = [(words, flags, job.changed(**change)) for words, flags, change in changes]
    if len(changes) > 1:
        all_words, all_flags, _ = zip(*changes, strict=True)
        jobs.append((", and ".join(all_words), " ".join(all_flags), every))
    for words, flags, changed in jobs:
        if changed is every and document["remedies"]:
            break
        try:
            check_pipeline(changed)
            trial = trials.measure(changed)
        except InspectorError as error:
            add_notices(document, [notice("remedy_failed", remedy=words, reason=str(error))])
            continue
        if not (trial.leaves(trials.margin) and trial.needed_bytes):
            short = ShortRemedyRow(remedy=words, needed_bytes=trial.needed_bytes)
            document["not_enough"].append(short)
            continue
        extra = round(100 * (trial.seconds / before - 1), 1) if before and trial.seconds else None
        is_split = changed.accumulate != job.accumulate
        row = RemedyRow(
            remedy=words,
            needed_bytes=trial.needed_bytes,
            recommended=None,
            largest=None,
            extra_time_percent=extra,
            changes_results=is_split and trials.structure(job).has_batch_norm,
            host_bytes=0,
            settings=_settings(job, changed),
            code=f"# In inspector's flags: {flags}",
            training_arguments=None,
            trainer_needed_bytes=None,
            command=None,
            launch_line=None,
            changes=[],
            caveats=[],
            step_seconds=trial.seconds,
        )
        document["remedies"].append(row)
    document["remedies"].sort(key=lambda row: (row["changes_results"], row["step_seconds"] or 0))
    add_notices(document, [notice("other_layouts")])


def _changes(job: Job) -> Iterator[tuple[str, str, dict[str, object]]]:
    """Each as words, as flags, and as the job's fields."""
    if job.schedule not in (None, DEFAULT_SCHEDULE):
        yield "the 1F1B schedule", f"--schedule {DEFAULT_SCHEDULE}", {"schedule": DEFAULT_SCHEDULE}
    if type(batch := job.keywords.get("batch")) is int and batch > 1:
        count = batch * job.accumulate
        fields = {"keywords": {**job.keywords, "batch": 1}, "accumulate": count}
        yield f"{count:,} micro-batches of 1", f"--batch 1 --accumulate {count}", fields
    if job.shard_keywords.get("checkpoint") is not True:
        options = {**job.shard_keywords, "checkpoint": True}
        yield "checkpointing all blocks", "--shard-set checkpoint=true", {"shard_keywords": options}


def _settings(job: Job, changed: Job) -> dict[str, object]:
    def values(each: Job) -> dict[str, object]:
        return {
            "batch": each.keywords.get("batch"),
            "accumulate": each.accumulate,
            "schedule": each.schedule,
            "checkpoint": each.shard_keywords.get("checkpoint"),
        }

    return {name: value for name, value in values(changed).items() if value != values(job)[name]}
