"""`fit --shard auto`, and `--global-batch`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from inspector.cli.output import Printer, progress
from inspector.jobs.job import Job
from inspector.jobs.layout import MAX_ACCUMULATE, layout_of
from inspector.jobs.process import share_sandbox
from inspector.results.errors import InspectorError

if TYPE_CHECKING:
    from inspector.results.fit_schema import FitDocument
    from inspector.results.run import Run

GlobalBatch = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=2**24,
        metavar="N",
        help="The examples of one step on all ranks: for --shard auto, or to set --accumulate.",
    ),
]


def check_search(job: Job, has_several_gpus: bool, varied: str | None) -> None:
    if has_several_gpus:
        raise InspectorError("--shard auto searches for one kind of GPU. Give --gpu a single name.")
    if job.generate:
        raise InspectorError("--shard auto is for training. With --generate, name a layout.")
    if varied:
        raise InspectorError(
            f"--shard auto keeps the global batch and the length. To find the largest {varied}, "
            "name a layout."
        )


def answer_with_layouts(
    job: Job,
    global_batch: int | None,
    is_tracked: bool,
    margin_percent: float,
    remedies: bool,
    printer: Printer,
) -> tuple[FitDocument, Run | None]:
    from inspector.jobs.runner import Runner
    from inspector.present.screen.layouts import layout_parts
    from inspector.studies.fit.layouts.answering import LayoutFitting

    share_sandbox(job)
    with (
        Runner(job.changed(device="cuda")) as runner,
        progress("Measuring the model's parts", only_on_terminal=True) as report,
    ):
        fitting = LayoutFitting(runner, job, global_batch, margin_percent, remedies)
        fitting.search(report)
        document, run = fitting.answer(is_tracked)
    printer.show(layout_parts(document), document)
    return document, run


def with_global_batch(job: Job, examples: int) -> Job:
    """Work out --accumulate, or the batch if only --accumulate is given. By default it is 1."""
    layout = layout_of(job)
    ranks = layout.batches if layout else job.ranks or 1
    batch, accumulate = job.keywords.get("batch"), job.accumulate
    if batch is not None and not (type(batch) is int and batch > 0):
        raise InspectorError(f"batch cannot be {batch!r}. Give a whole number from 1 up.")
    unit = ranks * (batch or 1) * accumulate
    times, rest = divmod(examples, unit)
    is_fixed = batch is not None and accumulate > 1
    if rest or (is_fixed and times > 1):
        remedy = "Leave --accumulate out." if is_fixed else f"Give a multiple of {unit:,}."
        raise InspectorError(
            f"--global-batch {examples} is not {'' if is_fixed else 'a multiple of '}{unit:,}: "
            f"batch {batch or 1} × accumulate {accumulate} × {ranks:,} ranks with a batch of their "
            f"own. {remedy}"
        )
    if accumulate > 1:
        return job.with_keywords(batch=batch or times)
    if times > MAX_ACCUMULATE:
        raise InspectorError(
            f"--global-batch {examples} takes {times:,} micro-batches, and a step can have "
            f"{MAX_ACCUMULATE:,}. Give a larger --batch."
        )
    return job.with_keywords(batch=batch or 1).changed(accumulate=times)
