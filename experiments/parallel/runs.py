"""Which real runs of Megatron are compared. The list was fixed before any figure was compared.

They are read from a folder with two parts:

- `megatron-golden`, from tests/functional_tests in NVIDIA/Megatron-LM at d98e8a6. `runs.csv` has a
  row for each file of golden values, and `configs.json` has each case's model_config.yaml.
- `simumax-b200`, from MooreThreads/SimuMax at 4dcaae5: docs/b200/b200_release_v1.2_summary.json,
  and configs/models as `models`.
"""

from __future__ import annotations

import csv
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

RANKS = 8  # in every listed run
Options = dict[str, Any]  # Megatron's flags. True stands for one without a value

# Checkpoints, logs, the data and the length of the run, none of which a step depends on. On one
# node, nor does it depend on the order of the ranks.
_LEFT_OUT = re.compile(
    r"ckpt|checkpoint|-save$|^--save|^--load$|verify-integrity|tensorboard|interval|iters$|^--exit"
    r"|-path$|-file$|mmap|tokenizer|^--split|^--lr-|use-tp-pp-dp-mapping"
)
_GPT2_TOKENS = 50257
_MIB = 2**20


class RealRun(NamedTuple):
    source: str
    case: str
    gpu: str
    options: Options
    environment: dict[str, str]
    counted: str  # whose peak `peak_bytes` is: the `last` rank's or the `worst` one's
    peak_bytes: int
    step_seconds: float

    def degree(self, kind: str) -> int:
        name = {"tp": "tensor-model", "pp": "pipeline-model", "ep": "expert-model", "cp": "context"}
        return int(self.options.get(f"--{name[kind]}-parallel-size", 1))


def listed_runs(folder: Path) -> list[RealRun]:
    return [*_simumax_runs(folder / "simumax-b200"), *_golden_runs(folder / "megatron-golden")]


def _is_listed_golden(row: dict[str, str], options: Options) -> bool:
    """The H100's GPT and MoE runs of two stages and up to 12 layers, without FP8, and its 7B run.

    Each stage of each configuration costs a process, so four stages were left to that large run.
    """
    if row["gpu"] != "h100" or not row["case"].startswith(("gpt/", "moe/")):
        return False
    is_small = row["pp"] == "2" and float(row["layers"]) <= 12 and "--fp8-format" not in options
    return is_small or row["case"] == "gpt/gpt3_7b_tp1_pp4_memory_speed"


def _is_listed_simumax(row: dict[str, Any]) -> bool:
    """The runs with a pipeline, experts or context parallelism, and four micro-batches.

    The rows with more micro-batches repeat the memory that was measured with four.
    """
    return row["mbc"] == 4 and bool(re.search(r"pp[2-9]|ep|cp", row["parallel"]))


