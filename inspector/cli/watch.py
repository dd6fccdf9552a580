"""`inspector watch`."""

from __future__ import annotations

import contextlib
import os
import threading
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inspector.cli import options
from inspector.cli.emulate import GpuCount
from inspector.cli.output import Printer, printing
from inspector.cli.ranks import run_to_show, write_run
from inspector.cli.report import write_page
from inspector.jobs.job import DEFAULT_IMBALANCE
from inspector.jobs.launching.following import Extent
from inspector.jobs.placement import Placement, launched
from inspector.jobs.process import Signalled, exit_as
from inspector.results.errors import InspectorError

if TYPE_CHECKING:
    from inspector.engines.observe.watching import WatchOutcome

_TRUE_STEPS = 3
_EMULATED = (
    "inspector: the GPU is emulated, so losses and other values that depend on weights are "
    "meaningless."
)


def watch(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT.py|COMMAND [ARGS]...",
            help="A script, or a whole launch line such as torchrun's.",
        ),
    ],
    is_module: Annotated[
        bool, typer.Option("-m", help="The script is a module, as in python -m.")
    ] = False,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    gpu_count: GpuCount = None,
    ranks: options.Ranks = None,
    rank: options.Rank = None,
    imbalance: options.Imbalance = DEFAULT_IMBALANCE,
    steps: Annotated[
        str | None,
        typer.Option(metavar="N|all", help="Watch just the first N optimizer steps, or all."),
    ] = None,
    writable: options.Writable = None,
    out: Annotated[
        Path | None, options.out_folder("Write run.json, and its tables as CSV.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Show the peak and the leaks of a script or a launch line."""
    from inspector import emulation
    from inspector.engines.observe.starting import Watch

    extent = parse_steps(steps, gpu is not None or emulation.emulated_gpu() is not None)
    words = ["-m", *command] if is_module else command
    job = options.command_job(words, gpu, gpu_memory, gpu_count, ranks, rank, writable)
    watching = Watch(job.changed(imbalance=imbalance), extent)
    launcher = launched()
    options.check_outputs(
        out, "run.json steps.csv leaks.csv at_peak.csv timeline.csv tensors.csv", html
    )
    watching.prepare_process()
    if gpu is not None:
        typer.echo(_EMULATED, err=True)
    with contextlib.ExitStack() as stack:
        printer = stack.enter_context(printing(as_json))

        def show(outcome: WatchOutcome, meets_ranks: bool = True) -> WatchOutcome:
            _show(outcome, printer, out, html, launcher, meets_ranks)
            stack.close()
            return outcome

        outcome = watching.run(show)
    _exit_as_the_script(outcome)


def parse_steps(text: str | None, is_emulated: bool) -> Extent:
    """Only where values are made up can a job be hurried to its worst step."""
    if text is None:
        return Extent(looks_ahead=True) if is_emulated else Extent(_TRUE_STEPS)
    if text.strip().lower() == "all":
        return Extent()
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return Extent(int(text))
    raise InspectorError(
        f"Cannot watch {text!r} steps. Give --steps a whole number from 1, or all."
    )


def _show(
    outcome: WatchOutcome,
    printer: Printer,
    out: Path | None,
    html: Path | None,
    launcher: Placement | None,
    meets_ranks: bool,
) -> None:
    from inspector import sandbox
    from inspector.engines.observe import failures
    from inspector.runtime.host_memory import collector_paused

    run, error = outcome.run, outcome.error
    failures.print_traceback(error)
    for note in outcome.notes:
        typer.echo(f"note: {note}", err=True)
    if ours := failures.own_error(error):
        typer.echo(f"error: {ours}", err=True)
    if run and run.out_of_memory:  # it may have taken hours to get here
        if out is None and html is None:
            name = f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
            out = sandbox.cache_folder() / "out-of-memory" / name  # it has the user's source lines
        if out is not None and html is None:
            html = out / (f"report-{launcher.rank}.html" if launcher else "report.html")
    if run and out is not None and launcher:
        write_run(run, out, printer, launcher)
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    if shown := run_to_show(run, launcher if meets_ranks else None, has_failed):
        typer.echo()
        with collector_paused():  # it would walk the script's whole heap
            printer.show_result(shown)
    if run and out is not None and not launcher:
        write_run(run, out, printer, launcher)
    if shown and html is not None:
        write_page([shown], html, printer)


def _exit_as_the_script(outcome: WatchOutcome) -> None:
    run, error = outcome.run, outcome.error
    # Threads may be waiting for a step that never comes.
    has_threads = outcome.was_stopped and any(not each.daemon for each in threading.enumerate()[1:])
    if has_threads or isinstance(error, KeyboardInterrupt | Signalled):
        exit_as(error)
    if run and run.out_of_memory:
        raise typer.Exit(1)
    if isinstance(error, SystemExit) and error.code:
        raise error
    if error and not isinstance(error, SystemExit):
        raise typer.Exit(1)
