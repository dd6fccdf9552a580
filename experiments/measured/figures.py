"""Which real figures are compared. The list was fixed before any of them was emulated.

The figures are read from a folder that has `liger/all_benchmark_data.csv`, from benchmark/data in
linkedin/Liger-Kernel at ead96b6, and `peft/image-gen`, which is method_comparison/image-gen/results
in huggingface/peft at 5d602fd.
"""

from __future__ import annotations

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

# Every size of these, with plain torch. Each is a function in operators.py.
OPERATORS = (
    "cross_entropy embedding fused_linear_cross_entropy geglu swiglu layer_norm rms_norm "
    "fused_add_rms_norm megatron_rms_norm group_norm rope kl_div jsd fused_linear_jsd tvd "
    "sparsemax multi_token_attention megatron_swiglu"
).split()
# All runs but ten, which were expected to be slow to set up or to emulate: adalora, boft,
# fourierft, frod, hra, psoft, pvera, randlora, shira and waveft.
ADAPTERS = (
    "lora--flux2-klein-default lora--flux2-klein-rank64 dora--flux2-klein-rank64 "
    "full-finetuning--flux2-klein-default ia3--flux2-klein-default ln_tuning--flux2-klein-default "
    "c3a--flux2-klein-default deft--flux2-klein-default deft--flux2-klein-para "
    "delora--flux2-klein-default glora--flux2-klein-default gralora--flux2-klein-default "
    "lily--flux2-klein-default loha--flux2-klein-default lokr--flux2-klein-lr1e-3 "
    "miss--flux2-klein-default oft--flux2-klein-default peanut--flux2-klein-default "
    "road--flux2-klein-default vblora--flux2-klein-default vera--flux2-klein-default"
).split()
PEAK, ALLOCATED, RESERVED = "peak allocated", "allocated after a step", "reserved after a step"


class Case(NamedTuple):
    gpu: str  # as its driver names it
    workload: str
    description: str
    settings: dict[str, Any]
    real_bytes: dict[str, int]  # by what was counted


def liger_cases(folder: Path) -> list[Case]:
    with (folder / "liger" / "all_benchmark_data.csv").open(encoding="utf-8") as file:
        rows = list(filter(_is_listed, csv.DictReader(file)))
    cases = []
    for row in rows:
        settings = json.loads(row["extra_benchmark_config_str"])
        settings[row["x_name"]] = int(row["x_value"])
        sizes = (f"{name}={size}" for name, size in settings.items() if type(size) is int)
        mode = row["kernel_operation_mode"]
        description = f"{mode}, {' '.join(sizes)}"
        real = {PEAK: round(float(row["y_value_50"]) * 2**20)}  # the median of ten passes
        cases.append(
            Case(row["gpu_name"], row["kernel_name"], description, settings | {"mode": mode}, real)
        )
    return cases


def _is_listed(row: dict[str, str]) -> bool:
    name = row["kernel_name"]
    is_plain = row["metric_name"] == "memory" and row["kernel_provider"] in ("torch", "huggingface")
    # Its script runs the full pass in every mode, so the other modes repeat one figure.
    is_repeated = name == "group_norm" and row["kernel_operation_mode"] != "full"
    is_of_a_later_script = name == "jsd" and row["x_name"] != "V"
    return name in OPERATORS and is_plain and not (is_repeated or is_of_a_later_script)


def peft_cases(folder: Path) -> list[Case]:
    cases = []
    for name in ADAPTERS:
        run = json.loads((folder / "peft" / "image-gen" / f"{name}.json").read_text("utf-8"))
        first = run["train_info"]["metrics"][0]  # means of the 100 steps before any evaluation
        real = {
            ALLOCATED: round(first["mem allocated avg"]),
            RESERVED: round(first["mem reserved avg"]),
        }
        trained = run["train_info"]["num_trainable_params"]
        settings = {"adapter": run["run_info"]["peft_config"], "trained": trained}
        gpu = run["meta_info"]["system_info"]["accelerator"]
        workload = name.replace("--flux2-klein", "").removesuffix("-default")
        cases.append(Case(gpu, workload, f"{trained} trained weights", settings, real))
    return cases
