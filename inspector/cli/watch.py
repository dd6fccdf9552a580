"""`inspector watch`."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import signal
import sys
import threading
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from inspector.cli import options
from inspector.cli.emulate import GpuCount
from inspector.cli.output import Printer, printing
from inspector.cli.ranks import played_placement, run_to_show, write_run
from inspector.cli.report import write_page
from inspector.jobs.job import Job
from inspector.jobs.placement import Placement, launched, spans_nodes
from inspector.jobs.process import exit_at_once
from inspector.results.errors import InspectorError

if TYPE_CHECKING:
    from inspector.engines.observe.watching import WatchOutcome

_NO_TENSOR = (
    "{script} used no tensor, so there is nothing to show. Check its arguments. Only its main "
    "thread is watched, and no process that it starts, so name the script that trains. If it "
    "spawns its ranks, add --ranks N."
)
_WITHOUT_GPU = ("no NVIDIA driver", "No CUDA GPUs are available")  # in torch's errors
_NO_GPU = "note: the script needs a GPU. To emulate one, put --gpu NAME before the script."
_SEVERAL_NODES = (
    "The ranks are on several nodes, and each node would hold back its own changes to files, so "
    "ranks would not see each other's. Add --steps all for a real run, or name the folder that "
    "they share with --writable PATH."
)
# A read-only disk, a colleague's file that an overlay cannot copy, and a folder that is a mount.
_SANDBOX_ERRORS = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EACCES)
_NOT_WRITABLE = "note: if the sandbox refused that, --writable FOLDER lets the real write through."
_EMULATED = (
    "inspector: the GPU is emulated, so losses and other values that depend on weights are "
    "meaningless."
)


def watch(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT.py [ARGS]...", help="What follows the script is its own."),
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
    """Show the peak and the leaks of a training script, unchanged."""
    from inspector import sandbox
    from inspector.engines.observe import watching as engine

    total = _parse_steps(steps)
    options.check_gpu(gpu, gpu_memory, None)
    if gpu is None and gpu_count is not None:
        raise InspectorError("--gpu-count is of emulated GPUs. Name one, as in --gpu h100.")
    launcher, played = launched(), played_placement(ranks, rank, gpu, gpu_count)
    options.check_outputs(
        out, "run.json steps.csv leaks.csv at_peak.csv timeline.csv tensors.csv", html
    )
    job = Job(
        command=("-m", *command) if is_module else tuple(command),
        ranks=played and played.ranks,
        gpu=gpu,
        gpu_memory=gpu_memory,
        writable=tuple(writable or ()),
    )
    script = engine.Script(job.command)
    if job.makes_up_values or total is not None:
        _prepare_trial_run(job, gpu_count or (played and played.per_node))
    may_unwind = not ((layer := sandbox.current()) and layer.kind == "unenforced")
    with contextlib.ExitStack() as stack:
        printer = stack.enter_context(printing(as_json))

        def abort(outcome: WatchOutcome) -> NoReturn:
            _show(outcome, printer, out, html, launcher)
            stack.close()
            exit_at_once(runs_handlers=may_unwind)

        outcome = engine.watch(script, total, played, abort, may_unwind)
        _show(outcome, printer, out, html, launcher)
    _exit_as_the_script(outcome, script.name)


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


def _show(
    outcome: WatchOutcome,
    printer: Printer,
    out: Path | None,
    html: Path | None,
    launcher: Placement | None,
) -> None:
    from inspector import sandbox
    from inspector.engines.observe.script import Terminated, causes_of
    from inspector.runtime.host_memory import collector_paused

    run, error = outcome.run, outcome.error
    if ours := next((e for e in causes_of(error) if isinstance(e, InspectorError)), None):
        typer.echo(f"error: {ours}", err=True)
    elif error and not isinstance(error, SystemExit | Terminated):
        sys.excepthook(type(error), error, error.__traceback__)
        if any(words in str(each) for each in causes_of(error) for words in _WITHOUT_GPU):
            typer.echo(_NO_GPU, err=True)
        if sandbox.current() and any(map(_may_be_the_sandboxs, causes_of(error))):
            typer.echo(_NOT_WRITABLE, err=True)
    if run and run.out_of_memory:  # it may have taken hours to get here
        if out is None and html is None:
            name = f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
            out = sandbox.cache_folder() / "out-of-memory" / name  # it has the user's source lines
        if out is not None and html is None:
            html = out / (f"report-{launcher.rank}.html" if launcher else "report.html")
    if run and out is not None and launcher:
        write_run(run, out, printer, launcher)
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    if shown := run_to_show(run, launcher, has_failed):
        typer.echo()
        with collector_paused():  # it would walk the script's whole heap
            printer.show_result(shown)
    if run and out is not None and not launcher:
        write_run(run, out, printer, launcher)
    if shown and html is not None:
        write_page([shown], html, printer)


def _may_be_the_sandboxs(error: BaseException) -> bool:
    """Whether an error quotes an errno of the sandbox. Compiled code raises no `OSError`."""
    text = str(error)
    return "--writable" not in text and any(os.strerror(each) in text for each in _SANDBOX_ERRORS)


def _exit_as_the_script(outcome: WatchOutcome, script: str) -> None:
    from inspector.engines.observe.script import Terminated

    run, error = outcome.run, outcome.error
    if outcome.was_stopped and any(not each.daemon for each in threading.enumerate()[1:]):
        exit_at_once()  # they may be waiting for a step that never comes
    if isinstance(error, KeyboardInterrupt | Terminated):
        exit_at_once(signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT)
    if run and run.out_of_memory:
        raise typer.Exit(1)
    if isinstance(error, SystemExit) and error.code:
        raise error
    if error and not isinstance(error, SystemExit):
        raise typer.Exit(1)
    if run is None:
        raise InspectorError(_NO_TENSOR.format(script=script))
