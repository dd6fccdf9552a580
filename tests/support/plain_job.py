"""A job as `fit` is asked about it, and as `plain_script` runs it in a new process."""

import collections
import json
import subprocess
import sys
from typing import NamedTuple

from tests.support import script_oracle
from tests.support.plain_script import PastedCode


class PlainJob(NamedTuple):
    target: str  # hf:FOLDER, timm:NAME, torchvision:NAME or module:function
    gpu: str
    batch: int
    seq: int | None = None
    largest: str = "batch"
    dtype: str | None = None
    autocast: str | None = None
    optimizer: str = "adamw"
    accumulate: int = 1
    lora: int | None = None
    quantize: str | None = None
    gpu_memory: str | None = None

    def fit(self, folder, *more):
        """What `inspector fit --json` prints."""
        given = {k: v for k, v in self._asdict().items() if k != "target" and v is not None}
        flags = (text for k, v in given.items() for text in (f"--{k.replace('_', '-')}", v))
        done = _inspector(folder, "fit", self.target, *flags, *more, "--json")
        assert done.stdout, done.stderr
        answer = json.loads(done.stdout)
        assert done.returncode == {True: 0, False: 1, None: 3}[answer["fits"]], done.stderr
        return answer

    def reserved_bytes(self, folder, code=""):
        """None if it runs out of memory."""
        (used,) = self.used_bytes(folder, [(code, None)])
        return used and used["reserved"]

    def used_bytes(self, folder, scripts):
        """For each pair of pasted lines and `TrainingArguments`: what is reserved and allocated.

        Without the arguments it is a plain loop. None stands for running out of memory.
        """
        gpu = ["--gpu", self.gpu, *(["--gpu-memory", self.gpu_memory] if self.gpu_memory else [])]
        groups, used = collections.defaultdict(list), {}  # those of one group share their imports
        for script in scripts:
            groups[PastedCode(script[0]).section("Before torch")].append(script)
        for group in groups.values():
            module = "tests.support.plain_script"
            command = sys.executable, "-m", module, json.dumps(self._asdict()), json.dumps(group)
            done = _inspector(folder, "emulate", *gpu, "--", *command)
            assert done.returncode == 0, done.stderr
            used.update(zip(group, json.loads(done.stdout.splitlines()[-1]), strict=True))
        return [used[script] for script in scripts]

    def gradient_errors(self, folder, scripts):
        """For the same pairs: the distance from the job's own gradient, as a share of its norm."""
        module = "tests.support.plain_gradients"
        command = sys.executable, "-m", module, json.dumps(self._asdict()), json.dumps(scripts)
        variables = script_oracle.environment(None) | {"USE_HUB_KERNELS": "0"}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])


def _inspector(folder, *arguments):
    command = [sys.executable, "-m", "inspector", *map(str, arguments)]
    variables = script_oracle.environment("any") | {"USE_HUB_KERNELS": "0"}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
