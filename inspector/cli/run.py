"""`inspector run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from inspector.cli import options
from inspector.cli.output import printing, progress
from inspector.cli.report import write_page


@options.with_target_options
def run(
    target: options.Target,
    flags: options.TargetOptions,
    meter: options.Meter = "auto",
    timing: options.Timing = True,
    meta: options.Meta = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also run a plain step, and show both figures.")
    ] = False,
    out: Annotated[
        Path | None, options.out_folder("Write nodes.csv, saved.csv, modules.csv, profile.json.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Show what each call of a model keeps, and on which line."""
    options.check_report(html)
    flags.start_emulation()
    with printing(as_json) as printer:
        with progress("Building the model") as report:
            from inspector.engines.inspect import inspect_step
            from inspector.results.profile import files_of

            step, where = flags.build(target, meta)
            profile = inspect_step(step, where, meter, timing, verify, report)
        printer.show_result(profile)
        if out is not None:
            printer.write(out, files_of(profile))
        if html is not None:
            write_page([profile], html, printer)
