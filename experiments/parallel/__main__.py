"""Writes results/parallel_runs.csv: real runs of Megatron beside the same runs under emulation.

It needs a checkout of NVIDIA/Megatron-LM at core_v0.16.1, in which `make -C megatron/core/datasets`
has been run, and the packages six, einops and pybind11.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import inspector
from experiments.parallel.runs import RANKS, RealRun, listed_runs

_PRETRAIN = Path(__file__).with_name("pretrain.py")
_MOCK_JOB = "--mock-data --tokenizer-type NullTokenizer --num-workers 0 --split 1 --train-iters 3"
_ONLY_STEPS = "--log-interval 1 --eval-iters 0 --eval-interval 1000"
_KINDS = ("tp", "pp", "ep", "cp")


def launch_line(run: RealRun) -> list[str]:
    words = ["torchrun", "--nproc-per-node", str(RANKS), str(_PRETRAIN)]
    for flag, value in run.options.items():
        words += [flag] if value is True else [flag, str(value)]
    return [*words, *_MOCK_JOB.split(), *_ONLY_STEPS.split()]


def configuration(run: RealRun) -> str:
    """A name that the runs which are emulated alike have in common."""
    settings = json.dumps([run.gpu, run.options, run.environment], sort_keys=True)
    return hashlib.sha256(settings.encode()).hexdigest()[:8]


def emulate(run: RealRun, megatron: Path, out: Path) -> None:
    watch = [sys.executable, "-m", "inspector", "watch", "--gpu", run.gpu, "--steps", "2"]
    if run.degree("ep") > 1:
        watch += ["--imbalance", "1"]
    path = os.pathsep.join([str(_PRETRAIN.parents[2]), os.environ.get("PYTHONPATH", "")])
    own = {"PYTHONPATH": path, "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # workers are slow to start
    with out.with_suffix(".log").open("w") as log:
        subprocess.run(
            [*watch, "--out", str(out), *launch_line(run)],
            cwd=megatron,
            env=os.environ | run.environment | own,
            stdout=log,
            stderr=log,
            check=False,
        )


def error_percent(ours: float, real: float) -> float:
    return round(100 * (ours / real - 1), 2) or 0.0  # not -0.0


def compared(real: RealRun, out: Path) -> dict[str, Any]:
    if not (out / "run.json").exists():
        return {"failure": "no result"}
    run = inspector.load(out / "run.json")
    if len(run.steps) < 2:
        return {"failure": f"ended after {len(run.steps)} steps"}
    peaks = run.ranks.sort_values("rank")["peak_bytes"] if real.degree("pp") > 1 else None
    if peaks is None:
        peak = run.allocated_bytes
    else:
        peak = peaks.iloc[-1] if real.counted == "last" else peaks.max()
    return {
        "emulated_bytes": peak,
        "memory_error_percent": error_percent(peak, real.peak_bytes),
        "emulated_seconds": round(run.step_seconds, 4),
        "time_error_percent": error_percent(run.step_seconds, real.step_seconds),
        "failure": None,
    }


def row_of(run: RealRun, out: Path) -> dict[str, Any]:
    return {
        "source": run.source,
        "case": run.case,
        "gpu": run.gpu,
        "configuration": configuration(run),
        **{kind: run.degree(kind) for kind in _KINDS},
        "counted": run.counted,
        "real_bytes": run.peak_bytes,
        "real_seconds": run.step_seconds,
        **compared(run, out),
    }


def medians(table: pd.DataFrame) -> pd.DataFrame:
    """The size of the errors, for each kind of parallelism and each source."""
    kinds = {"any": table} | {kind: table[table[kind] > 1] for kind in _KINDS[1:]}
    return pd.DataFrame(
        {
            "kind": kind,
            "source": source,
            "runs": len(part),
            "configurations": part["configuration"].nunique(),
            "failures": part["failure"].count(),
            "memory_percent": part["memory_error_percent"].abs().median(),
            "time_percent": part["time_error_percent"].abs().median(),
        }
        for kind, rows in kinds.items()
        for source, part in [("both", rows), *rows.groupby("source")]
    )


def main() -> None:
    from experiments.common import write_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The real figures; runs.py says which.")
    parser.add_argument("megatron", type=Path, help="The checkout of Megatron-LM.")
    parser.add_argument("out", type=Path, help="For results and logs. Those there are used again.")
    options = parser.parse_args()
    try:
        runs = listed_runs(options.folder)
    except OSError as error:
        parser.error(f"{error}. experiments/parallel/runs.py says what the folder should have.")
    if not (options.megatron / "pretrain_gpt.py").exists():
        parser.error(f"{options.megatron} has no pretrain_gpt.py.")
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for run in runs:
        out = options.out.resolve() / configuration(run)
        if not (out / "run.json").exists():
            print(f"{run.case}: see {out}.log", flush=True)
            emulate(run, options.megatron, out)
        rows.append(row_of(run, out))
    write_table("parallel_runs", rows, device="emulated GPUs")
    print(medians(pd.DataFrame(rows)).to_string(index=False))


if __name__ == "__main__":
    main()
