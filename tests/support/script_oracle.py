"""Ground truth for a whole script, taken without any of the product's engines.

The script runs in a new process, with this file as the program around it.
"""

from __future__ import annotations

import hashlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Truth(NamedTuple):
    peak_bytes: int  # on CUDA, max_memory_allocated
    reserved_bytes: int | None  # max_memory_reserved, and None on the CPU
    steps: int  # of any optimizer: one that a loss scaler skips is not counted


def environment(gpu: str | None) -> dict[str, str]:
    """No network, and no real GPU for a script that is meant for the CPU."""
    variables = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return os.environ | variables | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})


def measure(script: Path, *arguments: object, gpu: str | None = None, cwd: Path) -> Truth:
    """On the CPU, or on the emulated GPU of that name."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "truth.json")
        command = [sys.executable, "-m", "tests.support.script_oracle", answer, script, *arguments]
        if gpu:
            flags = "--gpu", gpu, "--writable", folder
            command = [sys.executable, "-m", "inspector", "emulate", *flags, "--", *command]
        subprocess.run(list(map(str, command)), cwd=cwd, env=environment(gpu), check=True)
        return Truth(*json.loads(answer.read_text()))


def digest(weights: Path) -> str:
    """Of the names and the bits in a saved state dict."""
    import torch

    total = hashlib.sha256()
    for name, tensor in torch.load(weights).items():
        total.update(name.encode() + tensor.flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()


def _run(script: str) -> Truth:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from tests.support import oracle

    def run() -> None:
        runpy.run_path(script, run_name="__main__")

    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(None))
    if not torch.cuda.is_available():
        return Truth(oracle.watch(run).peak_bytes, None, len(steps))
    run()
    return Truth(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), len(steps))


if __name__ == "__main__":
    _, _answer, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).parent)
    Path(_answer).write_text(json.dumps(_run(sys.argv[0])))
