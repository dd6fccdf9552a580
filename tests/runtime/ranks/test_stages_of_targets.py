"""`--shard pp`: the stages together are the model, and a played stage is like a real one."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import inspector
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.runtime.ranks.sharding import repeated_blocks
from inspector.runtime.ranks.stages import schedule
from inspector.runtime.ranks.stages.cutting import keep_parts
from inspector.runtime.ranks.stages.plan import plan_stages
from inspector.runtime.ranks.stages.probing import probe_forward
from inspector.runtime.ranks.targets import step_of
from inspector.runtime.workloads.step import Step, default_loss
from tests.support.paths import ROOT

CPU = torch.device("cpu")
TINY_GPT = f"{ROOT}/examples/tiny_gpt.py:build"
LLAMA = f"hf:{ROOT}/examples/llama-8b"
WIDTH, HIDDEN, WORDS = 256, 512, 1024
SMALL = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": WORDS}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 6}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2}


class Pair(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x, rest):
        return self.layer(x).tanh(), rest + x


class Odd(nn.Module):
    """A loose weight, blocks with two outputs, a layer between them, and a table used twice."""

    def __init__(self, has_skip=False):
        super().__init__()
        self.table, self.shift = nn.Embedding(16, 8), nn.Parameter(torch.randn(8))
        self.wide = nn.ModuleList([Pair(8), Pair(8)])
        self.narrowing, self.widening = nn.Linear(8, 4), nn.Linear(4, 8)
        self.narrow, self.has_skip = nn.ModuleList([Pair(4), Pair(4)]), has_skip

    def forward(self, tokens):
        first = x = self.table(tokens) + self.shift
        rest = torch.zeros_like(x)
        for block in self.wide:
            x, rest = block(x, rest)
        x, rest = self.narrowing(x), self.narrowing(rest)
        for block in self.narrow:
            x, rest = block(x, rest)
        x = self.widening(x + rest) + (first if self.has_skip else 0)
        return (x @ self.table.weight.T).square().mean()


def odd_step(**options):
    return Step(Odd(**options), (torch.randint(16, (2, 5)),))


def step_of_target(target, **keywords):
    with step_of(Job(target, {"batch": 2, "seq": 8} | keywords)) as (step, _):
        step.model.eval()
        return step


@pytest.mark.parametrize(
    ("make", "pp", "name"),
    [
        (odd_step, 4, "gpipe"),
        (odd_step, 2, "zero-bubble-v"),
        (lambda: step_of_target(TINY_GPT), 3, "interleaved"),
        (lambda: step_of_target(LLAMA, **SMALL, tie_word_embeddings=True), 4, "1f1b"),
    ],
)
def test_the_stages_compute_the_models_loss_and_gradients(make, pp, name):
    whole, parts = make(), []
    for place in range(pp):
        step = copy.deepcopy(whole)
        forward = probe_forward(step, repeated_blocks(step.model), CPU, None)
        parts += keep_parts(step, forward, plan_stages(forward, name, 8, pp, place), CPU)
    passed = ()
    for part in sorted(parts, key=lambda each: each.span.start):
        assert [each.shape for each in passed] == [each.shape for each in part.incoming]
        part.listen()
        part.step = whole
        passed = part.model(*passed)
    passed.backward()
    (loss := default_loss(whole.model(*whole.args, **whole.kwargs))).backward()
    torch.testing.assert_close(passed, loss)
    names = {w: [] for w in whole.model.parameters()}
    for path, weight in whole.model.named_parameters(remove_duplicate=False):
        names[weight].append(path)
    theirs = [pair for part in parts for pair in part.model.named_parameters()]
    assert all(weight.grad is not None for _, weight in theirs)
    for weight, paths in names.items():
        total = sum(twin.grad for path, twin in theirs if path in paths)
        torch.testing.assert_close(total, weight.grad)


def test_a_skip_connection_over_every_cut_is_refused():
    step = odd_step(has_skip=True)
    forward = probe_forward(step, repeated_blocks(step.model), CPU, None)
    with pytest.raises(InspectorError, match="as with skip connections"):
        plan_stages(forward, "1f1b", 4, 2, 0)


def test_more_stages_than_layers_are_refused(run):
    flags = "--ranks 4 --shard pp --schedule interleaved --accumulate 4 --seq 8".split()
    status, _, error = run(TINY_GPT, *flags, command="track")
    assert status and "cannot divide the model's 6 layers" in error and "pp=3 or less" in error


def test_track_shows_the_worst_stage_and_a_row_for_each(run):
    flags = "--ranks 6 --shard pp=3,ddp=2 --accumulate 4 --seq 64 --out out".split()
    assert run(TINY_GPT, *flags, command="track")[0] == 0
    tracked = inspector.load("out")
    assert tracked.ranks[["rank", "stage"]].values.tolist() == [[0, 0], [2, 1], [4, 2]]
    assert sum(tracked.at_peak.values()) == tracked.ranks["peak_bytes"].max()
    model = step_of_target(TINY_GPT).model
    assert tracked.ranks["parameter"].sum() == sum(each.nbytes for each in model.parameters())


@pytest.mark.slow
def test_played_stages_are_like_four_real_ones(run, tmp_path):
    flags = [TINY_GPT, *"--shard pp=2,fsdp=2 --schedule interleaved --accumulate 4".split()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    words = [*launcher, "--local-addr=127.0.0.1", "-m", "inspector", "track", *flags]
    subprocess.run([*words, "--out", "real"], check=True, timeout=300, cwd=tmp_path)
    assert run(*flags, "--ranks", "4", "--out", "played", command="track")[0] == 0
    real, played = (inspector.load(name).ranks.set_index("rank") for name in ("real", "played"))
    assert played["peak_bytes"].tolist() == pytest.approx(real["peak_bytes"][[0, 2]], rel=0.01)


def _peak_and_seconds(job):
    from inspector import emulation

    with step_of(job, is_blank=True) as (step, _):
        step.train(device := torch.device("cuda"), None)
        before, start = torch.cuda.memory_allocated(), emulation.clock().read()
        torch.cuda.reset_peak_memory_stats()
        step.train(device, None)
        work = emulation.clock().read().since(start)
        return torch.cuda.max_memory_allocated() - before, work.computation + work.memory


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "rank"), [("1f1b", 0), ("1f1b", 1), ("interleaved", 0), ("zero-bubble-v", 1)]
)
def test_skipping_micro_batches_changes_neither_the_peak_nor_the_time(name, rank, monkeypatch):
    keywords = {"batch": 4, "seq": 256, "layers": 4}
    job = Job(TINY_GPT, keywords, ranks=2, rank=rank, shard="pp", schedule=name, accumulate=12)
    peak, seconds = _peak_and_seconds(job := job.changed(device="cuda"))
    monkeypatch.setattr(schedule.Pipeline, "_runs", lambda *_: True)
    assert (peak, seconds) == pytest.approx(_peak_and_seconds(job), rel=0.01)


def _fit(run, *flags):
    settings = [word for pair in SMALL.items() for word in ("--set", "{}={}".format(*pair))]
    common = "--gpu h100 --dtype bfloat16 --batch 1 --seq 4096 --json".split()
    return json.loads(run(LLAMA, *settings, *common, *flags, command="fit")[1])


@pytest.mark.slow
def test_fit_judges_by_the_worst_stage_and_counts_the_bubble(run):
    flags = "--ranks 3 --shard pp --accumulate 6 --schedule gpipe --gpu-memory 2500MiB --margin 0%"
    fit = _fit(run, *flags.split())
    needs, works = ([each[k] for each in fit["stages"]] for k in ("needed_bytes", "work_seconds"))
    assert fit["fits"] is False and fit["needed_bytes"] == max(needs)
    # One micro-batch passes through every stage, and the slowest has five more to do.
    assert fit["step_seconds"] == pytest.approx((sum(works) + 5 * max(works)) / 6, rel=0.15)
    assert fit["remedies"][0]["settings"] == {"schedule": "1f1b"}
