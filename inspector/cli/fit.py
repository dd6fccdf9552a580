"""`inspector fit`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inspector.cli import options
from inspector.cli.emulate import GpuCount
from inspector.cli.fit_layouts import (
    GlobalBatch,
    answer_with_layouts,
    check_search,
    with_global_batch,
)
from inspector.cli.fit_words import is_command
from inspector.cli.gpu_list import parse_gpus, parse_prices
from inspector.cli.output import Printer, printing, progress
from inspector.cli.report import write_page
from inspector.cli.watch import parse_steps
from inspector.emulation.catalogue import GpuSpec
from inspector.jobs.job import Job
from inspector.jobs.layout import AUTO
from inspector.jobs.placement import choose_placement
from inspector.jobs.process import Signalled, exit_as, share_sandbox
from inspector.results.errors import InspectorError
from inspector.results.gpu_rows import fits_any
from inspector.results.sizes import parse_percent

if TYPE_CHECKING:
    from inspector.results.fit_schema import FitDocument
    from inspector.results.run import Run

_STATUSES = {True: 0, False: 1, None: 3}
ERROR_STATUS = 2


@dataclasses.dataclass
class FitOptions(options.TrainingOptions):
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,NAME...|all",
            help="The GPU to emulate, or several for one table. `inspector gpus` lists them.",
        ),
    ] = None


@options.with_target_options
def fit(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND [ARGS]... | TARGET",
            help="The line that trains, as you would type it. Or a target: file.py:function, "
            "package.module:function, hf:NAME, timm:NAME or torchvision:NAME.",
        ),
    ],
    flags: FitOptions,
    global_batch: GlobalBatch = None,
    gpu_count: GpuCount = None,
    rank: options.Rank = None,
    steps: Annotated[
        str | None,
        typer.Option(metavar="N|all", help="Run just a command's first N optimizer steps, or all."),
    ] = None,
    vary: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A flag or key of the command: find its largest value."),
    ] = None,
    largest: Annotated[
        str | None,
        typer.Option(metavar="batch|seq", help="A target's size to vary. Default: batch."),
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
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PER_HOUR", help="What one such GPU costs. Repeatable."),
    ] = None,
    remedies: Annotated[bool, typer.Option(help="If it does not fit, try remedies.")] = True,
    out: Annotated[
        Path | None, options.out_folder("Write fit.json, its tables as CSV, and run.json.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Say whether training fits a GPU, and what to change if not."""
    margin_percent = _parse_margin(margin)
    gpus = parse_gpus(flags.gpu)
    prices, has_table = parse_prices(price, gpus), len(gpus) > 1
    if has_table:
        _check_table({"--gpu-memory": flags.gpu_memory, "--vary": vary, "--largest": largest})
    flags.gpu = gpus[0].name if gpus else None
    if is_command(context):
        job = options.command_job(
            words, flags.gpu, flags.gpu_memory, gpu_count, flags.ranks, rank, flags.writable
        ).changed(imbalance=flags.imbalance)
        answer = functools.partial(_answer_command, job, steps, vary)
    else:
        played = choose_placement(flags.ranks, None, 1)
        job = flags.training_job(words[0], played, has_launcher=False).changed(generate=generate)
        if vary and largest:
            raise InspectorError("For a target, --vary is --largest. Give only one of them.")
        varied = (largest or vary or "").strip().lower().lstrip("-") or None
        if global_batch and job.shard != AUTO:
            job = with_global_batch(job, global_batch)
        _check(job, varied)
        answer = functools.partial(_answer_target, job, varied)
        if job.shard == AUTO:
            check_search(job, has_table, varied)
            answer = functools.partial(answer_with_layouts, job, global_batch, bool(out or html))
    if has_table:
        answer = functools.partial(_answer_for_several, job, steps, gpus, prices)
    tables = "remedies.csv gpus.csv" if has_table or prices else "remedies.csv"
    tables += " layouts.csv" if job.shard == AUTO else ""
    options.check_outputs(out, f"fit.json {tables} run.json", html)
    with printing(as_json) as printer:
        document, run = answer(margin_percent, remedies, printer)
        if prices and not has_table:
            _add_cost(document, run, prices, printer)
        _write(document, run, printer, out, html)
    raise typer.Exit(_STATUSES[fits_any(document["gpus"]) if has_table else document["fits"]])


