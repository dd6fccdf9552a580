"""One trial of a pipeline, from a trial of each of its stages."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor

from inspector.jobs.job import Job
from inspector.jobs.layout import Layout
from inspector.results.result import document_of
from inspector.results.schema import PipelineRow, RankRow
from inspector.simulation.pipeline import OWN_GPU, with_bubbles
from inspector.studies.fit.job import Conditions, JobOutcome


def pipeline_trial(
    job: Job,
    layout: Layout,
    conditions: Conditions,
    run: Callable[[Job, Conditions], JobOutcome],
    threads: Executor,
) -> JobOutcome:
    """The outcome of the stage that needs the most, with the whole pipeline's time.

    Only the user's own job shows each stage. In any other, a stage that cannot be the worst runs
    just enough for its time.
    """
    plain = conditions._replace(is_tracked=False)

    def played(places: list[int], brief: list[int]) -> dict[int, JobOutcome]:
        def play(place: int) -> JobOutcome:
            own = plain._replace(is_brief=True, steps=2) if place in brief else plain
            return run(job.changed(rank=layout.rank_of(place)), own)

        return dict(zip(places, threads.map(play, places), strict=True))

    trials = played([0, layout.pp - 1], [])
    if all(each.stage for each in trials.values()):  # or else one has run out of memory
        assert trials[0].stage
        brief = [] if conditions.is_tracked else trials[0].stage.outdone
        trials |= played([*range(1, layout.pp - 1)], brief)
    worst = max(trials, key=lambda at: (not trials[at].fits, trials[at].needed_bytes or 0, -at))
    trial = trials[worst]._replace(
        is_tight=any(each.is_tight for each in trials.values()),
        notices=tuple(dict.fromkeys(n for each in trials.values() for n in each.notices)),
        record=trials[layout.pp - 1].record,  # it has seen the loss
        asked_at=next((each.asked_at for each in trials.values() if each.asked_at), None),
        seconds=None,
        step_time=None,
    )
    stages = [each.stage for _, each in sorted(trials.items()) if each.stage]
    if (own := trials[worst].step_time) and len(stages) == layout.pp:
        time = with_bubbles(own, [each.steps for each in stages])
        trial = trial._replace(seconds=time["seconds"], step_time=time)
    if not conditions.is_tracked:
        return trial
    rows = [_row(place, layout, each) for place, each in sorted(trials.items())]
    tracked = run(job.changed(rank=layout.rank_of(worst)), conditions._replace(steps=2)).run
    if tracked:
        document = document_of(tracked)
        document["environment"]["stage"] = worst
        document["ranks"] = [_rank_row(each) for each in rows]
        document.pop("step_time", None)
        if trial.step_time:
            document["step_time"] = trial.step_time
    return trial._replace(run=tracked, stages=rows)


def _row(place: int, layout: Layout, trial: JobOutcome) -> PipelineRow:
    step = trial.stage.steps.get(OWN_GPU) if trial.stage else None
    return PipelineRow(
        stage=place,
        rank=layout.rank_of(place),
        blocks=trial.stage.blocks if trial.stage else None,
        needed_bytes=trial.needed_bytes,
        allocated_bytes=trial.allocated_bytes,
        reserved_bytes=trial.reserved_bytes,
        work_seconds=step.seconds if step else None,
    )


def _rank_row(row: PipelineRow) -> RankRow:
    """Only the worst stage is tracked, so the rows have the allocator's figures alone."""
    return RankRow(
        rank=row["rank"],
        peak_bytes=row["allocated_bytes"] or 0,
        reserved_bytes=row["reserved_bytes"],
        ending="finished" if row["allocated_bytes"] else "out_of_memory",
        stage=row["stage"],
        at_peak={},
    )
