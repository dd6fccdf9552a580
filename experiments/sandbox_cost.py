"""The part of the benchmark that is about the sandbox: whole commands, with it and without."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.common import RESULTS
from experiments.ratios import Row, ratio_row
from tests.support import machines

ROUNDS = 15
_FOLDERS, _FILES_IN_EACH = 200, 1_000
_MACHINES = {
    machines.NAMESPACES: ("with namespaces", "< 1.02"),
    machines.LANDLOCK: ("without namespaces", "< 1.1"),
}


def seconds_of_watch(folder: str, machine: str, steps: str) -> float:
    """Until stderr is closed, which the process outside the sandbox does last."""
    command = [sys.executable, "-m", "inspector", "watch", "--steps", steps, "train.py"]
    start = time.perf_counter()
    subprocess.run(
        machines.on(machine, *command, "--save", "weights.pt"),
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        check=True,
    )
    return time.perf_counter() - start


def cost_of_the_sandbox() -> list[Row]:
    """The script has three steps, so it does the same under `--steps all`, which has no sandbox."""
    script = (RESULTS.parent / "examples/hf_trainer.py").read_text()
    script = script.replace("max_steps=5", "max_steps=3").replace("save_steps=4", "save_steps=2")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        for beside in ("", f", beside {_FOLDERS * _FILES_IN_EACH:,} files"):
            for number in range(_FOLDERS * _FILES_IN_EACH if beside else 0):
                path = Path(folder, f"data/{number % _FOLDERS}/{number}.jpg")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
            os.sync()
            variants = [(machines.NAMESPACES, "all"), *((each, "3") for each in _MACHINES)]
            seconds_of_watch(folder, *variants[0])  # fills the caches
            times: dict[tuple[str, str], list[float]] = {each: [] for each in variants}
            for turn in range(ROUNDS * len(variants)):  # in an order that rotates
                variant = variants[(turn + turn // len(variants)) % len(variants)]
                times[variant].append(seconds_of_watch(folder, *variant))
            for machine, (words, target) in _MACHINES.items():
                measure = f"watch a Trainer script in the sandbox, {words}{beside}"
                both = times[machine, "3"], times[variants[0]]
                rows.append(ratio_row(measure, *both, "runs without it", target))
    return rows
