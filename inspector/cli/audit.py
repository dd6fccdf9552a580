"""`inspector audit`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from inspector.cli import options
from inspector.cli.output import progress, screen_width
from inspector.sizes import format_size, parse_size


def audit(
    target: options.Target,
    batch: options.Batch = None,
    seq: options.Seq = None,
    settings: options.Settings = None,
    dtype: options.Dtype = None,
    autocast: options.Autocast = None,
    device: options.Device = None,
    fail_above: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Exit with status 1 if the findings add up to more."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write findings.csv.")] = None,
) -> None:
    """Find memory that is kept for nothing, and say how to free it."""
    keywords = options.target_options(batch, seq, settings)
    limit = None if fail_above is None else parse_size(fail_above)
    options.check_folder(out)
    with progress() as report:
        report("Building the model", 0, None)
        from inspector.auditing import audit_step
        from inspector.files import csv_text, write_files
        from inspector.screen.audit import audit_text
        from inspector.workload import Workload, build

        findings = audit_step(build(Workload(target, keywords, dtype, autocast, device))[0], report)
    typer.echo(audit_text(findings, screen_width()))
    if out is not None:
        write_files({out / "findings.csv": csv_text(findings)})
        typer.echo(f"\nWrote findings.csv to {out}")
    if limit is not None and (wasted := int(findings["bytes"].sum())) > limit:
        excess = f"{format_size(wasted - limit)} more than --fail-above {fail_above}"
        typer.echo(f"failed: the findings add up to {format_size(wasted)}, {excess}.", err=True)
        raise typer.Exit(1)
