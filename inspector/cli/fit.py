"""`inspector fit`."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inspector.cli import options
from inspector.cli.output import printing, progress
from inspector.cli.ranks import Ranks, Shard, ShardSettings, check_shard
from inspector.cli.report import write_page
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.runtime.ranks.placement import choose_placement

if TYPE_CHECKING:
    from inspector.studies.fit.answering import Fitting


@options.with_target_options
def fit(
    target: options.Target,
    flags: options.TargetOptions,
    largest: Annotated[
        str | None, typer.Option(metavar="batch|seq", help="The size to vary. Default: batch.")
    ] = None,
    optimizer: options.Optimizer = "adamw",
    optimizer_settings: options.OptimizerSettings = None,
    accumulate: options.Accumulate = 1,
    ranks: Ranks = None,
    shard: Shard = None,
    shard_settings: ShardSettings = None,
    generate: Annotated[
        int | None,
        typer.Option(min=1, metavar="TOKENS", help="Generate so many tokens, instead of training."),
    ] = None,
    remedies: Annotated[bool, typer.Option(help="If it does not fit, try remedies.")] = True,
    out: Annotated[
        Path | None, options.out_folder("Write fit.json, remedies.csv and the step's run.json.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Say whether training fits a GPU, and what to change if not."""
    job = Job(
        target,
        flags.keywords,
        flags.dtype,
        flags.autocast,
        flags.compile,
        optimizer,
        options.parse_settings(optimizer_settings, "--optimizer-set"),
        accumulate,
        ranks,
        shard and shard.strip().lower(),
        options.parse_settings(shard_settings, "--shard-set"),
        generate,
    )
    varied = largest and largest.strip().lower()
    _check(job, varied, flags)
    options.check_outputs(out, "fit.json remedies.csv run.json", html)
    flags.start_emulation(plays_ranks=ranks is not None)
    with printing(as_json) as printer:
        with progress("Running the job"):
            from inspector.present.screen.fit import answer_parts, verdict_parts
            from inspector.results import fit as results
            from inspector.results.run import files_of

            fitting = _started(job, varied)
        document = fitting.document
        printer.show(verdict_parts(document), document)
        gc.collect()
        gc.freeze()  # each trial collects the last one's model, and need not walk the libraries
        try:
            with progress() as report:
                fitting.find_largest(report)
                if remedies and not document["fits"]:
                    fitting.find_remedies(report)
        finally:
            gc.unfreeze()
        fitting.finish()
        printer.show(answer_parts(document), document)
        if out is not None:
            step = {"run.json": files_of(fitting.run)["run.json"]} if fitting.run else {}
            printer.write(out, results.files_of(results.Fit(document)) | step)
        if html is not None:
            write_page([results.Fit(document), *filter(None, [fitting.run])], html, printer)
    if not document["fits"]:
        raise typer.Exit(1)


def _check(job: Job, varied: str | None, flags: options.TargetOptions) -> None:
    if varied not in (None, "batch", "seq"):
        raise InspectorError(f"Cannot find the largest {varied!r}. Use --largest batch or seq.")
    if flags.device not in (None, "cuda", "cuda:0"):
        raise InspectorError(
            f"fit is for cuda:0, not {flags.device}. Leave --device out. For the CPU, use "
            "`inspector scale`, and for another GPU set CUDA_VISIBLE_DEVICES."
        )
    check_shard(job.shard, dict(job.shard_keywords), choose_placement(job.ranks, None, 1))
    if job.generate and (job.accumulate > 1 or job.shard == "ddp"):
        raise InspectorError("--generate does not train. Leave --accumulate and --shard ddp out.")


def _started(job: Job, varied: str | None) -> Fitting:
    import torch

    if not torch.cuda.is_available():
        raise InspectorError(
            "fit needs a GPU, and this machine has none. Name one to emulate, as in --gpu rtx4090. "
            "`inspector gpus` lists them."
        )
    from inspector.studies.fit.answering import Fitting

    return Fitting(job, varied)
