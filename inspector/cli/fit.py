"""`inspector fit`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from inspector.cli import options
from inspector.cli.output import printing, progress
from inspector.cli.report import write_page
from inspector.jobs.job import Job
from inspector.jobs.placement import choose_placement
from inspector.results.errors import InspectorError
from inspector.results.sizes import parse_percent

_STATUSES = {True: 0, False: 1, None: 3}
ERROR_STATUS = 2


@options.with_target_options
def fit(
    target: options.Target,
    flags: options.TrainingOptions,
    largest: Annotated[
        str | None, typer.Option(metavar="batch|seq", help="The size to vary. Default: batch.")
    ] = None,
    generate: Annotated[
        int | None,
        typer.Option(min=1, metavar="TOKENS", help="Generate so many tokens, instead of training."),
    ] = None,
    margin: Annotated[
        str,
        typer.Option(
            metavar="PERCENT", help="The share of the GPU that remedies and sizes leave free."
        ),
    ] = "5%",
    remedies: Annotated[bool, typer.Option(help="If it does not fit, try remedies.")] = True,
    out: Annotated[
        Path | None, options.out_folder("Write fit.json, remedies.csv and the step's run.json.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Say whether training fits a GPU, and what to change if not."""
    from inspector.jobs.process import share_sandbox
    from inspector.jobs.runner import Runner
    from inspector.present.screen.fit import answer_parts, verdict_parts
    from inspector.results import fit as results
    from inspector.results.run import files_of
    from inspector.studies.fit.answering import Fitting

    played = choose_placement(flags.ranks, None, 1)
    job = flags.training_job(target, played, has_launcher=False).changed(generate=generate)
    varied = largest and largest.strip().lower()
    _check(job, varied)
    margin_percent = _parse_margin(margin)
    options.check_outputs(out, "fit.json remedies.csv run.json", html)
    share_sandbox(job)
    with printing(as_json) as printer, Runner(job.changed(device="cuda")) as runner:
        with progress("Running the job"):
            fitting = Fitting(runner, job, varied, margin_percent)
        document = fitting.document
        printer.show(verdict_parts(document), document)
        tries_remedies = remedies and not document["fits"] and fitting.can_search
        with progress() as report:
            if tries_remedies:
                fitting.begin_remedies()
            if fitting.can_search:
                fitting.find_largest(report)
            if tries_remedies:
                fitting.find_remedies(report)
        printer.show(answer_parts(document), document)
        if out is not None:
            step = {"run.json": files_of(fitting.run)["run.json"]} if fitting.run else {}
            printer.write(out, results.files_of(results.Fit(document)) | step)
        if html is not None:
            write_page([results.Fit(document), *filter(None, [fitting.run])], html, printer)
    raise typer.Exit(_STATUSES[document["fits"]])


def _parse_margin(text: str) -> float:
    """A bare 5 is a percentage. A bare 0.05 could be a share, and needs its sign."""
    is_bare = re.fullmatch(r"[1-9]\d*(\.\d*)?", text.strip())
    percent = parse_percent(f"{text}%" if is_bare else text, "--margin")
    if percent >= 100:
        raise InspectorError(f"--margin {text} leaves no memory to use. Give less than 100%.")
    return float(percent)


def _check(job: Job, varied: str | None) -> None:
    if varied not in (None, "batch", "seq"):
        raise InspectorError(f"Cannot find the largest {varied!r}. Use --largest batch or seq.")
    if job.device not in (None, "cuda", "cuda:0"):
        raise InspectorError(
            f"fit is for cuda:0, not {job.device}. Leave --device out. For the CPU, use "
            "`inspector scale`, and for another GPU set CUDA_VISIBLE_DEVICES."
        )
    if job.generate and (job.accumulate > 1 or job.shard == "ddp"):
        raise InspectorError("--generate does not train. Leave --accumulate and --shard ddp out.")
