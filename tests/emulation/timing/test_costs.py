"""What holds for the cost of any work on any GPU, and for any order of launches."""

import random
import struct

import pytest

from inspector.emulation.catalogue import CATALOGUE
from inspector.emulation.timing.costs import cost_of
from inspector.emulation.timing.rates import rates_of
from inspector.emulation.timing.timeline import COST, LaunchLog
from inspector.emulation.timing.trust import lenders_for
from inspector.emulation.timing.work import (
    Attention,
    Bound,
    Convolution,
    Matmul,
    NcclCall,
    Streaming,
)

BOOST = 1.1  # a card's clock can be so far above the one of its stated peak


def seconds(work, gpu):
    return cost_of(work, rates_of(CATALOGUE[gpu])).seconds


def matmul(m, n, k, precision="float16", **more):
    return Matmul(1, m, n, k, precision, 2 * (m * k + k * n + m * n), **more)


@pytest.mark.parametrize("gpu", CATALOGUE.values(), ids=CATALOGUE)
def test_no_kernel_beats_the_gpus_peaks_and_a_larger_batch_is_never_much_quicker(gpu):
    draw = random.Random(0)

    def size(power=13):
        return int(2 ** draw.uniform(0, power))

    for _ in range(40):
        m, n, k, heads, window = size(), size(), size(), size(9), draw.choice([1, 9, 49])
        nbytes = 2**30 * size(4)
        for make in (
            lambda x: matmul(x * m, n, k),  # noqa: B023
            lambda x: Attention("flash", x * heads, m, k, 64, "float16", x * m),  # noqa: B023
            lambda x: Convolution(x, n, k, 1, window, m, m, "float16", False, ("output",), False),  # noqa: B023
        ):
            one, four = seconds(make(1), gpu.name), seconds(make(4), gpu.name)
            assert make(1).flops / gpu.half_flops / BOOST < one < 1.2 * four
        for name in ("add", "_softmax", "cudnn_batch_norm", "triton", "an unknown operator"):
            work = Streaming(name, nbytes, nbytes, nbytes // 2, row=size())
            assert seconds(work, gpu.name) > 2 * nbytes / gpu.bytes_per_second


def test_a_t4_has_no_tensor_cores_for_bfloat16():
    def slowdown(gpu):
        return seconds(matmul(4096, 4096, 4096, "bfloat16"), gpu) / seconds(
            matmul(4096, 4096, 4096), gpu
        )

    assert slowdown("t4") > 4 and slowdown("a100-80gb") == 1


def test_an_odd_vocabulary_is_slower_than_a_padded_one():
    odd, padded = matmul(8192, 50257, 768, is_aligned=False), matmul(8192, 50304, 768)
    assert seconds(odd, "a100-80gb") > 1.3 * seconds(padded, "a100-80gb")


def test_an_all_reduce_moves_twice_an_all_gathers_bytes_and_is_slower_between_nodes():
    gather, reduce = (NcclCall(kind, 2**30, 8, 1) for kind in ("all_gather", "all_reduce"))
    assert seconds(reduce, "h100") == pytest.approx(2 * seconds(gather, "h100"), rel=0.02)
    assert seconds(reduce._replace(nodes=8), "h100") > 3 * seconds(reduce, "h100")
    assert seconds(reduce, "h100-pcie") > 3 * seconds(reduce, "h100")


def test_only_an_all_to_alls_share_for_other_nodes_goes_through_the_port():
    halves, sent = NcclCall("all_to_all", 2**31, 16, 2), NcclCall("send", 2**30, 2, 2)
    assert seconds(halves, "h100") == pytest.approx(seconds(sent, "h100"), rel=0.01)


@pytest.mark.parametrize(
    ("gpu", "lenders"),
    [("h100", []), ("rtx4090", []), ("rtx4080", ["rtx4090"]), ("a40", ["a6000"])],
)
def test_a_gpu_without_data_borrows_from_its_nearest_relative(gpu, lenders):
    assert lenders_for([matmul(512, 512, 512)], rates_of(CATALOGUE[gpu])) == lenders


@pytest.mark.parametrize("seed", range(10))
def test_a_timeline_is_no_shorter_than_each_resources_work_and_no_longer_than_all_of_it(seed):
    launch, record, wait, host, cores, link, streams, event = 0, 2, 3, 0, 18, 34, (2, 70, 71), 72
    draw = random.Random(seed)
    costs = [(draw.random() / 3, draw.random(), 0, draw.choice(list(Bound)), 1) for _ in range(9)]
    entries, busy = [], {host: 0, cores: 0, link: 0}
    for _ in range(300):
        stream, number = draw.choice(streams), draw.randrange(len(costs))
        resource = link if costs[number][3] == Bound.COMMUNICATION else cores
        entries.append((launch, stream, resource, number))
        busy[host] += costs[number][0]
        busy[resource] += costs[number][1]
        if draw.random() < 0.2:
            waiting = draw.choice([host, *streams])
            entries += [(record, event, stream, 0), (wait, waiting, event, 0)]
    recording = LaunchLog(b"".join(struct.pack("4If", *each, 1) for each in entries), costs)
    table = b"".join(COST.pack(*each) for each in costs)
    (end,) = recording.replay_with(table, [len(entries)])
    assert max(busy.values()) <= end.seconds < sum(busy.values())
    assert end.computation + end.memory == pytest.approx(busy[cores])


def test_a_log_counts_the_first_works_launches_and_no_other_entry():
    launch, in_graph, record, wait = range(4)
    rows = [(launch, 0), (record, 0), (in_graph, 0), (wait, 0), (launch, 1)]
    entries = b"".join(struct.pack("4If", action, 2, 18, work, 1) for action, work in rows)
    assert LaunchLog(entries, ["first", "second"]).launches() == [("first", 2), ("second", 1)]
