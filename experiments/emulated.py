"""The 51 architectures on an emulated GPU, beside torch's counters and the path on the CPU.

inspector emulate --gpu h100 --writable results -- python -m experiments.emulated
"""

from __future__ import annotations

import sys
from typing import Any

from experiments import gpu_steps  # isort: skip

import torch

from experiments.architectures import architectures
from experiments.common import Factory, write_table
from tests.support import gpu_oracle
from tests.support.steps import seed_all

FIGURES = ("held", "peak", "allocated", "reserved")


def masks_for(tokens: torch.Tensor) -> dict[str, dict[str, torch.Tensor]]:
    ones = torch.ones(tokens.shape[0], tokens.shape[-1], dtype=torch.int64)
    padded = ones.clone()
    padded[0, 2 * ones.shape[1] // 3 :] = 0
    return {"no": {}, "ones": {"attention_mask": ones}, "padded": {"attention_mask": padded}}


def paths(factory: Factory) -> dict[str, Any]:
    """In eval mode, since the two devices would drop different layers."""
    seed_all(0)
    model, args, kwargs = factory()
    found: dict[str, Any] = {}
    masks = masks_for(kwargs[model.main_input_name]) if kwargs else {"no": {}}
    on_cpu = {
        name: gpu_oracle.attention_masks(model.eval(), args, kwargs | mask)
        for name, mask in masks.items()
    }
    for name, mask in masks.items():
        on_gpu = gpu_oracle.attention_masks(*gpu_oracle.on_gpu((model, args, kwargs | mask)))
        found[f"same_with_{name}_mask"] = on_gpu == on_cpu[name] if on_cpu[name] else None
    if any(".experts." in name for name, _ in model.named_parameters()):
        model.set_experts_implementation("eager")
        tokens = gpu_oracle.tokens_by_expert(*gpu_oracle.on_gpu((model, args, kwargs)))
        found.update(fewest_expert_tokens=min(tokens), most_expert_tokens=max(tokens))
    return found


def main() -> None:
    rows = []
    for library, _, name, factory in architectures():
        print(name, file=sys.stderr)
        truth = gpu_steps.in_new_process(gpu_steps.plain_figures, factory)
        ours = gpu_steps.in_new_process(gpu_steps.inspector_figures, factory)
        row: dict[str, Any] = {"library": library, "model": name}
        for peak in ("peak", "requested_peak"):
            error = ours["peak_bytes"] / truth[f"{peak}_bytes"] - 1
            row[f"{peak}_error_percent"] = round(100 * error, 3)
        for figure in FIGURES:
            row[f"counter_{figure}_bytes"] = counted = truth[f"{figure}_bytes"]
            row[f"{figure}_error_bytes"] = ours.pop(f"{figure}_bytes") - counted
        device = ours.pop("device")
        rows.append(row | ours | gpu_steps.in_new_process(paths, factory))
    write_table("emulated", rows, device)


if __name__ == "__main__":
    main()
