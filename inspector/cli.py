"""The `inspector` command. Torch is imported only once there is work for it."""

from __future__ import annotations

import ast
import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from inspector.errors import InspectorError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_WORDS = {"true": True, "false": False, "none": None, "null": None}


@app.callback()
def _commands() -> None:
    """What a PyTorch training step keeps in memory, and which line keeps it."""


@app.command()
def run(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="file.py:function or package.module:function, returning (model, args) or "
            "(model, args, kwargs); or hf:NAME, timm:NAME or torchvision:NAME, built with random "
            "weights.",
        ),
    ],
    batch: Annotated[int | None, typer.Option(min=1, metavar="N", help="Batch size.")] = None,
    seq: Annotated[int | None, typer.Option(min=1, metavar="N", help="Sequence length.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="A keyword of the factory, or a field of the configuration. Repeatable.",
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="T", help="Convert weights and inputs, e.g. to bfloat16.")
    ] = None,
    autocast: Annotated[
        str | None, typer.Option(metavar="T", help="Run forward under autocast to this dtype.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. Default: the model's.")
    ] = None,
    meter: Annotated[str, typer.Option(metavar="M", help="auto, allocator or process.")] = "auto",
    timing: Annotated[bool, typer.Option(help="Time each node.")] = True,
    meta: Annotated[
        bool, typer.Option("--meta", help="Build no real weights, for a model that does not fit.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also run a plain step, and show both figures.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write nodes.csv, saved.csv, modules.csv, profile.json."),
    ] = None,
) -> None:
    """Measure one training step, node by node."""
    options = _parse_settings(settings or [])
    for name, value in (("batch", batch), ("seq", seq)):
        if value is not None and options.setdefault(name, value) != value:
            raise InspectorError(f"--{name} and --set {name}=... disagree. Give only one of them.")
    if out is not None and out.exists() and not out.is_dir():
        raise InspectorError(f"--out needs a folder, but {out} is a file. Choose another path.")

    with _progress() as report:
        report("Building the model", 0, None)
        from inspector.inspection import inspect_step
        from inspector.profile import write_folder
        from inspector.workload import Workload, build

        step, where = build(Workload(target, options, dtype, autocast, device, meta))
        profile = inspect_step(step, where, meter, timing, verify, report)
    typer.echo(profile.summary(max(shutil.get_terminal_size((120, 40)).columns, 80)))
    if out is not None:
        write_folder(profile, out)
        typer.echo(f"\nWrote nodes.csv, saved.csv, modules.csv and profile.json to {out}")


def _parse_settings(settings: list[str]) -> dict[str, Any]:
    options = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not key or not equals:
            raise InspectorError(f"Cannot read --set {setting!r}. Write --set KEY=VALUE.")
        try:
            options[key] = (
                _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
            )
        except (ValueError, SyntaxError):
            options[key] = text
    return options


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """One bar per phase on stderr, once the phase has taken a moment."""
    from tqdm import tqdm

    bars: dict[str, Any] = {}

    def report(phase: str, done: int, total: int | None) -> None:
        if phase not in bars:
            close()
            # No estimate of the time left: a few distinct nodes take nearly all of it.
            counted = (
                ": {n:,} of {total:,} nodes, {elapsed}" if total else ": {n:,} nodes, {elapsed}"
            )
            counts = phase in ("Recording", "Measuring")
            bars[phase] = tqdm(
                desc=phase,
                total=total,
                leave=False,
                delay=1 if counts or not sys.stderr.isatty() else 0,
                mininterval=0.1 if sys.stderr.isatty() else 2,
                miniters=1,
                bar_format="{desc}" + (counted if counts else "..."),
            )
        bars[phase].update(done - bars[phase].n)

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    try:
        yield report
    finally:
        close()


def main() -> None:
    try:
        app(prog_name="inspector")
    except InspectorError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(1)
