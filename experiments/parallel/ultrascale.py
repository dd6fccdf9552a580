"""Writes results/ultrascale.csv: the layouts that the Ultra-Scale Playbook ran, as we rank them.

    python -m experiments.parallel.ultrascale RUNS.csv

The file has a row for each of the Playbook's tries, with its model, nodes, mbs, grad_acc, dp, pp,
tp, zero, tokens_per_s and gpu_memory_gb. The last two are empty if it failed.

The ranking is the search's: its formulas order all layouts, and trials decide among the first few.
A Llama of transformers stands in for nanotron's model, with float32 master weights and gradients,
sequence and loss parallelism, and 1F1B. FSDP that reduces once in a step stands in for ZeRO 1.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from inspector.jobs.job import Job
from inspector.jobs.layout import Layout
from inspector.jobs.runner import Runner
from inspector.studies.fit.layouts.candidate import LayoutCandidate
from inspector.studies.fit.layouts.estimator import LayoutEstimator
from inspector.studies.fit.trials import Trials

LLAMA = f"hf:{Path(__file__).parents[2]}/examples/llama-8b"
SHARED = {"seq": 4096, "vocab_size": 131_072, "num_key_value_heads": 32, "use_cache": False}
MODELS = {
    "1B": {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "head_dim": 64,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
    },
    "8B": {},
}
NODES, GPUS_PER_NODE, TRIALS = (1, 2, 4, 8, 16), 8, 4


def candidate_of(run: Any) -> LayoutCandidate:
    """The formulas know no ZeRO 1, whose traffic is that of DDP."""
    schedule = "1f1b" if run.grad_acc >= run.pp else "gpipe"  # torch's 1F1B refuses fewer
    layout = Layout(pp=run.pp, ddp=run.dp, tp=run.tp)
    return LayoutCandidate(layout, run.mbs, run.grad_acc, schedule)


def job_of(run: Any, job: Job) -> Job:
    candidate = candidate_of(run)
    options = {"param_dtype": "bfloat16", "reduce_dtype": "float32", "no_sync": True}
    if run.tp > 1:
        options |= {"sequence_parallel": True, "loss_parallel": True}
    data = f"fsdp={run.dp}" if run.zero else f"ddp={run.dp},fsdp=1"
    return job.with_keywords(batch=run.mbs).changed(
        dtype="float32",
        optimizer="adamw-fused",
        ranks=candidate.layout.ranks,
        shard=data + "".join(f",{k}={n}" for k, n in (("tp", run.tp), ("pp", run.pp)) if n > 1),
        shard_keywords=options,
        accumulate=run.grad_acc,
        schedule=candidate.schedule if run.pp > 1 else None,
    )


def rows_for(model: str, runs: pd.DataFrame) -> Iterator[dict[str, Any]]:
    home = Job(LLAMA, SHARED | MODELS[model], "bfloat16", gpu="h100", ranks=GPUS_PER_NODE)
    with Runner(home.changed(device="cuda")) as runner:
        trials = Trials(runner, home, None, margin=0.05)
        estimator = LayoutEstimator(runner, trials, home)
        for nodes in NODES:
            tried = list(runs[runs["nodes"] == nodes].itertuples())
            usable = estimator.usable(map(candidate_of, tried))
            blocks = len(estimator.facts.blocks)
            ranked = [r for r in tried if candidate_of(r) in usable and r.pp <= blocks]
            ranked.sort(key=lambda r: (estimator.estimate(candidate_of(r)).seconds, -r.zero))
            first = ranked[:TRIALS]
            jobs = [job_of(each, trials.job) for each in first]
            outcomes = runner.threads(runner.workers).map(trials.measure, jobs)
            results = sorted(zip(first, outcomes, strict=True), key=lambda pair: pair[1].seconds)
            best = max(each.tokens_per_s for each in tried)
            for place, (run, outcome) in enumerate(results, 1):
                seconds = run.gbs * SHARED["seq"] / run.tokens_per_s
                yield {
                    "model": model,
                    "gpus": nodes * GPUS_PER_NODE,
                    "layouts": len(tried),
                    "our_place": place,
                    **{name: getattr(run, name) for name in ("dp", "tp", "pp", "mbs", "zero")},
                    "percent_of_best": round(100 * run.tokens_per_s / best, 1),
                    "time_error_percent": round(100 * (outcome.seconds / seconds - 1), 1),
                    "reserved_error_percent": round(
                        100 * (outcome.reserved_bytes / 2**30 / run.gpu_memory_gb - 1), 1
                    ),
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    runs = pd.read_csv(parser.parse_args().runs).dropna(subset="tokens_per_s")
    rows = [row for model in MODELS for row in rows_for(model, runs[runs["model"] == model])]
    from experiments.common import write_table  # it imports torch, which the runner's may not

    write_table("ultrascale", rows, device="emulated H100")
    firsts = [row["percent_of_best"] for row in rows if row["our_place"] == 1]
    print(f"First choices at 90% of the best: {sum(x >= 90 for x in firsts)} of {len(firsts)}")


if __name__ == "__main__":
    main()
