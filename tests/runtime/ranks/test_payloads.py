"""A message arrives as a backend would bring it."""

import pytest
import torch

from inspector.emulation.values.reading import is_true
from inspector.runtime.ranks.peers import payloads
from tests.support import oracle


def carry(folder, sent, received):
    (folder / "message").write_bytes(b"".join(payloads.packed(sent, "train.py:1", 0, True)))
    payloads.unpack(folder / "message", received)
    return received


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 1, 3, 4)])
def test_values_arrive(tmp_path, dtype, shape):
    sent = torch.randint(2, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(carry(tmp_path, sent, torch.ones_like(sent)), sent)


def test_a_message_takes_none_of_torchs_memory(tmp_path):
    sent, received = torch.ones(1000), torch.zeros(1000)
    assert oracle.watch(lambda: carry(tmp_path, sent, received)).peak_bytes == 0


def test_bytes_travel_in_the_order_in_which_they_lie(tmp_path):
    sent = torch.arange(24.0).view(1, 3, 4, 2).permute(0, 3, 1, 2)
    assert torch.equal(carry(tmp_path, sent, torch.zeros_like(sent)), sent)
    assert torch.equal(carry(tmp_path, sent, torch.zeros(24)), torch.arange(24.0))


@pytest.mark.cuda
@pytest.mark.emulated
def test_what_weights_have_touched_stays_made_up(tmp_path):
    labels, received = torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
    assert carry(tmp_path, labels, received).tolist() == [0, 1, 2, 3]
    assert is_true(received.untyped_storage())
    carry(tmp_path, torch.nn.Linear(4, 4, device="cuda")(labels).detach(), received)
    assert not is_true(received.untyped_storage())
    shape = torch.empty(256, dtype=torch.int32, device="cuda")
    shape[:2] = torch.tensor([8, 512])
    assert carry(tmp_path, shape, torch.empty_like(shape))[:2].tolist() == [8, 512]
