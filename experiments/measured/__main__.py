"""Writes results/measured_liger.csv or results/measured_peft.csv. The latter needs diffusers."""

from __future__ import annotations

import argparse
from pathlib import Path

from experiments.measured import figures
from experiments.measured.emulating import Outcome, emulated

SOURCES = {"liger": (figures.liger_cases, "operators"), "peft": (figures.peft_cases, "adapters")}


def error_percent(ours: int, real: int) -> float:
    return round(100 * (ours / real - 1), 2) or 0.0  # not -0.0


def rows_of(case: figures.Case, outcome: Outcome) -> list[dict[str, object]]:
    counters, failure = ({}, outcome) if isinstance(outcome, str) else (outcome, None)
    return [
        {
            "gpu": case.gpu,
            "workload": case.workload,
            "settings": case.description,
            "counted": counted,
            "real_bytes": real,
            "emulated_bytes": counters.get(counted),
            "error_percent": None if failure else error_percent(counters[counted], real),
            "failure": failure,
        }
        for counted, real in case.real_bytes.items()
    ]


def main() -> None:
    from experiments.common import write_table  # it imports torch, which a case's process may not

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=SOURCES)
    parser.add_argument("folder", type=Path, help="The real figures; figures.py says which.")
    options = parser.parse_args()
    read, module = SOURCES[options.source]
    try:
        cases = read(options.folder)
    except OSError as error:
        parser.error(f"{error}. experiments/measured/figures.py says what the folder should have.")
    rows = []
    for gpu in dict.fromkeys(case.gpu for case in cases):
        own = [case for case in cases if case.gpu == gpu]
        for case, outcome in zip(own, emulated(module, own), strict=True):
            rows += rows_of(case, outcome)
    write_table(f"measured_{options.source}", rows, device="emulated GPUs")


if __name__ == "__main__":
    main()
