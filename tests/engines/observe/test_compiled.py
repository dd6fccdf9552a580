"""Compiled code in a run. The eager model's own run says where each tensor comes from."""

import pytest
import torch

import inspector
from examples import tiny_gpt
from tests.support import oracle, rank_script, watching


def held(run):
    end = run.timeline.query("phase == 'forward'")["event"].max()
    rows = run.tensors.query(f"category == 'activation' and allocated_at <= {end} < freed_at")
    return set(rows.query("bytes > 1024")[["module", "op", "source"]].itertuples(index=False))


def tracked_step(model, batch):
    with inspector.track(model) as run:
        model(batch).backward()
    model.zero_grad()
    return run


def test_a_run_has_the_eager_modules_and_lines_and_the_allocators_peak():
    torch._dynamo.reset()
    model, (batch,) = tiny_gpt.build(batch=2, seq=32, layers=2)
    eager = tracked_step(model, batch)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    first, steady = tracked_step(model, batch), tracked_step(model, batch)
    assert held(first) == held(steady) == held(eager)
    assert steady.peak_bytes == oracle.step(model, (batch,)).peak_bytes
    compiled = [
        any("The block compiled" in each for each in run.notices) for run in (first, steady)
    ]
    assert compiled == [True, False]


@pytest.mark.slow
def test_a_watched_script(tmp_path):
    source = """
        model = torch.compile(model, backend="aot_eager")
        for _ in range(9):
            train(rows=512)
    """
    rows = watching.watch(tmp_path, source).run.tensors
    kept = rows.query("category == 'activation' and bytes == 512 * 256 * 4")
    assert set(kept[["module", "op"]].itertuples(index=False)) == {("1", "relu")}
    assert "0.weight" in set(rows["parameter"])


@pytest.mark.cuda
@pytest.mark.parametrize("shard", ["ddp", "fsdp"])
def test_compiling_a_rank_is_not_in_its_step(run, shard):
    torch._dynamo.reset()
    flags = "--device", "cuda", "--compile", "--warmup", "0", "--ranks", "2", "--shard", shard
    status, _, error = run(
        "tests.support.rank_script:target", *flags, "--out", "out", command="track"
    )
    assert status == 0, error
    result = inspector.load("out")
    assert "compiling" not in set(result.timeline["op"])
    assert ("blocks.2.up", "linear") in {(module, op) for module, op, _ in held(result)}
    assert result.at_peak["parameter"] == rank_script.WEIGHT_BYTES // {"ddp": 1, "fsdp": 2}[shard]


@pytest.mark.cuda
def test_a_run_says_what_cuda_graphs_keep():
    torch._dynamo.reset()
    model = torch.nn.Sequential(
        torch.nn.Linear(512, 4096), torch.nn.Tanh(), torch.nn.Linear(4096, 8)
    )
    model = torch.compile(model.cuda(), mode="reduce-overhead")
    batch = torch.ones(2048, 512, device="cuda")
    for _ in range(3):
        with inspector.track(model) as run:
            model(batch).sum().backward()
            model.zero_grad()
    torch._dynamo.reset()
    model.cpu()  # it outlives the reset, and later tests want an empty GPU
    (pools,) = (each for each in run._document["notice_codes"] if each["code"] == "graph_pools")
    assert run.reserved_bytes >= pools["fields"]["bytes"] >= 2048 * 4096 * 4 > run.peak_bytes
