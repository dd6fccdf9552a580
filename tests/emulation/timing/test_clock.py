"""The host's and the streams' clocks, as a script sees them through CUDA's events."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import inspector
from inspector import emulation
from inspector.emulation.catalogue import find_gpu
from inspector.emulation.timing.stopwatch import Lap, Stopwatch
from inspector.jobs.placement import Placement
from inspector.runtime.ranks.playing import playing

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]
SIDE = 8192


def matrix(side=SIDE):
    return torch.empty(side, side, dtype=torch.bfloat16, device="cuda")


def seconds_of(*works):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for work in works:
        work()
    torch.cuda.synchronize()
    end.record()
    return start.elapsed_time(end) / 1000


def multiplying(count=10):
    """In float32, which is never throttled, so that its time does not depend on earlier work."""
    x = torch.empty(SIDE // 2, SIDE // 2, device="cuda")
    return lambda: [x @ x for _ in range(count)] and None


def on_another_stream(work):
    def run():
        with torch.cuda.stream(torch.cuda.Stream()):
            work()

    return run


def test_a_large_matmul_is_near_the_peak_and_an_addition_near_the_bandwidth():
    gpu, x = emulation.emulated_gpu(), matrix(2 * SIDE)
    assert 1 < seconds_of(lambda: x[:SIDE] @ x) / (8 * SIDE**3 / gpu.half_flops) < 2
    assert 1 < seconds_of(lambda: x + x) / (3 * x.nbytes / gpu.bytes_per_second) < 1.4


def test_small_kernels_are_bound_by_the_host_and_a_graph_removes_that():
    def launching(size):
        x = torch.empty(size, device="cuda")
        return lambda: [x.neg_() for _ in range(500)]

    small = seconds_of(launching(4))
    assert small == pytest.approx(seconds_of(launching(40_000)), rel=0.01)
    assert 2e-6 < small / 500 < 50e-6
    work, graph = launching(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    assert 0.05 * small < seconds_of(graph.replay) < small / 2


def test_reading_a_value_stops_the_host_from_running_ahead():
    large, x = multiplying(2), torch.empty(4, device="cuda")

    def small():
        for _ in range(100):
            x.neg_()

    apart = seconds_of(large) + seconds_of(small)
    assert seconds_of(large, small) < apart - seconds_of(small) / 2
    for read in (x[0].item, x.cpu, x.nonzero):
        assert apart * 0.98 < seconds_of(large, read, small) < apart * 1.1


def test_a_copy_on_another_stream_hides_behind_computation_and_a_kernel_does_not():
    compute, target = multiplying(), matrix()
    source = torch.empty_like(target, device="cpu", pin_memory=True)

    def copy():
        target.copy_(source, non_blocking=True)

    alone, copying = seconds_of(compute), seconds_of(copy)
    assert 1 < copying / (target.nbytes / emulation.emulated_gpu().link_bytes_per_second) < 1.5
    assert seconds_of(copy, compute) == pytest.approx(alone + copying, rel=0.01)
    assert seconds_of(on_another_stream(copy), compute) == pytest.approx(alone, rel=0.01)
    assert seconds_of(on_another_stream(compute), compute) == pytest.approx(2 * alone, rel=0.01)


def test_a_block_that_another_stream_uses_is_reused_only_when_that_has_finished():
    def address_of_a_block_in_use_beside():
        tensor = torch.empty(2**27, dtype=torch.uint8, device="cuda")
        tensor.record_stream(stream)
        return tensor.data_ptr()

    stream, compute = torch.cuda.Stream(), multiplying()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    idle = {address_of_a_block_in_use_beside() for _ in range(5)}
    with torch.cuda.stream(stream):
        compute()
    busy = {address_of_a_block_in_use_beside() for _ in range(5)}
    stream.synchronize()
    assert (len(idle), len(busy)) == (1, 5) and address_of_a_block_in_use_beside() in busy


def test_a_stream_that_another_library_made_counts_as_the_default_one():
    compute = multiplying()
    with torch.cuda.stream(torch.cuda.ExternalStream(0x7F12_3456_7800)):
        seconds = seconds_of(compute)
    assert seconds == pytest.approx(seconds_of(compute))


def test_a_loop_that_polls_an_event_ends():
    multiplying()()
    event = torch.cuda.current_stream().record_event()
    assert not event.query()
    assert any(event.query() for _ in range(10_000))


def test_a_remembered_call_takes_the_time_of_its_own_form():
    x = torch.empty(2**22, 6, dtype=torch.half, device="cuda")
    forms = [lambda: x.sum(0), lambda: x.sum(1), lambda: x.softmax(0), lambda: x.softmax(1)]
    first = list(map(seconds_of, forms))
    assert len(set(first)) == len(forms)
    assert list(map(seconds_of, forms)) == pytest.approx(first)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_collective_hides_behind_computation_only_if_it_is_asynchronous(is_async):
    compute, gradients = multiplying(), matrix()
    with playing(Placement(0, 8, 8)):
        dist.init_process_group("nccl", rank=0, world_size=8)
        try:
            alone, exchange = seconds_of(compute), seconds_of(lambda: dist.all_reduce(gradients))
            reduce = lambda: dist.all_reduce(gradients, async_op=is_async)  # noqa: E731
            beside = seconds_of(reduce, compute)
            after_use = seconds_of(reduce, gradients[0].neg_, compute)
        finally:
            dist.destroy_process_group()
    # An H100's NVLink carries 450 GB/s each way, and a ring sends 2 * 7/8 of the bytes.
    assert 1 < exchange / (1.75 * gradients.nbytes / 450e9) < 2
    assert (beside < alone + exchange / 2) == is_async
    assert after_use == pytest.approx(alone + exchange, rel=0.01)


def test_a_replay_gives_the_clocks_own_time_and_that_of_another_gpu():
    stopwatch, compute, gpu = Stopwatch(emulation.clock()), multiplying(), emulation.emulated_gpu()
    torch.cuda.synchronize()
    with stopwatch.running():
        start = stopwatch.mark()
        seconds = seconds_of(compute, on_another_stream(compute))
        end = stopwatch.mark()
    other = find_gpu("a100-80gb")
    time = stopwatch.estimate([[Lap(start, end)]], [other.name])
    assert time["seconds"] == pytest.approx(seconds, rel=1e-4)
    ratio = time["on_gpus"][other.name]["seconds"] / seconds
    assert ratio == pytest.approx(gpu.float32_flops / other.float32_flops, rel=0.25)


@pytest.mark.parametrize(("width", "part"), [(8, "host_seconds"), (SIDE, "computation_seconds")])
def test_a_tracked_block_says_where_the_time_of_one_step_goes(width, part):
    model = nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
    optimizer, x = torch.optim.SGD(model.parameters()), matrix(width)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with inspector.track(model, optimizer) as run:
        for _ in range(4):
            step()
    time = run.step_time
    seconds_of(*[step] * 50)  # until the GPU is as throttled as in a long run
    assert run.step_seconds == pytest.approx(seconds_of(*[step] * 4) / 4, rel=0.03)
    assert sum(time[key] for key in time if key.endswith("_seconds")) == pytest.approx(
        run.step_seconds
    )
    assert time[part] > 0.6 * run.step_seconds and time["slow_precision"] is None


def test_multiplying_without_tensor_cores_is_named():
    with inspector.track(nn.Linear(2, 2, device="cuda")) as run:
        multiplying()()
    assert run.step_time["slow_precision"] == "float32"


def test_a_rank_that_waits_for_its_host_states_a_larger_error():
    def error_of(work):
        stopwatch = Stopwatch(emulation.clock())
        with stopwatch.running():
            start, _, _, end = stopwatch.mark(), dist.all_reduce(x), work(), stopwatch.mark()
        return stopwatch.estimate([[Lap(start, end)]])["error_percent"]

    x, compute = matrix(8), multiplying()
    with playing(Placement(0, 8, 8)):
        dist.init_process_group("nccl", rank=0, world_size=8)
        try:
            assert error_of(compute) < 30 < 50 < error_of(lambda: [x.neg_() for _ in range(99)])
        finally:
            dist.destroy_process_group()
