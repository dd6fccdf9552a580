"""Writes results/ultrascale.csv: the layouts that the Ultra-Scale Playbook ran, as we rank them.

    python -m experiments.parallel.ultrascale RUNS.csv

The file has a row for each of the Playbook's tries, with its model, nodes, mbs, grad_acc, dp, pp,
tp, zero, tokens_per_s and gpu_memory_gb. The last two are empty if it failed.

`--shard auto`'s search runs twice for each model and size: among the tries that have figures, and
among all. A Llama of transformers stands in for nanotron's model, with float32 master weights and
gradients, sequence and loss parallelism, 1F1B and no checkpoints. FSDP that reduces once in a step
stands in for ZeRO 1.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from inspector.jobs.job import Job
from inspector.jobs.layout import Layout
from inspector.jobs.runner import Runner
from inspector.studies.fit.layouts.candidate import LayoutCandidate
from inspector.studies.fit.layouts.estimator import LayoutEstimator
from inspector.studies.fit.layouts.search import LayoutSearch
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
PRECISION = {"param_dtype": "bfloat16", "reduce_dtype": "float32"}
NODES, GPUS_PER_NODE, GLOBAL_BATCH, MARGIN = (1, 2, 4, 8, 16), 8, 256, 0.05


def candidate_of(run: Any) -> LayoutCandidate:
    count = GLOBAL_BATCH // (run.dp * run.mbs)  # a few rows' grad_acc does not give their batch
    schedule = "1f1b" if count >= run.pp else "gpipe"  # torch's 1F1B refuses fewer
    layout = Layout(pp=run.pp, tp=run.tp, **{"fsdp" if run.zero else "ddp": run.dp})
    no_sync = layout.fsdp > 1 and run.pp == 1
    return LayoutCandidate(layout, run.mbs, count, schedule, reshards=not no_sync, no_sync=no_sync)


def rows_for(model: str, runs: pd.DataFrame) -> Iterator[dict[str, Any]]:
    home = Job(LLAMA, SHARED | MODELS[model], "float32", optimizer="adamw-fused", gpu="h100")
    home = home.changed(ranks=GPUS_PER_NODE, shard_keywords=PRECISION)
    with Runner(home.changed(device="cuda")) as runner:
        trials, threads = Trials(runner, home, None, MARGIN), runner.threads(runner.workers)
        estimator = LayoutEstimator(runner, trials, home)
        for nodes, among in itertools.product(NODES, ("measured", "all")):
            # Worst first, so that no tie is broken in our favour.
            own = runs[runs["nodes"] == nodes].sort_values("tokens_per_s", na_position="first")
            own = own.dropna(subset="tokens_per_s") if among == "measured" else own
            is_possible = (own.pp <= len(estimator.facts.blocks)) & (
                own.dp * own.mbs <= GLOBAL_BATCH
            )
            tried = {candidate_of(each): each for each in own[is_possible].itertuples()}
            search = LayoutSearch(
                estimator,
                lambda each: trials.measure(estimator.job_of(each)),
                (1 - MARGIN) * estimator.gpu.memory_bytes,
                checkpointed=0,
            )
            search.candidates = estimator.usable(tried)
            search.run(threads)
            case = {"model": model, "gpus": nodes * GPUS_PER_NODE, "among": among}
            for place, (candidate, outcome, _) in enumerate(search.ranked(), 1):
                figures = figures_of(tried[candidate], outcome, own["tokens_per_s"].max())
                yield case | {"layouts": len(tried), "our_place": place} | figures


def figures_of(run: Any, outcome: Any, best: float) -> dict[str, Any]:
    """Those of a try that failed are missing."""
    seconds = GLOBAL_BATCH * SHARED["seq"] / run.tokens_per_s
    reserved = outcome.reserved_bytes / 2**30
    return {name: getattr(run, name) for name in ("dp", "tp", "pp", "mbs", "zero")} | {
        "percent_of_best": round(100 * run.tokens_per_s / best, 1),
        "time_error_percent": round(100 * (outcome.seconds / seconds - 1), 1),
        "reserved_error_percent": round(100 * (reserved / run.gpu_memory_gb - 1), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    runs = pd.read_csv(parser.parse_args().runs)
    rows = [row for model in MODELS for row in rows_for(model, runs[runs["model"] == model])]
    from experiments.common import write_table  # it imports torch, which the runner's may not

    write_table("ultrascale", rows, device="emulated H100")
    table = pd.DataFrame(rows)
    firsts = table[table["our_place"] == 1].groupby("among")["percent_of_best"]
    print("First choices that reached 90% of the best:", firsts.agg(lambda x: sum(x >= 90)))
    errors = table[table["among"] == "measured"].filter(like="error")
    print("Median errors:", errors.abs().median())


if __name__ == "__main__":
    main()
