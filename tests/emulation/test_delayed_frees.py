"""The notice about memory that `record_stream` delays, and its bound."""

import pytest
import torch
from torch import nn

import inspector
from inspector.results.result import document_of

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]
SIZE = 8 * 2**20


def bounds(work):
    torch.cuda.synchronize()
    model = nn.Linear(4, 4).cuda()
    with inspector.track(model) as run:
        work()
        model(torch.ones(4, device="cuda"))
    notices = document_of(run)["notice_codes"]
    return [each["fields"]["missing_bytes"] for each in notices if each["code"] == "delayed_frees"]


def used_on(stream):
    tensor = torch.ones(SIZE, dtype=torch.uint8, device="cuda")
    tensor.record_stream(stream)
    return tensor


def launch(count=1):
    counter = torch.zeros(1, device="cuda")
    for _ in range(count):
        counter.add_(1)
    return counter


@pytest.mark.parametrize(
    ("between", "waiting"),
    [
        (lambda: None, 5),
        (torch.cuda.synchronize, 1),
        (lambda: launch().item(), 1),
        (lambda: launch(400), 3),  # the queue holds 1,024 launches
    ],
    ids=["nothing", "synchronize", "item", "kernels"],
)
def test_freed_tensors_pile_up_until_the_host_waits(between, waiting):
    def work():
        for _ in range(5):
            used_on(torch.cuda.Stream())
            launch()
            between()

    assert bounds(work) == [waiting * SIZE]


def test_a_limiter_like_fsdps_keeps_the_bound_low():
    def work():
        events = []
        for _ in range(10):
            if len(events) == 2:
                events.pop(0).synchronize()
            weights = used_on(torch.cuda.Stream())
            weights.untyped_storage().resize_(0)
            events.append(torch.cuda.current_stream().record_event())

    assert bounds(work) == [2 * SIZE]


def test_nothing_is_said_of_a_tensors_own_stream_or_of_one_that_stays():
    kept = []
    assert bounds(lambda: used_on(torch.cuda.current_stream())) == []
    assert bounds(lambda: kept.append(used_on(torch.cuda.Stream()))) == []
