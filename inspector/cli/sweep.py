"""`inspector sweep`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from inspector.cli.options import Gpu, GpuMemory, Json, Meter, Timing, Writable, check_gpu
from inspector.cli.output import printing, progress, say_above_bar
from inspector.results.errors import InspectorError
from inspector.results.sizes import parse_size
from inspector.runtime.meters import check_meter

_MIN_MEMORY = 2**20


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The targets and the grid.")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE.csv", help="A row per point. If it is there, the sweep goes on."
        ),
    ],
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Points to run at a time. Default: 1, or with --gpu one for each core.",
        ),
    ] = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The time that a point may take.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The host memory that a point may take.")
    ] = None,
    nodes: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Also write a row per node.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run the failed points again.")] = False,
    device: Annotated[
        str | None,
        typer.Option(metavar="D", help="cpu, cuda (any free GPU) or cuda:N. Default: the model's."),
    ] = None,
    gpu: Gpu = None,
    gpu_memory: GpuMemory = None,
    writable: Writable = None,
    meter: Meter = "auto",
    timing: Timing = True,
    meta: Annotated[
        bool, typer.Option("--meta", help="Build no real weights, for models that do not fit.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure every point of a grid, into a CSV file."""
    limit = None if memory is None else parse_size(memory)
    if limit is not None and limit < _MIN_MEMORY:
        raise InspectorError(f"--memory {memory} is under 1 MiB. Give a unit, as in 8GiB.")
    if timeout is not None and not timeout > 0:
        raise InspectorError(f"--timeout {timeout:g} leaves no time. Leave it out for no limit.")
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InspectorError(f"Unknown device {device!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
    check_meter(meter)
    if jobs and dask:
        raise InspectorError("With --dask, each worker thread runs a point. Leave --jobs out.")
    check_gpu(gpu, gpu_memory, device)
    with printing(as_json) as printer:
        try:
            from inspector.emulation import choose_gpu, emulated_gpu
            from inspector.jobs.job import Job
            from inspector.jobs.tasks import Limits
            from inspector.results.sweep_table import STATUSES, read_results
            from inspector.studies.sweep.driver import Sweep, run_sweep
            from inspector.studies.sweep.tasks import PointOptions

            emulated = choose_gpu(gpu, gpu_memory) if gpu is not None else emulated_gpu()
            device = "cuda" if gpu else device
            job = Job(meta=meta, device=device, writable=tuple(writable or ()))
            if emulated:  # by name, because a Dask worker does not inherit it
                job = job.changed(gpu=emulated.name, gpu_memory=emulated.memory_bytes)
            options = PointOptions(job, meter, timing, Limits(timeout, limit))
            # A point's time would include its wait for the others' factories.
            asked = Sweep(file, out, options, jobs or (1 if timeout else None), dask, nodes, retry)
            with progress("Checking the targets") as report:
                statuses, earlier = run_sweep(asked, report, say_above_bar)
        except KeyboardInterrupt:
            again = "the same command, without --retry," if retry else "the same command"
            typer.echo(f"Stopped. The finished rows are in {out}; run {again} to go on.", err=True)
            raise typer.Exit(130) from None
        total = statuses.total()
        counts = ", ".join(f"{statuses[each]:,} {each}" for each in STATUSES if statuses[each])
        kept = f" ({earlier:,} from an earlier run)" if earlier else ""
        where = f" on an emulated {emulated.name}" if emulated and device == "cuda" else ""
        printer.say(f"{total:,} point{'s' * (total != 1)}{where} in {out}{kept}: {counts}.")
        if statuses["ok"] < total:
            typer.echo("The column error has the causes. To run those points again, add --retry.")
        if as_json:
            rows = [
                {**row._asdict(), "profile": row.profile and str(row.profile)}
                for row in read_results(out)
            ]
            printer.data.update(statuses={each: statuses[each] for each in STATUSES}, rows=rows)
