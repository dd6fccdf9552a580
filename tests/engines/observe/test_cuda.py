"""`track` on a GPU, real or emulated, against torch's own counters."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import inspector
from tests.support import gpu_oracle, models
from tests.support.gpu_oracle import cold_allocator
from tests.support.models import Lambda

MIB = 2**20


def block():
    return nn.Sequential(nn.Linear(512, 1400), nn.GELU(), nn.Linear(1400, 512))


def checkpointed(reentrant):
    def body(m, x):
        return checkpoint(m.b, m.a(x), use_reentrant=reentrant).square().mean()

    return Lambda(body, a=block(), b=block()), (torch.randn(2048, 512),), {}


def gradient_penalty():
    def body(m, x):
        h = m.a(x)
        (slope,) = torch.autograd.grad(m.b(h).sum(), h, create_graph=True)
        return slope.square().mean()

    return Lambda(body, a=block(), b=block()), (torch.randn(2048, 512),), {}


def partly_on_the_host():
    def body(m, x):
        return m.b(m.a(x).cpu().tanh().cuda()).sum()

    return Lambda(body, a=block(), b=block()), (torch.randn(64, 512),), {}


WORKLOADS = {
    **models.MODELS,
    "reentrant": lambda: checkpointed(True),
    "not reentrant": lambda: checkpointed(False),
    "gradient penalty": gradient_penalty,
    "partly on the host": partly_on_the_host,
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_counters_are_those_of_the_untracked_code(name):
    """From a cold start, so that both of cuBLAS's workspaces are taken inside the block."""

    def two_steps(context):
        cold_allocator()
        workload = gpu_oracle.on_gpu(WORKLOADS[name]())
        train, before = gpu_oracle.trainer(*workload), torch.cuda.memory_allocated()
        with context(workload[0]) as run:
            allocated, reserved = gpu_oracle.peaks(train)
        return run, before, allocated, reserved

    _, before, allocated, reserved = two_steps(lambda model: contextlib.nullcontext())
    run, *tracked = two_steps(inspector.track)
    assert (run.allocated_bytes, run.reserved_bytes) == (allocated, reserved)
    assert tracked == [before, allocated, reserved]
    assert run.peak_bytes == allocated - before
    expected = ("cuDNN", "supplied", "pool of pinned")  # an earlier test may have filled that pool
    assert all(any(words in text for words in expected) for text in run.notices)


@pytest.mark.cuda
def test_a_run_counts_whole_blocks_and_leaves_the_users_peak(tmp_path):
    cold_allocator()
    # On a stream of its own, because the segments of other tests' tensors may have room for it.
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        model = nn.Linear(11 * 256, 1024, bias=False).cuda()  # 11 MiB, in a segment of 12
    torch.empty(500 * MIB, dtype=torch.uint8, device="cuda")
    highest = torch.cuda.max_memory_allocated()
    with inspector.track(model) as run:
        pass
    assert run.at_peak["parameter"] == 12 * MIB
    assert run.allocated_bytes == torch.cuda.memory_allocated() < highest
    assert torch.cuda.max_memory_allocated() == highest
    run.save(tmp_path / "run.json")
    assert inspector.load(tmp_path / "run.json").reserved_bytes == torch.cuda.memory_reserved()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["reentrant", "not reentrant"])
def test_a_run_names_things_as_on_the_cpu(name):
    def makers(workload):
        train = gpu_oracle.trainer(*workload)
        with inspector.track(workload[0]) as run:
            train()
        rows = run.tensors.query("bytes > 2**20 and category in ('activation', 'gradient')")
        return set(rows[["category", "op", "module", "recomputed"]].itertuples(index=False))

    cold_allocator()  # a workspace is neither of the two
    assert makers(gpu_oracle.on_gpu(WORKLOADS[name]())) == makers(WORKLOADS[name]())


@pytest.mark.cuda
def test_backward_runs_where_it_would_and_its_error_comes_back():
    model, threads = nn.Linear(8, 8).cuda(), []

    def fail(gradient):
        threads.append(threading.get_ident())
        raise KeyError("mine")

    def step():
        y = model(torch.ones(8, device="cuda"))
        y.register_hook(fail)
        y.sum().backward()

    with pytest.raises(KeyError, match="mine"):
        step()
    with pytest.raises(KeyError, match="mine"), inspector.track(model) as run:
        step()
    assert threads[0] == threads[1] != threading.get_ident()
    assert "KeyError" in run.notices[0]


@pytest.mark.cuda
def test_a_function_transform_is_tracked():
    model, x = nn.Linear(256, 256).cuda(), torch.ones(1024, 256, device="cuda")
    with inspector.track(model) as run:
        gradient = torch.func.grad(lambda x: model(x).sin().sum())(x)
    assert gradient.shape == x.shape and run.peak_bytes >= 2 * x.nbytes
