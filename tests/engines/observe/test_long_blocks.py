"""A tracked block whose trace comes in pieces, and one that runs out of memory."""

import gc
import random

import pytest
import torch
from torch import nn

import inspector
from inspector.engines.observe import observer, replay
from inspector.engines.observe.allocations import Block, TrackedOp
from tests.support import gpu_oracle, oracle
from tests.support.models import MODELS

MIB = 2**20
HUGE = 2**46
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(observer, "BLOCK_PIECE_CALLS", 100)
    monkeypatch.setattr(replay, "MAX_EVENTS", 300)


def line_in(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


@on_both
@pytest.mark.parametrize("calls", [1, 7])
def test_a_trace_in_pieces_is_the_same_trace(device, calls, monkeypatch):
    def tracked():
        model, (x,), _ = MODELS["encoder"]()
        model, x = model.to(device), x.to(device)
        oracle.loss_of(model(x)).backward()
        with inspector.track(model) as run:
            oracle.loss_of(model(x)).backward()
        return run

    whole = tracked()
    monkeypatch.setattr(observer, "BLOCK_PIECE_CALLS", calls)
    pieces = tracked()
    assert whole.tensors.equals(pieces.tensors) and whole.timeline.equals(pieces.timeline)


@pytest.mark.parametrize("seed", range(5))
def test_past_the_limit_both_peaks_are_exact(seed, low_limits):
    """The total is highest before an older tensor goes, and the new bytes perhaps after."""
    draw, model = random.Random(seed), nn.Linear(4, 4)
    sizes = [draw.randrange(1, 1000) for _ in range(2000)]
    freed_at = draw.randrange(1000, 2000)
    older = [torch.empty(MIB, dtype=torch.uint8)]
    with inspector.track(model) as run:
        older[0].zero_()
        for at, size in enumerate(sizes):
            if at == freed_at:
                older.clear()
            torch.empty(size + at, dtype=torch.uint8)
    made = [size + at for at, size in enumerate(sizes)]
    assert run.peak_bytes == max(made)
    assert sum(run.at_peak.values()) == 4 * 20 + MIB + max(made[:freed_at])
    assert len(run.timeline) < 500 and "leaves out short-lived" in run.notices[0]


def test_what_a_long_block_keeps_does_not_grow_with_its_calls(low_limits):
    def kept():
        gc.collect()
        return sum(type(each) in (Block, TrackedOp) for each in gc.get_objects())

    model, x, counts = nn.Linear(4, 4), torch.ones(4), []
    with inspector.track(model):
        for _ in range(2):
            for _ in range(3000):
                x = x.neg()
            for _ in range(3000):
                model.weight.sum()
            counts.append(kept())
    assert counts[1] - counts[0] < 600  # a few for each of the 60 pieces, not for each call


def test_only_steps_that_were_not_thinned_have_a_row(low_limits):
    model, x = nn.Linear(16, 16), torch.ones(64, 16)
    optimizer = torch.optim.SGD(model.parameters())
    with inspector.track(model, optimizer) as run:
        for _ in range(200):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 3 < len(run.steps) < 100
    assert set(run.steps["peak_bytes"]) == {sum(run.at_peak.values())}


def test_a_profiler_that_takes_over_a_long_block_does_not_end_it(low_limits):
    calls, model = 0, nn.Linear(4, 4)
    with pytest.raises(inspector.InspectorError, match="took over"), inspector.track(model):
        (profiler := torch.profiler.profile()).start()
        for _ in range(300):
            calls += len(torch.ones(1))
    profiler.stop()
    assert calls == 300 and not torch._C._autograd._profiler_enabled()


def fail(device):
    held = torch.ones(2**17, device=device)  # a size that no workspace of cuBLAS has
    return held, torch.empty(HUGE, dtype=torch.uint8, device=device)


@on_both
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("piece_calls", [5, 10**6])
def test_the_request_its_line_and_what_was_alive(device, steps, piece_calls, monkeypatch, tmp_path):
    monkeypatch.setattr(observer, "BLOCK_PIECE_CALLS", piece_calls)
    model, x = nn.Linear(16, 16, device=device), torch.ones(8, 16, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(RuntimeError, match="memory"), inspector.track(model, optimizer) as run:
        for _ in range(steps):
            model(x).sum().backward()
            optimizer.step()
        try:
            fail(device)
        finally:
            torch.ones(2**18, device=device)  # after the failure
    run.save(tmp_path / "run.json")
    failure = inspector.load(tmp_path / "run.json").out_of_memory
    assert (failure["requested_bytes"], failure["step"]) == (HUGE, steps + 1)
    assert failure["source"] == line_in(fail, 2)
    last = run.tensors.query(f"allocated_at == {failure['event']}")
    assert last[["bytes", "source"]].to_numpy().tolist() == [[2**19, line_in(fail, 1)]]
    assert f"65,536.00 GiB  by test_long_blocks.py:{line_in(fail, 2).split(':')[-1]}" in repr(run)


def test_a_failure_in_the_update_belongs_to_its_step():
    class Greedy(torch.optim.SGD):
        def step(self):
            fail("cpu")

    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError), inspector.track(model) as run:
        model(torch.ones(4)).sum().backward()
        Greedy(model.parameters()).step()
    assert run.out_of_memory["step"] == 1


@on_both
def test_a_failure_before_the_block_is_not_the_runs(device):
    try:
        fail(device)
    except RuntimeError:
        with pytest.raises(KeyError), inspector.track(nn.Linear(4, 4, device=device)) as run:
            {}.popitem()
    assert run.out_of_memory is None


@on_both
def test_a_failure_that_the_block_catches_is_not_the_runs(device):
    with pytest.raises(KeyError), inspector.track(nn.Linear(4, 4, device=device)) as run:
        with pytest.raises(RuntimeError):
            fail(device)
        raise KeyError
    assert run.out_of_memory is None


@pytest.mark.cuda
def test_what_is_reserved_but_unusable():
    gpu_oracle.cold_allocator()
    model = nn.Linear(4, 4, device="cuda")
    with pytest.raises(torch.OutOfMemoryError), inspector.track(model) as run:
        blocks = [torch.empty(2**19, dtype=torch.uint8, device="cuda") for _ in range(64)]
        del blocks[::2]
        torch.empty(HUGE, dtype=torch.uint8, device="cuda")
    unusable = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert run.out_of_memory["reserved_unusable_bytes"] == unusable > 2**23
