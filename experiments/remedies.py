"""Writes results/remedies.csv: every remedy that `fit` prints for eleven families, pasted and run.

Each row's lines go into a plain loop, and its `TrainingArguments` into a real `Trainer`, on the
model that `from_pretrained` gives. Given names of families, it replaces only their rows.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import transformers

from experiments.common import RESULTS, write_table
from inspector.emulation.catalogue import find_gpu
from inspector.jobs.job import Job
from inspector.jobs.runner import Runner
from inspector.studies.fit.answering import Fitting
from tests.support.plain_job import PlainJob

GPU, BATCH, MARGIN_PERCENT = "rtx4090", 8, 5
TOWER = {"hidden_size": 256, "intermediate_size": 1024}
TOWER |= {"num_hidden_layers": 3, "num_attention_heads": 4}
WORDS = {"vocab_size": 8192, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = TOWER | WORDS | {"num_key_value_heads": 2, "head_dim": 64}
WIDE = {"hidden_size": 768, "intermediate_size": 3072}  # so that the weights matter
IMAGES = TOWER | {"image_size": 192, "patch_size": 8}


class Family(NamedTuple):
    architecture: str
    fields: dict[str, Any]
    seq: int | None
    gpu_memory: str  # a little less than the job needs
    dtype: torch.dtype = torch.float32  # of its files
    options: dict[str, Any] = {}  # noqa: RUF012


FAMILIES = {
    "llama": Family("LlamaForCausalLM", DECODER, 2048, "3500MiB", torch.bfloat16),
    "qwen3": Family(
        "Qwen3ForCausalLM", DECODER, 2048, "3900MiB", torch.bfloat16, {"lora": 8, "quantize": "nf4"}
    ),
    "gemma2": Family("Gemma2ForCausalLM", DECODER, 2048, "7800MiB"),
    "gpt2": Family("GPT2LMHeadModel", TOWER | WORDS | {"n_positions": 2048}, 2048, "4500MiB"),
    "qwen2": Family("Qwen2ForCausalLM", DECODER | WIDE, 384, "2060MiB"),
    # Its optimizer's update is the peak.
    "mistral": Family("MistralForCausalLM", DECODER | WIDE, 16, "1290MiB"),
    "mixtral": Family(
        "MixtralForCausalLM",
        DECODER | {"num_local_experts": 4, "output_router_logits": True},
        2048,
        "4000MiB",
        torch.bfloat16,
    ),
    "t5": Family(
        "T5ForConditionalGeneration",
        WORDS
        | {"d_model": 256, "d_ff": 1024, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
        1024,
        "2850MiB",
    ),
    "bert": Family(
        "BertForMaskedLM", TOWER | WORDS | {"max_position_embeddings": 2048}, 2048, "3900MiB"
    ),
    "vit": Family("ViTForImageClassification", IMAGES | {"num_labels": 10}, None, "900MiB"),
    "clip": Family(
        "CLIPModel", {"text_config": TOWER | WORDS, "vision_config": IMAGES}, 77, "1040MiB"
    ),
}


def checked(name: str, folder: Path) -> list[dict[str, Any]]:
    """A row for each remedy in a plain loop, and one more if it has `TrainingArguments`."""
    family = FAMILIES[name]
    cls = getattr(transformers, family.architecture)
    torch.manual_seed(0)
    cls(cls.config_class(**family.fields)).to(family.dtype).save_pretrained(folder / name)
    job = PlainJob(f"hf:{folder / name}", GPU, BATCH, family.seq, gpu_memory=family.gpu_memory)
    job = job._replace(**family.options)
    answer = _fit(job)
    assert answer["fits"] is False, answer["needed_bytes"]
    runs = [
        (remedy, (remedy["code"], arguments))
        for remedy in answer["remedies"]
        for arguments in dict.fromkeys([None, remedy["training_arguments"]])
    ]
    used = {}
    for gpu in dict.fromkeys(remedy["settings"].get("gpu") for remedy, _ in runs):
        scripts = [script for remedy, script in runs if remedy["settings"].get("gpu") == gpu]
        there = job._replace(gpu=gpu, gpu_memory=None) if gpu else job
        used.update(zip(scripts, there.used_bytes(folder, scripts), strict=True))
    # On the CPU, Trainer does not shard.
    compared = [
        script
        for remedy, script in runs
        if not (remedy["changes_results"] or (script[1] and "ranks" in remedy["settings"]))
    ]
    errors = dict(
        zip(compared, job._replace(quantize=None).gradient_errors(folder, compared), strict=True)
    )
    return [
        {"family": name, **_row(remedy, script[1], used[script], errors.get(script))}
        for remedy, script in runs
    ]


def _fit(plain: PlainJob) -> Any:
    """What `fit --json` gives, without the largest sizes, which would take most of the time."""
    keywords = {name: getattr(plain, name) for name in ("batch", "seq", "lora", "quantize")}
    given = {name: value for name, value in keywords.items() if value}
    job = Job(plain.target, given, device="cuda", gpu=plain.gpu, gpu_memory=plain.gpu_memory)
    with Runner(job) as runner:
        fitting = Fitting(runner, job, None, MARGIN_PERCENT)
        fitting.skip_sizes()
        fitting.find_remedies(lambda *_: None)
    return fitting.document


def _row(
    remedy: dict[str, Any], arguments: str | None, used: Any, gradient_error: float | None
) -> dict[str, Any]:
    promised = remedy["trainer_needed_bytes" if arguments else "needed_bytes"]
    context = find_gpu(remedy["settings"].get("gpu", GPU)).context_bytes
    needed = used and used["reserved"] + used["nccl"] + context
    return {
        "remedy": remedy["remedy"],
        "loop": "Trainer" if arguments else "plain",
        "promised_bytes": promised,
        "needed_bytes": needed,  # missing if it ran out of memory
        # Of torch's share. The context and NCCL are the same allowances on both sides.
        "error_percent": used and round(100 * (needed - promised) / used["reserved"], 2),
        "changes_results": remedy["changes_results"],
        "gradient_error": gradient_error and float(f"{gradient_error:.1e}"),
    }


def main() -> None:
    path = RESULTS / "remedies.csv"
    for name in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            rows = checked(name, Path(folder))
        earlier = pd.read_csv(path).to_dict("records") if path.exists() else []
        rows += [row for row in earlier if row["family"] != name]
        rows.sort(key=lambda row: list(FAMILIES).index(row["family"]))
        write_table("remedies", rows, f"emulated {GPU}, and the CPU for gradients")


if __name__ == "__main__":
    main()
