"""Tracking a target's pipeline: each stage in a process of its own, and one run from them all."""

from __future__ import annotations

from inspector.jobs.job import Job
from inspector.jobs.layout import Layout
from inspector.jobs.runner import Runner
from inspector.jobs.tasks import Task
from inspector.results.errors import InspectorError
from inspector.results.rank_tables import rank_row, worst_rank
from inspector.results.result import document_of
from inspector.results.run import Run
from inspector.simulation.pipeline import StageSteps, with_bubbles

_Tracked = tuple[Run | None, StageSteps, InspectorError | None]


def track_stages(
    job: Job, layout: Layout, warm_ups: int, rank: int | None
) -> tuple[Run | None, InspectorError | None]:
    """The run of the worst stage, with a row for each. Or that of `rank` alone, without a time."""
    ranks = [*map(layout.rank_of, range(layout.pp))] if rank is None else [rank]
    tasks = [Task(f"{__name__}:track_stage", job.changed(rank=each), (warm_ups,)) for each in ranks]
    with Runner(job) as runner:
        outcomes = runner.threads(runner.workers).map(runner.run, tasks)
        stages: list[_Tracked] = [each.result() for each in outcomes]
    runs = {at: run for at, (run, _, _) in zip(ranks, stages, strict=True) if run}
    failure = next((error for _, _, error in stages if error), None)
    if len(runs) < len(ranks):
        return None, failure
    for at, run in runs.items():
        document_of(run)["environment"]["stage"] = layout.stage_of(at)
    rows = [rank_row(document_of(run)) for run in runs.values()]
    document = document_of(runs[worst_rank(rows)])
    document["ranks"] = rows
    if (own := document.pop("step_time", None)) and rank is None and not failure:
        document["step_time"] = with_bubbles(own, [steps for _, steps, _ in stages])
    return Run(document), failure


def track_stage(job: Job, warm_ups: int) -> _Tracked:
    """What a stage's own process does."""
    from inspector.engines.observe.block import devices_of
    from inspector.engines.observe.training import track_training
    from inspector.runtime.ranks.stages.timer import StageTimer
    from inspector.runtime.ranks.targets import step_of

    with step_of(job) as (step, notices):
        timer = StageTimer(devices_of(step.model)[0])
        run, failure = track_training(job, step, notices, warm_ups, around=timer)
    return run, timer.steps(), failure
