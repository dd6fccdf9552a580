"""`inspector track TARGET --ranks N --shard KIND`."""

import json
import os

import pytest
import torch
from torch import nn

import inspector
from inspector.jobs.job import Job
from inspector.runtime.ranks import fake_collectives
from inspector.runtime.ranks.sharding import repeated_blocks
from inspector.runtime.ranks.targets import step_of
from tests.support.paths import ROOT

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 128,
}
LAYER = 4 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 192)
NORMS, TABLE = 4 * 5 * 64, 4 * 128 * 64
WEIGHTS = 2 * LAYER + NORMS + 2 * TABLE
TINY_GPT = f"{ROOT}/examples/tiny_gpt.py:build", "--seq", "16", "--set", "layers=2"


@pytest.fixture
def track(run, tmp_path):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text(json.dumps(LLAMA))

    def tracked(*flags, target=("hf:llama", "--seq", "16")):
        status, _, error = run(*target, *flags, "--out", "out", command="track")
        assert not torch.distributed.is_initialized() and "WORLD_SIZE" not in os.environ
        return error if status else inspector.load("out")

    return tracked


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        (["ddp"], WEIGHTS),
        (["fsdp"], WEIGHTS // 4),
        (["FSDP", "--shard-set", "replicas=2", "--shard-set", "param_dtype=bf16"], WEIGHTS // 2),
        (["tp"], (2 * LAYER + TABLE) // 4 + NORMS + TABLE),
    ],
)
def test_a_rank_has_its_share(track, flags, weights):
    run = track("--ranks", "4", "--rank", "1", "--shard", *flags)
    assert run.at_peak["parameter"] == weights
    assert 0 < run.at_peak["optimizer_state"] - 2 * weights < 100
    assert "model.layers.1.mlp.up_proj.weight" in set(run.tensors["parameter"])
    assert run.timeline["communication"].max() > 0 and run.ranks["rank"].tolist() == [1]


@pytest.mark.slow
def test_accumulating_keeps_the_gradients_beside_the_activations(track):
    target = ("hf:llama", "--seq", "256", "--batch", "4")
    one, two = (track("--accumulate", count, target=target) for count in "12")
    assert one.at_peak["gradient"] < WEIGHTS / 2 < WEIGHTS <= two.at_peak["gradient"]
    sharded = track("--accumulate", "2", "--ranks", "2", "--shard", "ddp", target=target)
    assert sharded.at_peak["communication"] == WEIGHTS <= sharded.at_peak["gradient"]


def test_a_model_without_a_plan_gets_one_and_a_notice(track):
    run = track("--ranks", "2", "--shard", "tp", target=TINY_GPT)
    sizes = dict(run.tensors.query("category == 'parameter'")[["parameter", "bytes"]].values)
    assert sizes["blocks.0.mlp.0.weight"] == sizes["blocks.0.mlp.2.weight"] == 4 * 128 * 512 // 2
    assert set(run.tensors.query("op == 'gelu'")["bytes"]) == {4 * 4 * 16 * 512 // 2}
    assert "2 MLPs are split, and 5 other linear layers" in run.notices[-1]


def test_weights_that_do_not_fit_get_memory_once_they_are_sharded(track, monkeypatch):
    flags = "--ranks", "4", "--shard", "fsdp", "--set", "tie_word_embeddings=true"
    whole = track(*flags)
    monkeypatch.setattr("inspector.runtime.workloads.workload._weights_fit", lambda *_: False)
    from_meta = track(*flags)
    assert (
        from_meta.at_peak == whole.at_peak and whole.at_peak["parameter"] == (WEIGHTS - TABLE) // 4
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ranks", "3", "--shard", "tp"], "3 ranks do not divide the model's 8 heads"),
        (
            ["--ranks", "8", "--shard", "tp"],
            "4 heads (num_key_value_heads), and tensor parallelism",
        ),
        (["--ranks", "4", "--rank", "4", "--shard", "ddp"], "no rank 4 in a world of 4"),
        (["--ranks", "4", "--shard", "zero"], "Use ddp, fsdp, tp, pp, cp or ep"),
        (["--ranks", "4"], "Add --shard ddp, fsdp or tp"),
        (["--shard", "ddp"], "--shard needs a number of ranks"),
        (
            ["--ranks", "4", "--shard", "fsdp", "--shard-set", "replicas=3"],
            "cannot form 3 replicas",
        ),
        (["--ranks", "4", "--shard", "fsdp", "--shard-set", "no_sync=no"], "Give true or false"),
        (["--ranks", "4", "--shard", "ddp", "--shard-set", "offload=true"], "takes no --shard-set"),
    ],
)
def test_errors(track, flags, words):
    assert words in track(*flags)


def test_the_units_of_fsdp_are_the_repeated_blocks():
    def block():
        return nn.TransformerEncoderLayer(8, 2, 16)

    stages, shared = [nn.ModuleList([block(), block()]) for _ in range(2)], block()
    model = nn.ModuleDict(
        {"stages": nn.ModuleList(stages), "again": nn.Sequential(shared, block(), shared)}
    )
    assert repeated_blocks(model) == [*stages[0], *stages[1], model["again"][1]]


@pytest.mark.slow
def test_sequence_and_loss_parallelism_split_what_tensor_parallelism_leaves_whole(track):
    flags = "--ranks", "4", "--shard", "tp", "--batch", "3"
    options = "--shard-set", "sequence_parallel=true", "--shard-set", "loss_parallel=true"
    plain, split = track(*flags), track(*flags, *options)
    assert split.at_peak["parameter"] == (2 * LAYER + 2 * TABLE) // 4 + NORMS

    def sizes(run, op, module):
        made = run.tensors[run.tensors["module"].str.contains(module, na=False)]
        return set(made.query("op == @op")["bytes"])

    assert sizes(plain, "pow", "layernorm") == {4 * 3 * 16 * 64}
    assert sizes(split, "pow", "layernorm") == {4 * 3 * 16 * 64 // 4}


@pytest.mark.parametrize(
    ("shard", "options", "reductions"),
    [("fsdp", {}, 3), ("fsdp", {"no_sync": True}, 1), ("ddp=2,tp=2", {}, 1)],
)
def test_only_fsdp_reduces_each_micro_batch(shard, options, reductions, monkeypatch):
    job = Job(TINY_GPT[0], {"seq": 8, "layers": 2}, ranks=4, shard=shard, shard_keywords=options)
    calls, fill = [], fake_collectives.fill_outputs

    def noted(call, *rest):
        calls.append((call.kind, call.group.group_name))
        return fill(call, *rest)

    monkeypatch.setattr(fake_collectives, "fill_outputs", noted)
    with step_of(job) as (step, _):
        step.train(torch.device("cpu"), None, 3)
        mesh = next(step.model.parameters()).device_mesh
        name = mesh.get_group(0).group_name
    units = 3  # two blocks, and the rest
    reducing = [kind for kind, group in calls if group == name and kind != "all_gather"]
    assert len(reducing) == units * reductions
