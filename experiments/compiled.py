"""How much of what a compiled model holds has a module and a line, and whether the totals hold.

python -m experiments.compiled
inspector emulate --gpu h100 --writable results -- python -m experiments.compiled

Each model is inspected before it has been compiled, and again after it has trained.
"""

from __future__ import annotations

import gc
import sys
import warnings
from typing import Any

from experiments import gpu_steps  # isort: skip

import torch

import inspector
from experiments.architectures import architectures
from experiments.common import Factory, write_table
from experiments.regions import plain_step
from tests.support import gpu_oracle
from tests.support.steps import activations, seed_all

MODELS = ("GPT2LMHeadModel", "LlamaForCausalLM", "vit_tiny_patch16_224", "resnet18")
BACKENDS = ("inductor", "aot_eager")


def inspected(workload: Any) -> inspector.Profile:
    seed_all(0)
    return inspector.inspect(*workload, timing=False)


def shares(profile: inspector.Profile, eager: inspector.Profile) -> dict[str, float]:
    """An eager recording sees each call itself, so it is a check on what the graphs say."""
    saved = activations(profile)
    placed = saved[saved["op"] != "compiled"].dropna(subset=["module", "source"])
    calls = set(zip(eager.nodes["module"], eager.nodes["source"], strict=True))
    agrees = [pair in calls for pair in zip(placed["module"], placed["source"], strict=True)]
    return {
        "with_origin_percent": round(100 * placed["bytes"].sum() / profile.held_bytes, 3),
        "at_an_eager_call_percent": round(
            100 * placed["bytes"][agrees].sum() / profile.held_bytes, 3
        ),
    }


def measure(factory: Factory, backend: str, device: str) -> list[dict[str, Any]]:
    torch.compiler.reset()
    seed_all(0)
    workload = gpu_oracle.on_gpu(factory()) if device == "cuda" else factory()
    eager = inspected(workload)
    workload[0].compile(backend=backend)
    profiles = {"before its first step": inspected(workload)}
    gc.collect()  # the compiler's garbage would go under the counters
    for _ in range(2):
        truth = plain_step(workload, device)
    torch.compiler.reset()
    plain_step(workload, device)
    profiles["after a step"] = inspected(workload)
    return [
        {
            "inspected": when,
            "eager_held_bytes": eager.held_bytes,
            "held_bytes": profile.held_bytes,
            **shares(profile, eager),
            "held_error_bytes": profile.held_bytes - truth.held_bytes,
            "peak_error_bytes": profile.peak_bytes - truth.peak_bytes,
        }
        for when, profile in profiles.items()
    ]


def main() -> None:
    warnings.simplefilter("ignore")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    factories = {name: factory for _, _, name, factory in architectures()}
    rows = []
    for backend in BACKENDS:
        for name in MODELS:
            for row in measure(factories[name], backend, device):
                rows.append({"backend": backend, "model": name, **row})
                print(rows[-1], file=sys.stderr)
    if device == "cuda":
        write_table("emulated_compiled", rows, gpu_steps.gpu_description())
    else:
        write_table("compiled", rows)


if __name__ == "__main__":
    main()
