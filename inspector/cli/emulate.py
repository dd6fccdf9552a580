"""`inspector emulate` and `inspector gpus`."""

from __future__ import annotations

import dataclasses
import os
from typing import Annotated

import typer

from inspector.cli import options
from inspector.cli.output import printing
from inspector.results.errors import InspectorError

GpuCount = Annotated[
    int | None, typer.Option(min=1, max=16, metavar="N", help="How many GPUs to emulate.")
]


def emulate(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- python train.py")
    ],
    gpu: Annotated[str, typer.Option(metavar="NAME", help="One that `inspector gpus` lists.")],
    gpu_memory: options.GpuMemory = None,
    gpu_count: GpuCount = None,
    writable: options.Writable = None,
) -> None:
    """Run a command whose Python programs have an emulated GPU."""
    from inspector import sandbox
    from inspector.emulation import choose_gpu, compiled_runtime, emulating

    spec = choose_gpu(gpu, gpu_memory)
    compiled_runtime()  # its errors come before the sandbox's
    sandbox.enter(writable or (), script="made up", nests=True)
    variables = emulating(spec, gpu_count or 1)
    try:
        os.execvpe(command[0], [command[0], *map(sandbox.in_mirror, command[1:])], variables)
    except OSError as error:
        remedy = f"python {command[0]}" if command[0].endswith(".py") else "python train.py"
        raise InspectorError(
            f"Cannot run {command[0]!r}: {error.strerror}. Name a program after the two dashes, as "
            f"in: -- {remedy}"
        ) from error


def gpus(as_json: options.Json = False) -> None:
    """List the GPUs that can be emulated."""
    from inspector.emulation.catalogue import CATALOGUE
    from inspector.present.screen.gpus import gpu_parts

    rows = [dataclasses.asdict(spec) for spec in CATALOGUE.values()]
    with printing(as_json) as printer:
        printer.show(gpu_parts(rows), {"gpus": rows})