def _golden_runs(folder: Path) -> list[RealRun]:
    configs = json.loads((folder / "configs.json").read_text("utf-8"))
    with (folder / "runs.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    runs = []
    for row in rows:
        config = configs[row["case"]]
        if not _is_listed_golden(row, config["MODEL_ARGS"]):
            continue
        options = {k: v for k, v in config["MODEL_ARGS"].items() if not _LEFT_OUT.search(k)}
        if options.setdefault("--vocab-size", _GPT2_TOKENS) == _GPT2_TOKENS:
            options["--vocab-size"] -= 1  # the tokenizer for mock data adds a token
        if "--num-experts" not in options:
            options.pop("--expert-tensor-parallel-size", None)
        environment = {name: str(value) for name, value in config["ENV_VARS"].items()}
        if "--deterministic-mode" not in options:
            environment.pop("NVTE_ALLOW_NONDETERMINISTIC_ALGO", None)  # no stand-in reads it
        # The second value logged has the optimizer's state, and no evaluation or checkpoint.
        figures = int(row["second_max_allocated_bytes"]), float(row["median_iteration_s"])
        runs.append(RealRun("golden", row["case"], "h100", options, environment, "last", *figures))
    return runs


def _simumax_runs(folder: Path) -> list[RealRun]:
    summary = json.loads((folder / "b200_release_v1.2_summary.json").read_text("utf-8"))
    runs = []
    for row in filter(_is_listed_simumax, summary["rows"]):
        (path,) = (folder / "models").glob(f"{row['model']}*.json")
        options = _simumax_options(row, json.loads(path.read_text("utf-8")))
        peak = max(each["max_allocated_mb"] for each in row["peak_memory_by_rank_mb"].values())
        figures = round(peak * _MIB), row["real_ms"] / 1000
        environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
        runs.append(
            RealRun("simumax", row["case"], "b200", options, environment, "worst", *figures)
        )
    return runs


def _simumax_options(row: dict[str, Any], model: dict[str, Any]) -> Options:
    """What the source's launchers in simu_tools/megatron_scripts pass.

    They lack the flags for the fused loss. The cases' names end in "cef", and the source's guide
    says that this is Transformer Engine's cross entropy.
    """
    degrees = {"ep": 1, "cp": 1} | {
        k: int(n) for k, n in re.findall(r"(\wp)(\d+)", row["parallel"])
    }
    length = int(found[1]) if (found := re.search(r"_seq(\d+)", row["case"])) else 4096
    replicas = RANKS // (degrees["tp"] * degrees["pp"] * degrees["cp"])
    options = _switches(
        "bf16 swiglu disable-bias-linear untie-embeddings-and-output-weights sequence-parallel "
        "use-distributed-optimizer no-bias-dropout-fusion no-masked-softmax-fusion "
        "attention-softmax-in-fp32 accumulate-allreduce-grads-in-fp32 cross-entropy-loss-fusion "
        "no-create-attention-mask-in-dataloader no-overlap-p2p-communication"
    ) | {
        "--num-layers": row["layer_num"],
        "--hidden-size": model["hidden_size"],
        "--ffn-hidden-size": model["intermediate_size"],
        "--num-attention-heads": model["head_num"],
        "--vocab-size": model["vocab_size"],
        "--seq-length": length,
        "--max-position-embeddings": length,
        "--position-embedding-type": "rope",
        "--normalization": "RMSNorm",
        "--attention-dropout": 0,
        "--hidden-dropout": 0,
        "--cross-entropy-fusion-impl": "te",
        "--micro-batch-size": 1,
        "--global-batch-size": row["mbc"] * replicas,
        "--lr": 2.4e-4,
        "--tensor-model-parallel-size": degrees["tp"],
        "--pipeline-model-parallel-size": degrees["pp"],
        "--context-parallel-size": degrees["cp"],
        "--cp-comm-type": "a2a",
    }
    if model["model_type"] == "moe":
        return options | _deepseek_options(model, row["layer_num"], degrees["ep"])
    return options | {"--group-query-attention": True, "--num-query-groups": model["kv_head_num"]}


def _deepseek_options(model: dict[str, Any], layers: int, expert_ranks: int) -> Options:
    return _switches(
        "multi-latent-attention qk-layernorm enable-experimental moe-router-pre-softmax "
        "moe-grouped-gemm moe-permute-fusion moe-pad-expert-input-to-capacity"
    ) | {
        "--q-lora-rank": model["q_lora_rank"],
        "--kv-lora-rank": model["kv_lora_rank"],
        "--qk-head-dim": model["qk_head_dim"],
        "--qk-pos-emb-head-dim": model["qk_pos_emb_head_dim"],
        "--v-head-dim": model["v_head_dim"],
        "--rotary-scaling-factor": 1,
        "--num-experts": model["expert_num"],
        "--expert-model-parallel-size": expert_ranks,
        "--moe-layer-freq": f"[0]*1+[1]*{layers - 1}",
        "--moe-ffn-hidden-size": model["moe_ffn_hidden_size"],
        "--moe-shared-expert-intermediate-size": model["moe_shared_expert_intermediate_size"],
        "--moe-token-dispatcher-type": "alltoall",
        "--moe-router-topk": model["topk"],
        "--moe-router-num-groups": expert_ranks,
        "--moe-router-group-topk": 3,
        "--moe-router-topk-scaling-factor": 16,
        "--moe-router-load-balancing-type": "seq_aux_loss",
        "--moe-aux-loss-coeff": 3e-3,
        "--moe-expert-capacity-factor": 1,
    }


def _switches(names: str) -> Options:
    return {f"--{name}": True for name in names.split()}