def _answer_for_several(
    job: Job,
    steps: str | None,
    gpus: list[GpuSpec],
    prices: dict[str, float],
    margin_percent: float,
    remedies: bool,
    printer: Printer,
) -> tuple[FitDocument, Run | None]:
    from inspector.present.screen.gpu_table import table_parts
    from inspector.studies.fit.gpus.starting import job_on_gpus
    from inspector.studies.fit.gpus.table import GpuTable

    with (
        _ended_by_signals() if job.command else contextlib.nullcontext(),
        job_on_gpus(job, parse_steps(steps, True), margin_percent) as (on_gpus, threads),
        progress("Running the job", only_on_terminal=True) as report,
    ):
        table = GpuTable(on_gpus, gpus, threads, report)
        if remedies:
            table.find_remedies()
    document, run = table.answer(prices)
    printer.show(table_parts(document), document)
    return document, run


def _add_cost(
    document: FitDocument, run: Run | None, prices: dict[str, float], printer: Printer
) -> None:
    from inspector.present.screen.gpu_table import cost_text
    from inspector.studies.fit.gpus.table import GpuAnswer

    document["gpus"] = [GpuAnswer(document, run, name).row(name, prices[name]) for name in prices]
    printer.show([cost_text(document)], document)


def _answer_command(
    job: Job,
    steps: str | None,
    varied: str | None,
    margin_percent: float,
    remedies: bool,
    printer: Printer,
) -> tuple[FitDocument, Run | None]:
    from inspector import emulation
    from inspector.present.screen.command_fit import answer_parts, verdict_parts
    from inspector.studies.fit.command.answering import CommandFitting
    from inspector.studies.fit.command.trials import CommandTrials

    extent = parse_steps(steps, job.gpu is not None or emulation.emulated_gpu() is not None)
    with _ended_by_signals(), CommandTrials(job, extent, margin_percent / 100) as trials:
        with progress("Running the job"):
            fitting = CommandFitting(trials, varied, margin_percent)
        document = fitting.document
        printer.show(verdict_parts(document, fitting.run), document)
        with progress(only_on_terminal=True) as report:
            fitting.search(remedies, report)
        printer.show(answer_parts(document), document)
    return document, fitting.run


@contextlib.contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the block, as Ctrl-C does, before they end the process."""
    from inspector.engines.observe import deaths

    before = {number: signal.getsignal(number) for number in deaths.ENDING_SIGNALS}
    deaths.raise_on_signals()
    try:
        yield
    except Signalled as error:
        exit_as(error)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _answer_target(
    job: Job, varied: str | None, margin_percent: float, remedies: bool, printer: Printer
) -> tuple[FitDocument, Run | None]:
    from inspector.jobs.runner import Runner
    from inspector.present.screen.fit import answer_parts, verdict_parts
    from inspector.studies.fit.answering import Fitting

    share_sandbox(job)
    with Runner(job.changed(device="cuda")) as runner:
        with progress("Running the job"):
            fitting = Fitting(runner, job, varied, margin_percent)
        document = fitting.document
        printer.show(verdict_parts(document), document)
        tries_remedies = remedies and not document["fits"] and fitting.can_search
        with progress(only_on_terminal=True) as report:
            if tries_remedies:
                fitting.begin_remedies()
            if fitting.can_search:
                fitting.find_largest(report)
            if tries_remedies:
                fitting.find_remedies(report)
        printer.show(answer_parts(document), document)
    return document, fitting.run


def _write(
    document: FitDocument, run: Run | None, printer: Printer, out: Path | None, html: Path | None
) -> None:
    from inspector.results import fit as results
    from inspector.results.run import files_of

    if out is not None:
        step = {"run.json": files_of(run)["run.json"]} if run else {}
        printer.write(out, results.files_of(results.Fit(document)) | step)
    if html is not None:
        write_page([results.Fit(document), *filter(None, [run])], html, printer)


def _parse_margin(text: str) -> float:
    """A bare 5 is a percentage. A bare 0.05 could be a share, and needs its sign."""
    is_bare = re.fullmatch(r"[1-9]\d*(\.\d*)?", text.strip())
    percent = parse_percent(f"{text}%" if is_bare else text, "--margin")
    if percent >= 100:
        raise InspectorError(f"--margin {text} leaves no memory to use. Give less than 100%.")
    return float(percent)


def _check_table(for_one_gpu: dict[str, str | None]) -> None:
    for flag, value in for_one_gpu.items():
        if value is not None:
            raise InspectorError(f"{flag} is for a single GPU. Leave it out, or name only one.")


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
