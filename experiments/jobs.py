"""Writes results/jobs.csv: what `fit` says of twenty jobs, and what plain scripts then do.

Given numbers of jobs, it runs only those, and replaces their rows.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import pandas as pd

from experiments.common import RESULTS, write_table
from tests.support.plain_job import PlainJob

GPT2, LLAMA, OWN = "hf:examples/gpt2-small", "hf:examples/llama-8b", "experiments.job_models:"
BF16 = "bfloat16"
JOBS = {
    "text": [
        PlainJob(GPT2, "t4", 32, 1024),
        PlainJob(GPT2, "rtx3090", 32, 1024, autocast=BF16, optimizer="adamw-8bit", accumulate=2),
        PlainJob(LLAMA, "h200", 1, 32768, "seq", BF16, optimizer="adamw-fused"),
        PlainJob(LLAMA, "l40s", 4, 2048, dtype=BF16, lora=16),
        PlainJob(LLAMA, "rtx4090", 1, 50000, "seq", BF16, lora=32, quantize="nf4"),
        PlainJob(f"{OWN}bert", "l4", 128, 512, autocast=BF16),
        PlainJob(f"{OWN}t5", "a10g", 1, 8192, "seq", optimizer="adafactor"),
    ],
    "vision": [
        PlainJob("torchvision:resnet50", "t4", 256, optimizer="sgd-momentum"),
        PlainJob("torchvision:convnext_tiny", "rtx3090", 512, autocast=BF16),
        PlainJob("torchvision:vit_b_16", "a100-40gb", 512),
        PlainJob("timm:swin_tiny_patch4_window7_224", "rtx5090", 1024, autocast=BF16),
        PlainJob("timm:efficientnet_b0", "l4", 512, optimizer="sgd"),
    ],
    "audio": [
        PlainJob(f"{OWN}whisper", "t4", 128, autocast="float16"),
        PlainJob(f"{OWN}wav2vec2", "a10g", 64, 160_000),
        PlainJob(f"{OWN}wav2vec2", "rtx4090", 4, 4_000_000, "seq", autocast=BF16),
        PlainJob(f"{OWN}spectrogram_transformer", "a100-80gb", 256, optimizer="adamw-fused"),
    ],
    "diffusion": [
        PlainJob(f"{OWN}unet", "rtx4090", 64),
        PlainJob(f"{OWN}unet", "h100", 256, autocast=BF16, accumulate=2),
        PlainJob(f"{OWN}diffusion_transformer", "b200", 1024, 1024, dtype=BF16),
        PlainJob(f"{OWN}diffusion_transformer", "l40s", 1, 131_072, "seq", autocast=BF16),
    ],
}


def checked(job: PlainJob) -> dict[str, Any]:
    folder = RESULTS.parent
    answer = job.fit(folder, "--no-remedies")
    largest = answer["largest"]
    following = largest + 1 if job.largest == "batch" else math.ceil(1.03 * largest)

    def runs(size: int) -> bool:
        return job._replace(**{job.largest: size}).reserved_bytes(folder) is not None

    return {
        "needed_bytes": answer["needed_bytes"],
        "capacity_bytes": answer["capacity_bytes"],
        "recommended_size": answer["recommended"],
        "largest_size": largest,
        "largest_runs": runs(largest) if largest else None,
        "next_size": following,
        "next_runs_out": not runs(max(following, 1)),
    }


def main() -> None:
    path, chosen = RESULTS / "jobs.csv", list(map(int, sys.argv[1:]))
    jobs = [(field, job) for field, listed in JOBS.items() for job in listed]
    for number in chosen or range(1, len(jobs) + 1):
        field, job = jobs[number - 1]
        row = {"job": number, "field": field, **job._asdict(), **checked(job)}
        print(row, flush=True)
        earlier = pd.read_csv(path, dtype=str).to_dict("records") if path.exists() else []
        rows = {int(each["job"]): each for each in [*earlier, row]}
        write_table("jobs", [rows[key] for key in sorted(rows)], "emulated GPUs")


if __name__ == "__main__":
    main()
