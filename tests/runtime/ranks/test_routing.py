"""Uneven routing on an emulated GPU, against arithmetic on a script's tensors."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inspector.emulation.values.routers import Favour, uneven_choices
from inspector.emulation.values.supplied import even_choices
from inspector.results.notices import notices_of
from inspector.results.result import document_of
from tests.support import expert_script, watching
from tests.support.expert_script import CAPACITY, CHOICES, HIDDEN, LAYERS, TOKENS
from tests.support.paths import ROOT

EVEN_BYTES = LAYERS * TOKENS * CHOICES * HIDDEN * 4  # of the experts' hidden activations


@given(st.data(), st.integers(2, 8), st.integers(1, 4), st.integers(1, 300), st.floats(1, 9))
def test_a_rank_gets_its_factor_as_far_as_distinct_choices_allow(data, ranks, own, rows, factor):
    experts, rank = ranks * own, data.draw(st.integers(0, ranks - 1))
    count = data.draw(st.integers(1, experts - 1))
    favoured = data.draw(
        st.sampled_from([range(rank * own, (rank + 1) * own), range(rank, experts, ranks)])
    )
    even = even_choices((rows, count), 1, experts).flatten().bincount(minlength=experts)
    assert even.max() - even.min() <= 1
    choices = uneven_choices((count, rows), 0, experts, Favour(favoured, factor)).T
    assert all(len(set(row)) == count for row in choices.tolist())
    wanted = min(factor * rows * count / ranks, rows * min(count, own))
    assert abs(torch.isin(choices, torch.tensor(favoured)).sum() - wanted) <= own + count


def watched(folder, *words, flags=()):
    arguments = "--ranks", 4, "--out", "out", *flags, expert_script.__file__, *words
    return watching.command(folder, *arguments)


def hidden_bytes(run):
    peak = run.timeline["total"].idxmax()
    alive = run.tensors.query(f"op == 'gelu' and allocated_at <= {peak} < freed_at")
    return 4 * sum(map(math.prod, alive["shape"]))  # their blocks can be larger


def codes(run):
    return {each.code: dict(each.fields) for each in notices_of(document_of(run))}


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("kind", "flags", "factor"),
    [
        ("plain", (), 1.5),
        ("gathered+checkpoint", ("--imbalance", 2, "--rank", 2), 2),
        ("turns", (), 1.5),
        ("padded", ("--imbalance", 100), 4),
        ("dropping", (), CAPACITY),
        ("fixed", (), None),
    ],
)
def test_the_busiest_rank_is_shown(tmp_path, kind, flags, factor):
    run = watched(tmp_path, kind, flags=flags).run
    assert run.environment.get("imbalance") == factor and "even_routing" not in codes(run)
    assert ("uneven_routing" in codes(run)) == bool(factor)
    even = EVEN_BYTES / LAYERS if "checkpoint" in kind else EVEN_BYTES
    assert hidden_bytes(run) == pytest.approx((factor or CAPACITY) * even, rel=0.01)


@pytest.mark.cuda
@pytest.mark.emulated
def test_one_run_also_has_the_peak_and_the_time_of_even_routing(tmp_path):
    even = watched(tmp_path, "fsdp", flags=("--imbalance", 1)).run
    assert "imbalance" not in even.environment and hidden_bytes(even) == EVEN_BYTES
    shown = watched(tmp_path, "fsdp")
    assert shown.run.environment["even_peak_bytes"] == even.peak_bytes < shown.run.peak_bytes
    assert shown.run.step_seconds == pytest.approx(even.step_seconds, rel=0.001)
    assert "with even routing. The rest has an imbalance of 1.5" in shown.stdout


@pytest.mark.cuda
@pytest.mark.emulated
def test_a_script_of_one_step_gets_an_allowance(tmp_path):
    fields = codes(watched(tmp_path, "plain", 1).run)["even_routing"]
    assert fields["missing_bytes"] > 2 * 0.5 * EVEN_BYTES  # before GELU, and after it


VARYING = """
import torch
from tests.support.expert_script import WIDTH, Layer
torch.distributed.init_process_group("nccl")
model = Layer({"plain"}).cuda()
optimizer = torch.optim.SGD(model.parameters())
for length in 512, 512, 2048, 512:
    model(torch.ones(length, WIDTH, device="cuda")).sum().backward()
    optimizer.step()
"""


@pytest.mark.cuda
@pytest.mark.emulated
def test_a_longest_batch_in_the_even_step_gets_an_allowance(tmp_path):
    run = watching.watch(tmp_path, VARYING, "--ranks", 4, "--steps", 4, prelude="").run
    assert codes(run)["even_routing"]["missing_bytes"] > 2 * 0.5 * 2048 * CHOICES * HIDDEN * 4
    assert "even_peak_bytes" not in run.environment  # it is of another batch


@pytest.mark.slow
@pytest.mark.starts_emulation
@pytest.mark.parametrize("command", ["fit", "track"])
def test_a_targets_experts_are_uneven_too(run, command):
    def result(*flags):
        words = f"hf:{ROOT}/examples/mixtral-8x7b --set num_hidden_layers=1 --set vocab_size=64"
        words += " --gpu h100 --dtype bf16 --batch 1 --seq 16384 --ranks 8 --shard ep --json"
        return json.loads(run(*words.split(), *flags, command=command)[1])

    even, uneven = result("--imbalance", "1"), result()
    assert uneven["step_seconds"] == pytest.approx(even["step_seconds"], rel=0.001)
    # An expert keeps its gate, its up projection, the gate's SiLU and their product.
    added = 0.5 * 16384 * 2 * 4 * 14336 * 2
    assert added < uneven["allocated_bytes"] - even["allocated_bytes"] < 2 * added
    assert uneven["environment"]["even_peak_bytes"] == pytest.approx(even["allocated_bytes"], 0.01)


@pytest.mark.parametrize("factor", ["0.5", "nan", "inf"])
def test_an_imbalance_is_a_number_from_one(run, factor):
    status, _, error = run("--imbalance", factor, "mine.py", command="watch")
    assert status and "Give --imbalance a number from 1" in error
