"""The part of the benchmark that is about `watch`. Each script times itself."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import inspector
from experiments.common import RESULTS
from experiments.ratios import Row, ratio_row, row

ROUNDS = 3
_REPORT = """
import json, os
with open(os.environ["ANSWER"], "w") as file:
    json.dump(answer, file)
"""
_LLAMA = """
import time, torch, transformers
config = transformers.AutoConfig.from_pretrained("examples/llama-8b", use_cache=False)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    tokens = torch.zeros(1, 256, dtype=torch.long)
optimizer, answer = torch.optim.AdamW(model.parameters()), []
for _ in range(15):
    start = time.perf_counter()
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    answer.append(time.perf_counter() - start)
"""
_MANY_STEPS = """
import psutil, time, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).to(device)
optimizer, answer = torch.optim.AdamW(model.parameters()), []
for step in range(2_501):
    model(torch.ones(8, 64, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in (500, 2_500):
        answer.append((psutil.Process().memory_info().rss, time.perf_counter()))
"""
_MILLION = """
import psutil, time, torch
model, start = torch.nn.Linear(8, 8), time.perf_counter()
optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(8)
for call in range(1_000_000):
    x = x.neg()
torch.ones(2**20)
model(x).sum().backward()
optimizer.step()
answer = time.perf_counter() - start, psutil.Process().memory_info().rss
"""


def answer_of(source: str, gpu: str | None, watched: bool) -> tuple[Any, inspector.Run | None]:
    with tempfile.TemporaryDirectory() as folder:
        script, answer = Path(folder, "train.py"), Path(folder, "answer.json")
        script.write_text(source + _REPORT)
        ours, on_gpu = [sys.executable, "-m", "inspector"], ["--gpu", gpu] if gpu else []
        on_gpu += ["--writable", folder]
        command = [*ours, "emulate", *on_gpu, "--", sys.executable] if gpu else [sys.executable]
        if watched:
            command = [*ours, "watch", *on_gpu, "--steps", "all", "--out", folder]
        variables = os.environ | {"ANSWER": str(answer), "USE_HUB_KERNELS": "0"}
        subprocess.run(
            [*command, str(script)],
            cwd=RESULTS.parent,
            env=variables,
            capture_output=True,
            check=True,
        )
        return json.loads(answer.read_text()), inspector.load(folder) if watched else None


def cost_of_watching() -> list[Row]:
    rounds = [[answer_of(_LLAMA, "h200", w)[0] for w in (False, True)] for _ in range(ROUNDS)]
    rows = []
    for name, steps, target in (
        ("a step in detail", slice(1, 3), "<= 8"),
        ("any other step", slice(3, None), "<= 1.25"),
    ):
        plain, watched = ([statistics.mean(r[side][steps]) for r in rounds] for side in (0, 1))
        measure = f"watch Llama 8B on an emulated H200: {name}"
        rows.append(ratio_row(measure, watched, plain, "steps under emulate", target))
    return rows


def growth_of_watching() -> list[Row]:
    rows = []
    for device, gpu in (("the CPU", None), ("an emulated H100", "h100")):
        plain, watched = (answer_of(_MANY_STEPS, gpu, w)[0] for w in (False, True))
        (rss, plain_seconds), (watched_rss, seconds) = (
            [end - start for start, end in zip(*each, strict=True)] for each in (plain, watched)
        )
        name = f"watch 2,000 tiny steps on {device}"
        rows.append(
            row(f"{name}: growth of the process", (watched_rss - rss) / 2_000, "bytes a step")
        )
        rows.append(row(f"{name}: time", seconds / plain_seconds, "unwatched steps"))
    return rows


def a_million_calls() -> list[Row]:
    ((plain, _), _), ((seconds, rss), run) = (answer_of(_MILLION, None, w) for w in (False, True))
    if not run or run.peak_event["op"] != "ones":
        raise RuntimeError("The peak after the last call was missed")
    name = "watch a step of a million tiny calls"
    return [
        row(name, seconds / plain, "unwatched steps"),
        row(f"{name}: the whole process", rss / 2**30, "GiB"),
    ]
