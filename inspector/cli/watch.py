"""`inspector watch`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from inspector.cli import options
from inspector.cli.emulate import GpuCount
from inspector.cli.output import Printer, printing
from inspector.cli.ranks import played_placement, run_to_show, write_run
from inspector.cli.report import write_page
from inspector.jobs.job import Job
from inspector.jobs.placement import Placement, launched, spans_nodes
from inspector.jobs.process import Signalled, exit_as
from inspector.results.errors import InspectorError

if TYPE_CHECKING:
    from inspector.engines.observe.watching import WatchOutcome

_NO_TENSOR = (
    "{script} used no tensor, so there is nothing to show. Check its arguments, and its output "
    "above. Only a process's main thread is watched, and no child that it forks."
)
_SEVERAL_NODES = (
    "The ranks are on several nodes, and each node would hold back its own changes to files, so "
    "ranks would not see each other's. Add --steps all for a real run, or name the folder that "
    "they share with --writable PATH."
)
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
    steps: Annotated[
        str, typer.Option(metavar="N|all", help="Stop the script after N optimizer steps.")
    ] = "3",
    writable: options.Writable = None,
    out: Annotated[
        Path | None, options.out_folder("Write run.json, and its tables as CSV.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Show the peak and the leaks of a script or a launch line."""
    from inspector import emulation
    from inspector.engines.observe import root
    from inspector.engines.observe.script import Script
    from inspector.jobs.launching.command import split_assignments

    total = _parse_steps(steps)
    options.check_gpu(gpu, gpu_memory, None)
    if gpu is None and gpu_count is not None:
        raise InspectorError("--gpu-count is of emulated GPUs. Name one, as in --gpu h100.")
    variables, words = ({}, ["-m", *command]) if is_module else split_assignments(command)
    os.environ.update(variables)
    program = root.program_of(words, is_new_process=bool(variables))
    has_launcher = ranks is None and (is_module or not isinstance(program, Script))
    launcher = launched()
    played = played_placement(ranks, None if has_launcher else rank, gpu, gpu_count)
    options.check_outputs(
        out, "run.json steps.csv leaks.csv at_peak.csv timeline.csv tensors.csv", html
    )
    job = Job(
        command=tuple(words),
        ranks=played and played.ranks,
        gpu=gpu,
        gpu_memory=gpu_memory,
        writable=tuple(writable or ()),
    )
    if job.makes_up_values or total is not None:
        listed = emulation.count_listed(variables) or None
        _prepare_trial_run(job, gpu_count or (played.per_node if played else listed))
    with contextlib.ExitStack() as stack:
        printer = stack.enter_context(printing(as_json))

        def show(outcome: WatchOutcome, meets_ranks: bool = True) -> WatchOutcome:
            outcome = _checked(outcome, program.name, rank, ranks)
            _show(outcome, printer, out, html, launcher, meets_ranks)
            stack.close()
            return outcome

        outcome = root.watch(program, total, played, rank, ranks, gpu_count is not None, show)
    _exit_as_the_script(outcome)


def _parse_steps(text: str) -> int | None:
    if text.strip().lower() == "all":
        return None
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise InspectorError(
        f"Cannot watch {text!r} steps. Give --steps a whole number from 1, or all."
    )


def _prepare_trial_run(job: Job, gpu_count: int | None) -> None:
    """Enter the sandbox, and start the job's emulated GPU if it has one."""
    from inspector import emulation, sandbox

    if not (job.makes_up_values or job.writable) and spans_nodes():
        raise InspectorError(_SEVERAL_NODES)
    values: Literal["real", "made up"] = "made up" if job.makes_up_values else "real"
    enter_sandbox = functools.partial(sandbox.enter, job.writable, values, nests=True)
    if job.gpu is None:
        enter_sandbox()
    else:
        emulation.start(job.gpu, job.gpu_memory, gpu_count, enter_sandbox)
        typer.echo(_EMULATED, err=True)


def _checked(outcome: WatchOutcome, name: str, rank: int | None, ranks: int | None) -> WatchOutcome:
    """The outcome, with an error if it does not answer what was asked."""
    run, error = outcome.run, outcome.error
    if error and not (isinstance(error, SystemExit) and not error.code):
        return outcome
    if run is None:
        return outcome._replace(error=InspectorError(_NO_TENSOR.format(script=name)))
    if ranks and (started := run.environment.get("ranks")) != ranks:
        text = f"The command starts {started} ranks, and --ranks says {ranks}. Leave --ranks out."
        return outcome._replace(run=None, error=InspectorError(text))
    if rank and run.environment.get("rank") != rank:
        lacking = InspectorError(f"{name} has no rank {rank}. Say how many it has, with --ranks N.")
        return outcome._replace(run=None, error=lacking)
    return outcome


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
