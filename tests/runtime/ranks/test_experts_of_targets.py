"""`--shard ep` and `--shard cp`, against arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inspector.engines.observe.training import track_training
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.runtime.ranks.expert_parallel import expert_count, expert_parameters
from inspector.runtime.ranks.targets import step_of
from tests.support.paths import ROOT

WIDTH, HIDDEN, EXPERTS, CHOICES, LAYERS, WORDS, TOKENS = 128, 192, 8, 2, 2, 256, 512
MIXTRAL = f"hf:{ROOT}/examples/mixtral-8x7b"
SIZES = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": WORDS}
IN_EXPERTS = LAYERS * EXPERTS * 3 * WIDTH * HIDDEN
OTHERS = LAYERS * (3 * WIDTH + EXPERTS + 2) * WIDTH + (2 * WORDS + 1) * WIDTH
TINY_GPT = f"{ROOT}/examples/tiny_gpt.py:build"


def tracked(shard, ranks, target=MIXTRAL, function=None, keywords=None, **fields):
    keywords = (SIZES if target == MIXTRAL else {}) | {"batch": 1, "seq": TOKENS} | (keywords or {})
    job = Job(target, keywords, ranks=ranks, shard=shard, **fields)
    with step_of(job, function) as (step, notices):
        run, failure = track_training(job, step, notices)
    assert failure is None
    return run


def on_gpu(*args, **fields):
    return tracked(*args, device="cuda", dtype="bfloat16", **fields)


@pytest.mark.parametrize(
    ("shard", "weights"),
    [
        ("ep=8", IN_EXPERTS // 8 + OTHERS),
        ("fsdp=2,ep=4", (IN_EXPERTS + OTHERS) // 8),
        ("ddp=2,fsdp=2,ep=2", (IN_EXPERTS + OTHERS) // 4),
    ],
)
def test_a_rank_has_its_share_of_the_experts(shard, weights):
    state = tracked(shard, 8, keywords={"seq": 32}).at_peak["optimizer_state"]
    assert state == pytest.approx(2 * 4 * weights, abs=100)  # and Adam's counts of steps


def test_a_router_in_float32_is_sharded_beside_the_other_weights():
    def factory(**_):
        with step_of(Job(MIXTRAL, SIZES | {"batch": 1, "seq": 16}, dtype="bfloat16")) as (step, _):
            for layer in step.model.model.layers:
                layer.mlp.gate.float().register_forward_pre_hook(lambda _, args: args[0].float())
            return step.model, step.args, step.kwargs

    state = tracked("fsdp=2,ep=2", 4, "mine.py:factory", factory).at_peak["optimizer_state"]
    routers = LAYERS * EXPERTS * WIDTH
    assert state == pytest.approx(2 * 2 * (IN_EXPERTS + OTHERS + routers) / 4, abs=100)


def test_the_search_can_ask_which_weights_are_experts():
    with step_of(Job(MIXTRAL, SIZES, meta=True)) as (step, _):
        assert expert_count(step.model) == EXPERTS
        assert sum(weight.numel() for weight in expert_parameters(step.model)) == IN_EXPERTS
    assert expert_count(nn.Sequential(nn.Conv1d(4, 4, 3), nn.Bilinear(4, 4, 4))) == 0


@pytest.mark.parametrize(
    ("shard", "ranks", "target", "words"),
    [
        ("ep", 3, MIXTRAL, "ep=3 does not divide the model's 8 experts. Give ep 1, 2, 4 or 8"),
        ("ep", 2, TINY_GPT, "found no experts"),
        ("cp", 2, TINY_GPT, "runs only on a GPU"),
    ],
)
def test_errors(shard, ranks, target, words):
    with pytest.raises(InspectorError, match=words):
        tracked(shard, ranks, target, device="cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("checkpoint", [0, True])
def test_a_rank_keeps_its_share_of_the_sequence(checkpoint):
    attention, fields = (
        F.scaled_dot_product_attention,
        {"shard_keywords": {"checkpoint": checkpoint}},
    )
    split = on_gpu("fsdp=2,cp=4", 8, keywords={"seq": 4 * TOKENS}, **fields)
    short = on_gpu("fsdp=8", 8, **fields)
    kept = [run.timeline.query("phase == 'forward'")["activation"].max() for run in (split, short)]
    assert kept[0] == pytest.approx(kept[1], rel=0.05)
    assert split.at_peak["parameter"] == short.at_peak["parameter"]
    # Each layer gathers all ranks' keys and values in forward, in backward, and to recompute.
    gathered = split.tensors.query(f"bytes == {2 * 4 * TOKENS * WIDTH}")
    assert (gathered["category"] == "communication").sum() == LAYERS * (2 + checkpoint)
    assert F.scaled_dot_product_attention is attention


def encoder(batch, seq, has_mask=False):
    model = nn.TransformerEncoderLayer(WIDTH, 4, HIDDEN, batch_first=True)
    padding = torch.zeros(batch, seq, dtype=torch.bool) if has_mask else None
    return model, (torch.ones(batch, seq, WIDTH),), {"src_key_padding_mask": padding}


@pytest.mark.cuda
def test_attention_that_is_not_causal_is_split_too():
    run = on_gpu("cp", 4, "mine.py:encoder", encoder)
    assert run.at_peak["input"] == 2 * TOKENS * WIDTH // 4


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("ranks", "target", "function", "keywords", "words"),
    [
        (3, MIXTRAL, None, {}, "cannot split 512 tokens.*a multiple of 6"),
        (2, MIXTRAL, None, {"attn_implementation": "eager"}, "made no such call"),
        (2, "mine.py:encoder", encoder, {"has_mask": True}, "gives its attention a mask"),
    ],
)
def test_a_sequence_that_cannot_be_split(ranks, target, function, keywords, words):
    with pytest.raises(InspectorError, match=words):
        on_gpu("cp", ranks, target, function, keywords)
