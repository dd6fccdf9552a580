"""The 51 architectures as large models train: checkpointed, under autocast, and compiled.

python -m experiments.regions
inspector emulate --gpu h100 --writable results -- python -m experiments.regions

Given names of settings or models, it measures only those, and replaces their rows.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import warnings
from typing import Any

from experiments import gpu_steps  # isort: skip

import pandas as pd
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import inspector
from experiments.architectures import architectures
from experiments.common import RESULTS, Factory, write_table
from experiments.emulated import masks_for
from inspector.results.result import document_of
from tests.support import gpu_oracle, oracle
from tests.support.steps import seed_all

SETTINGS = ("checkpointing", "checkpointing+autocast+mask", "aot_eager", "inductor")
WITH_INDUCTOR = (
    "GPT2LMHeadModel LlamaForCausalLM Qwen3ForCausalLM GPTNeoXForCausalLM BertForMaskedLM "
    "DistilBertForMaskedLM BartForConditionalGeneration resnet18 squeezenet1_1 vit_tiny_patch16_224"
).split()


class Step(nn.Module):
    def __init__(self, model: Any, autocast: str | None) -> None:
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        on = self.autocast
        with torch.autocast(on, torch.bfloat16) if on else contextlib.nullcontext():
            return oracle.loss_of(self.model(*args, **kwargs))


def checkpoint_blocks(model: Any) -> None:
    """With the library's own switch, if it has one for this model."""
    body = getattr(model, "body", model)
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable()
        return
    with contextlib.suppress(AttributeError, AssertionError):
        body.set_grad_checkpointing()
        return
    stacks = [each for each in body.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    inner = {module for stack in stacks for block in stack for module in block.modules()}
    for block in (block for stack in stacks if stack not in inner for block in stack):
        if list(block.children()):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def built(factory: Factory, setting: str, device: str) -> Any:
    seed_all(0)
    model, args, kwargs = factory()
    if "mask" in setting and kwargs:
        kwargs |= masks_for(kwargs[model.main_input_name])["padded"]
    if device == "cuda":
        model, args, kwargs = gpu_oracle.on_gpu((model, args, kwargs))
    if "checkpointing" in setting:
        checkpoint_blocks(model)
    else:
        model = torch.compile(model, backend=setting)
    return Step(model, device if "autocast" in setting else None), args, kwargs


def plain_step(workload: Any, device: str) -> oracle.Truth:
    if device == "cpu":
        seed_all(0)
        return oracle.step(*workload)
    held = gpu_oracle.step(*workload, before_each=lambda: seed_all(0)).held_bytes
    seed_all(0)
    return oracle.Truth(held, gpu_oracle.rounded_peak(*workload))


def measure(factory: Factory, setting: str, device: str) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.compiler.reset()
    gc.collect()  # the last model's garbage would go under the counters
    try:
        workload = built(factory, setting, device)
        for _ in range(2):  # the first compiles, and fills the model's caches
            truth = plain_step(workload, device)
    except Exception as error:
        return {"plain_step_raises": type(error).__name__}
    seed_all(0)
    profile = inspector.inspect(*workload, timing=False)
    codes = {each["code"] for each in document_of(profile).get("notice_codes", ())}
    return {
        "regions": int(profile.nodes["op"].isin(["checkpoint", "compiled"]).sum()),
        "held_error_bytes": profile.held_bytes - truth.held_bytes,
        "peak_bytes": profile.peak_bytes,
        "oracle_peak_bytes": truth.peak_bytes,
        "peak_error_percent": round(100 * (profile.peak_bytes / truth.peak_bytes - 1), 3),
        "unmeasured": len(profile.unmeasured),
        "notices": " ".join(sorted(codes)),
    }


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    table = {"cpu": "architectures_regions", "cuda": "emulated_regions"}[device]
    settings = [each for each in SETTINGS if each in sys.argv[1:]] or SETTINGS
    names = set(sys.argv[1:]).difference(SETTINGS)
    rows = {}
    if sys.argv[1:] and (path := RESULTS / f"{table}.csv").exists():
        earlier = pd.read_csv(path).drop(columns=["torch", "device"]).to_dict("records")
        rows = {(row["setting"], row["model"]): row for row in earlier}
    for setting in settings:
        for _, _, name, factory in architectures():
            if name in (names or {name}) and (setting != "inductor" or name in WITH_INDUCTOR):
                row = measure(factory, setting, device)
                print(setting, name, row, file=sys.stderr)
                rows[setting, name] = {"setting": setting, "model": name, **row}
        ordered = sorted(rows.values(), key=lambda row: SETTINGS.index(row["setting"]))
        write_table(table, ordered, gpu_steps.gpu_description() if device == "cuda" else None)


if __name__ == "__main__":
    main()
