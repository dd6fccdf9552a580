"""Runs a script on an emulated GPU, and compares it with a memory snapshot from a real one.

The script is stopped when it takes its own snapshot, so it never writes over the real one.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd

import inspector
from experiments.snapshot_trace import Snapshot, Summary, read_snapshot, replay


class _Taken(BaseException):
    """Stops the script. It is not an Exception, which the script might catch."""


def snapshot_of(command: list[str], nth: int = 1, record: bool = False) -> Snapshot:
    """The nth snapshot that the script takes, or with `record`, one of the whole script."""
    import torch

    memory = torch.cuda.memory
    take, calls, taken = memory._snapshot, itertools.count(1), []

    def take_and_stop(*args: Any, **kwargs: Any) -> Snapshot:
        snapshot = take(*args, **kwargs)
        if next(calls) == nth:
            taken.append(snapshot)
            raise _Taken
        return snapshot

    script = Path(command[0]).resolve()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", list(command)))
        stack.enter_context(mock.patch.object(sys, "path", [str(script.parent), *sys.path]))
        stack.enter_context(contextlib.chdir("."))
        if record:
            memory._record_memory_history(context=None, clear_history=True)
            stack.callback(memory._record_memory_history, None)
        else:
            stack.enter_context(mock.patch.object(memory, "_snapshot", take_and_stop))
        try:
            runpy.run_path(str(script), run_name="__main__")
        except _Taken:
            pass
        except SystemExit as stop:
            if stop.code:
                raise
        if record:
            return take()
    if not taken:
        raise inspector.InspectorError(
            f"{command[0]} took {next(calls) - 1} memory snapshots, and number {nth} was asked "
            "for. Give a lower --nth, or --record to trace the whole script."
        )
    return taken[0]


def compare(real: Summary, emulated: Summary) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name in "allocated", "reserved":
        theirs, ours = (getattr(each, f"{name}_bytes") for each in (real, emulated))
        row[f"real_{name}_bytes"] = theirs
        row[f"emulated_{name}_bytes"] = ours
        row[f"{name}_error_percent"] = round(100 * (ours / theirs - 1), 4)
    pairs = enumerate(itertools.zip_longest(real.events, emulated.events))
    difference = next((index for index, (theirs, ours) in pairs if theirs != ours), None)
    return row | {
        "real_allocations": real.allocations,
        "emulated_allocations": emulated.allocations,
        "same_order": difference is None,
        "first_different_event": difference,
    }


def with_row(path: Path, row: dict[str, Any]) -> str:
    """The text of the table at `path`, with `row` in place of the one with its label, or added."""
    old = pd.read_csv(path, dtype=str, na_filter=False).to_dict("records") if path.exists() else []
    rows = {each["label"]: each for each in [*old, row]}
    return pd.DataFrame(list(rows.values()), dtype=object).to_csv(index=False)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m experiments.snapshot", description=__doc__)
    parser.add_argument("--gpu", required=True, help="a name from `inspector gpus`")
    parser.add_argument("--gpu-memory", metavar="SIZE", help="in place of that GPU's own")
    parser.add_argument("--label", help="add or replace this row of results/snapshots.csv")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--nth", type=int, default=1, help="which of the script's snapshots")
    which.add_argument("--record", action="store_true", help="trace a script that takes none")
    parser.add_argument("snapshot", type=Path, help="from a real GPU: a pickle, or a gzipped one")
    parser.add_argument("command", nargs="+", metavar="SCRIPT", help="after --, with its arguments")
    return parser


def main() -> None:
    options = _parser().parse_args()
    if not Path(options.command[0]).is_file():
        raise inspector.InspectorError(
            f"There is no file {options.command[0]}. Give the script's path, without `python`."
        )
    real = replay(read_snapshot(options.snapshot))
    results = Path(__file__).parents[1] / "results"  # `common` would import torch too early
    inspector.emulate(options.gpu, memory=options.gpu_memory, writable=[results])
    import torch

    emulated = replay(snapshot_of(options.command, options.nth, options.record))
    row = compare(real, emulated)
    for name, value in row.items():
        if value is not None:
            print(f"{name:26}{value:,}" if type(value) is int else f"{name:26}{value}")
    if (index := row["first_different_event"]) is not None:
        for name, each in ("real", real), ("emulated", emulated):
            print(f"{name} (action, bytes, allocation): {each.events[index : index + 3]}")
    if options.label:
        from experiments.common import RESULTS, write_text

        path = RESULTS / "snapshots.csv"
        about = {"label": options.label, "emulated_gpu": options.gpu}
        write_text(path, with_row(path, about | row | {"torch": str(torch.__version__)}))


if __name__ == "__main__":
    try:
        main()
    except inspector.InspectorError as error:
        sys.exit(f"Error: {error}")
