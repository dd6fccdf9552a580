"""Tracking makes the collector run more often. What it frees is reported."""

import gc

import pytest
import torch
from torch import nn

import inspector

MIB = 2**20


class Record:
    def __init__(self, tensor, in_cycle):
        self.tensor, self.owner = tensor, self if in_cycle else None


def steps(model, count, in_cycle):
    for _ in range(count):
        y = model(torch.ones(256, 64))
        Record(y.detach().abs(), in_cycle)  # 1 MiB
        y.sum().backward()


def tracked(count, in_cycle):
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU())
    steps(model, 1, in_cycle=True)  # garbage from before the block is not the block's
    with inspector.track(model) as run:
        steps(model, count, in_cycle)
    return run


@pytest.mark.parametrize("count", [1, 40])
def test_tensors_in_cycles_are_reported_with_their_line(count):
    (text,) = tracked(count, in_cycle=True).notices
    line = steps.__code__.co_firstlineno + 3
    assert text.startswith(f"{count}.0 MiB, most of all from abs at {__file__}:{line}, ")
    assert "reference cycles" in text


def test_a_loop_without_cycles_has_no_notice():
    assert tracked(40, in_cycle=False).notices == []


def test_what_is_collected_after_the_block_outlives_it():
    model = nn.Linear(4, 4)
    gc.collect()
    with inspector.track(model) as run:
        Record(torch.ones(MIB, dtype=torch.uint8), in_cycle=True)
    assert run.gap["tensor_bytes"] == run.resident_bytes + MIB
    assert "1.0 MiB" in run.notices[0]


def test_with_the_collector_off_they_pile_up_as_without_tracking():
    gc.disable()
    try:
        run = tracked(10, in_cycle=True)
        assert (run.tensors.query("op == 'abs'")["freed_at"].isna().sum(), run.notices) == (10, [])
    finally:
        gc.enable()


@pytest.mark.slow
def test_collections_inside_compiled_code_leave_it_alone():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    compiled, x = torch.compile(model, backend=backend, fullgraph=True), torch.ones(8)
    compiled(x)
    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with inspector.track(model) as run:
            compiled(x).sum().backward()
    finally:
        gc.set_threshold(*thresholds)
    assert (len(graphs), run.notices) == (1, [])
