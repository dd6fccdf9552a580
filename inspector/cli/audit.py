"""`inspector audit`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from inspector.cli import options
from inspector.cli.output import fail, printing, progress, screen_width
from inspector.results.errors import AUDIT_NEEDS_VALUES, InspectorError
from inspector.results.files import csv_text, json_text
from inspector.results.sizes import format_size, parse_size


@dataclass
class _AuditOptions(options.TargetOptions):
    """The target's options, with those hidden that an audit takes only to refuse them."""

    compile: Annotated[bool, typer.Option("--compile", hidden=True)] = False
    gpu: Annotated[str | None, typer.Option(hidden=True)] = None
    gpu_memory: Annotated[str | None, typer.Option(hidden=True)] = None
    writable: Annotated[list[str] | None, typer.Option(hidden=True)] = None


@options.with_target_options
def audit(
    target: options.Target,
    flags: _AuditOptions,
    fail_above: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Exit with status 1 if the findings add up to more."),
    ] = None,
    out: Annotated[Path | None, options.out_folder("Write findings.csv and audit.json.")] = None,
    as_json: options.Json = False,
) -> None:
    """Find memory that is kept for nothing, and say how to free it."""
    if flags.gpu or flags.gpu_memory:
        raise InspectorError(AUDIT_NEEDS_VALUES)
    flags.refuse_compile("An audit experiments on single calls, and compiled code has none.")
    limit = None if fail_above is None else parse_size(fail_above)
    with printing(as_json) as printer:
        with progress("Building the model") as report:
            from inspector.engines.audit import audit_step
            from inspector.present.screen.audit import audit_parts
            from inspector.results.audit import findings_of

            step, _ = flags.build(target)
            document = audit_step(step, report)
        printer.show(audit_parts(document, screen_width()), document)
        if out is not None:
            table = csv_text(findings_of(document))
            printer.write(out, {"findings.csv": table, "audit.json": json_text(document)})
    if limit is not None and (wasted := sum(row["bytes"] for row in document["findings"])) > limit:
        excess = f"{format_size(wasted - limit)} more than --fail-above {fail_above}"
        fail(f"the findings add up to {format_size(wasted)}, {excess}.")
