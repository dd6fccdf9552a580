"""`inspector track`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inspector.cli import options
from inspector.cli.output import printing, progress
from inspector.cli.ranks import run_to_show, write_run
from inspector.cli.report import write_page
from inspector.jobs.layout import check_pipeline, layout_of
from inspector.jobs.placement import launched
from inspector.results.errors import InspectorError

if TYPE_CHECKING:
    from inspector.jobs.job import Job
    from inspector.results.profile import Profile
    from inspector.results.run import Run


@options.with_target_options
def track(
    target: options.Target,
    flags: options.TrainingOptions,
    warmup: Annotated[
        int,
        typer.Option(
            min=0,
            max=100,
            metavar="N",
            help="Steps to run first. With 0, the tracked step makes the optimizer's state.",
        ),
    ] = 1,
    rank: options.Rank = None,
    out: Annotated[
        Path | None, options.out_folder("Write at_peak.csv, timeline.csv, tensors.csv, run.json.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Measure a real step of a model, optimizer included."""
    from inspector.engines.observe.starting import played_placement
    from inspector.jobs.process import share_sandbox
    from inspector.jobs.runner import run_task
    from inspector.jobs.tasks import Task
    from inspector.studies.stages import track_stages

    options.check_report(html)
    launcher, played = launched(), played_placement(flags.ranks, rank, flags.gpu, gpu_count=1)
    job = flags.training_job(target, played, launcher is not None)
    check_pipeline(job)
    share_sandbox(job)
    with printing(as_json) as printer:
        inspects = html is not None and not (played or launcher)
        task = Task(f"{__name__}:tracked", job, (warmup, inspects), uses_terminal=True)
        if not launcher and (layout := layout_of(job)) and layout.pp > 1:
            with progress("Tracking each stage"):
                (run, failure), profiles = track_stages(job, layout, warmup, rank), []
        else:
            run, profiles, failure = run_task(task).result()
        if run and out is not None and launcher:
            write_run(run, out, printer, launcher)
        if shown := run_to_show(run, launcher, failure is not None):
            printer.show_result(shown)
        if run and out is not None and not launcher:
            write_run(run, out, printer, launcher)
        if shown and html is not None:
            write_page([shown, *profiles], html, printer)
    if failure:
        raise failure


def tracked(
    job: Job, warm_ups: int, inspects: bool
) -> tuple[Run | None, list[Profile], InspectorError | None]:
    """What the job's own process does. A report needs a profile too, for its saved tensors."""
    with progress("Building the model") as report:
        from inspector.engines.inspect import inspect_step
        from inspector.engines.observe.training import track_training
        from inspector.runtime.ranks.targets import step_of

        with step_of(job) as (step, notices):
            run, failure = track_training(job, step, notices, warm_ups, report)
        if failure or not inspects:
            return run, [], failure
        try:
            return run, [inspect_step(step, None, "auto", False, False, report)], None
        except InspectorError as error:
            typer.echo(f"note: the report has no saved tensors. {error}", err=True)
            return run, [], None
