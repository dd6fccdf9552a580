"""Snapshots that torch itself writes, against its own counters and a tracked step."""

import contextlib
import gc

import pytest
import torch
from torch import nn

import inspector
from inspector.emulation import emulated_gpu
from tests.support.gpu_oracle import take_workspaces
from tests.support.snapshots import codes

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def recording(**options):
    take_workspaces()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.memory._record_memory_history(**{"stacks": "python", **options}, clear_history=True)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def dumped(folder):
    torch.cuda.memory._dump_snapshot(str(folder / "dump.pickle"))
    return inspector.load(folder / "dump.pickle")


def build():
    model = nn.Sequential(nn.Linear(700, 1300), nn.GELU(), nn.Linear(1300, 700)).cuda()
    return model, torch.optim.AdamW(model.parameters())


def step(model, optimizer):
    model(torch.ones(2100, 700, device="cuda")).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", {}),
        ("", {"context": None}),
        ("", {"context": "state"}),
        ("", {"context": "alloc"}),
        ("expandable_segments:True", {}),
        ("roundup_power2_divisions:4", {}),
        ("max_split_size_mb:21", {}),
    ],
)
def test_the_peaks_are_torchs_own(tmp_path, configure_allocator, settings, options):
    configure_allocator(settings)
    with recording(**options):
        model, optimizer = build()
        for mib in (41, 30, 11):
            torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda")
            step(model, optimizer)
        run = dumped(tmp_path)
    assert run.allocated_bytes == torch.cuda.max_memory_allocated()
    assert run.reserved_bytes == torch.cuda.max_memory_reserved()
    assert run.gap["tensor_bytes"] == torch.cuda.memory_allocated()
    assert "snapshot_incomplete" not in codes(run)


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_the_categories_are_those_of_a_tracked_step(tmp_path, stacks):
    with recording(stacks=stacks):
        model, optimizer = build()
        step(model, optimizer)
        run = dumped(tmp_path)
    del model, optimizer
    torch.cuda.empty_cache()
    model, optimizer = build()
    with inspector.track(model, optimizer) as tracked:
        step(model, optimizer)
    found, wanted = (each.tensors.groupby("category")["bytes"].sum() for each in (run, tracked))
    for category in ("parameter", "optimizer_state", "gradient", "activation"):
        assert found[category] == pytest.approx(wanted[category], rel=0.01), category
    made = run.tensors.query("category == 'activation'")
    assert set(made["source"]) == {f"{__file__}:{step.__code__.co_firstlineno + 1}"}
    assert (set(made["op"]) >= {"linear", "gelu"}) == (stacks == "all")
    assert run.environment["emulated"] == (True if emulated_gpu() else None)


def test_a_ring_buffer_that_wrapped_and_a_failed_request(tmp_path):
    with recording(max_entries=50):
        model, optimizer = build()
        step(model, optimizer)
        with pytest.raises(torch.OutOfMemoryError) as raised:
            torch.empty(2**42, dtype=torch.uint8, device="cuda")
        run = dumped(tmp_path)
    assert codes(run) == ["snapshot_out_of_memory", "snapshot_truncated", "snapshot_inferred"]
    assert run.out_of_memory == {
        "requested_bytes": 2**42,
        "source": f"{__file__}:{raised.tb.tb_lineno}",
        "step": None,
        "reserved_unusable_bytes": torch.cuda.memory_reserved() - torch.cuda.memory_allocated(),
        "event": len(run.timeline) - 1,
    }


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(64, 256)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(12))

    def forward(self, ids):
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return hidden


@pytest.mark.parametrize("stacks", ["python", "all"])
@pytest.mark.parametrize("evaluates", [False, True])
def test_only_the_results_of_many_batches_are_called_collected(tmp_path, stacks, evaluates):
    model, ids = Layers().cuda(), torch.zeros(16384, dtype=torch.long, device="cuda")
    with recording(stacks=stacks):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**42, dtype=torch.uint8, device="cuda")
        with torch.set_grad_enabled(not evaluates):
            outputs = [model(ids) for _ in range(12 if evaluates else 1)]
        if not evaluates:
            outputs[0].sum().backward()
        run = dumped(tmp_path)
    assert ("collected_results" in set(run.advice["cause"])) == evaluates
    assert run.out_of_memory is None and "snapshot_caught_failures" in codes(run)
