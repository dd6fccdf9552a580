"""`inspector run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from inspector.cli import options
from inspector.cli.output import progress, screen_width


def run(
    target: options.Target,
    batch: options.Batch = None,
    seq: options.Seq = None,
    settings: options.Settings = None,
    dtype: options.Dtype = None,
    autocast: options.Autocast = None,
    device: options.Device = None,
    meter: Annotated[str, typer.Option(metavar="M", help="auto, allocator or process.")] = "auto",
    timing: Annotated[bool, typer.Option(help="Time each node.")] = True,
    meta: options.Meta = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also run a plain step, and show both figures.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write nodes.csv, saved.csv, modules.csv, profile.json."),
    ] = None,
) -> None:
    """Measure one training step, node by node."""
    keywords = options.target_options(batch, seq, settings)
    options.check_folder(out)
    with progress() as report:
        report("Building the model", 0, None)
        from inspector.inspection import inspect_step
        from inspector.profile import write_folder
        from inspector.workload import Workload, build

        step, where = build(Workload(target, keywords, dtype, autocast, device, meta))
        profile = inspect_step(step, where, meter, timing, verify, report)
    typer.echo(profile.summary(screen_width()))
    if out is not None:
        write_folder(profile, out)
        typer.echo(f"\nWrote nodes.csv, saved.csv, modules.csv and profile.json to {out}")
