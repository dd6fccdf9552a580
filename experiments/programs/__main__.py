"""Writes results/programs.csv: whether other people's programs run by their own lines.

Given names of programs, it runs only those, and replaces their rows. It needs Linux and PyPI.
"""

from __future__ import annotations

import argparse
import shlex
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.common import RESULTS, write_text
from experiments.programs.catalogue import Program, read_programs
from experiments.programs.environments import Environment
from experiments.programs.running import Outcome, options_of, watch

TABLE = RESULTS / "programs.csv"


def figures_of(document: dict[str, Any]) -> dict[str, Any]:
    return {
        "ranks": document["environment"].get("ranks", 1),
        "peak_gib": f"{max(step['peak_bytes'] for step in document['steps']) / 2**30:.2f}",
        "reserved_gib": f"{document['reserved_bytes'] / 2**30:.2f}",
        "notices": " ".join(dict.fromkeys(notice["code"] for notice in document["notice_codes"])),
    }


def row_of(program: Program, outcome: Outcome) -> dict[str, Any]:
    return {
        "program": program.name,
        "package": program.package.requirement,
        "model": program.model,
        "ran_unchanged": outcome.failure is None,
        "cause": outcome.failure,
        **dict.fromkeys(["ranks", "peak_gib", "reserved_gib", "notices"]),
        **(figures_of(outcome.document) if outcome.failure is None else {}),
        "host_ram_gib": f"{outcome.ram_bytes / 2**30:.2f}",
        "published": program.published,
        "published_in": program.published_in,
        "options": shlex.join(options_of(program)),
        "line": program.line,
        "line_from": program.source,
        "line_differs_by": program.differs,
        "torch": metadata.version("torch"),
        "device": "emulated GPUs",
    }


def merge(row: dict[str, Any], order: list[str]) -> None:
    earlier = pd.read_csv(TABLE, dtype=str).to_dict("records") if TABLE.exists() else []
    rows = {each["program"]: each for each in [*earlier, row]}
    table = pd.DataFrame([rows[name] for name in order if name in rows], dtype=object)
    write_text(TABLE, table.to_csv(index=False))


def main() -> None:
    programs = read_programs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(programs))
    parser.add_argument("--keep", type=Path, help="a folder for the environments and the output")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in programs]:
        parser.error(f"programs.toml has no {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        parent = (options.keep or Path(scratch)).resolve()
        for name in options.names or programs:
            environment = Environment(parent, programs[name].package)
            environment.install()
            row = row_of(programs[name], watch(programs[name], environment, parent))
            merge(row, list(programs))
            answer = row["cause"] or f"peak {row['peak_gib']} GiB, {row['ranks']} ranks"
            print(f"{name}: {answer}, {row['host_ram_gib']} GiB of RAM", flush=True)


if __name__ == "__main__":
    main()
