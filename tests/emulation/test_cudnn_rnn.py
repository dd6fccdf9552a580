"""The reserve and the workspace of recurrent layers, which are estimates that err high."""

import importlib.metadata
import json
import multiprocessing
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from ctypes import CDLL

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import inspector
from inspector.emulation.compiling import DRIVER, compiled_runtime
from tests.support import cudnn_oracle, gpu_oracle
from tests.support.cudnn_oracle import DOUBLE, FLOAT, GRU, HALF, LSTM, RELU, TANH
from tests.support.models import Lambda

MIB = 2**20
LSTM_TARGET = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(512, 1024, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0].sum()

def build(batch=2048):
    return Net(), (torch.zeros(batch, 100, 512),)
"""


def random_layer(rng):
    def size(most):
        return int(2 * (most / 2) ** rng.random())

    cell, hidden, packed = rng.choice([RELU, TANH, LSTM, LSTM, GRU]), size(4096), rng.random() < 0.5
    length = size(2000) - 1
    others = [rng.randint(1, length) if packed else length for _ in range(size(1024) - 2)]
    return {
        "cell": cell,
        "inputs": size(4096),
        "hidden": hidden,
        "layers": rng.choice([1, 1, 2, 3, 6]),
        "lengths": sorted([length, *others], reverse=True),
        "projection": rng.randrange(hidden) if cell == LSTM and rng.random() < 0.4 else 0,
        "bidirectional": rng.randrange(2),
        "dtype": rng.choice([FLOAT, DOUBLE, HALF]),
        "dropout": rng.choice([0.0, 0.3]),
        "training": rng.choice([0, 1, 1]),
        "packed": packed,
    }


def sizes_of(path, layers):
    library = CDLL(path) if path else cudnn_oracle.real_library()
    return [cudnn_oracle.rnn_sizes(library, **layer) for layer in layers]


def has_cudnn(version):
    found = importlib.metadata.distributions(name="nvidia-cudnn-cu13")
    return any(each.version.startswith(f"{version}.") for each in found)


@pytest.mark.slow
@pytest.mark.skipif(not has_cudnn("9.24"), reason="Other releases may not answer without a GPU")
def test_the_estimates_are_never_below_the_real_librarys_sizes():
    rng = random.Random(0)
    layers = [random_layer(rng) for _ in range(1000)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        real = pool.submit(sizes_of, None, layers).result()
        ours = pool.submit(sizes_of, str(compiled_runtime() / DRIVER), layers).result()
    for layer, (workspace, reserve), estimate in zip(layers, real, ours, strict=True):
        assert workspace <= estimate[0] <= 3 * workspace, layer
        assert reserve <= estimate[1] <= 1.01 * reserve + 16384, layer
    assert statistics.median(a[0] / b[0] for a, b in zip(ours, real, strict=True)) < 1.02


def held_by(layer, x, lengths=None):
    def forward(model, x):
        if lengths:
            return model.rnn(pack_padded_sequence(x, lengths))[0].data.sum()
        return model.rnn(x)[0].sum()

    return gpu_oracle.step(Lambda(forward, rnn=layer).cuda(), (x,), {}).held_bytes


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("make", "shape", "published"),
    [
        # github.com/pytorch/pytorch/issues/2895. The sizes follow from its numbers of weights,
        # and the tokens are assumed: one number has to suit both.
        (lambda: nn.LSTM(123, 320, 4), (1000, 25, 123), 736_000_000),
        (lambda: nn.GRU(123, 320, 4), (1000, 25, 123), 864_000_000),
        # github.com/SeanNaren/deepspeech.pytorch/issues/172. The kind of layer is assumed.
        (lambda: nn.GRU(672, 800, bidirectional=True), (326, 64, 672), 801_177_600),
    ],
)
def test_the_reserve_is_the_one_printed_on_a_real_gpu(make, shape, published):
    layer = make()
    output = 4 * shape[0] * shape[1] * layer.hidden_size * (1 + layer.bidirectional)
    held = held_by(layer, torch.zeros(shape, device="cuda"))
    assert held - output == pytest.approx(published, abs=MIB)


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("make", "lengths"),
    [
        (lambda: nn.LSTM(64, 256, 2), None),
        (lambda: nn.LSTM(64, 256, 2, dropout=0.1, bidirectional=True, proj_size=64), None),
        (lambda: nn.GRU(64, 256, 2), [12] * 32 + [3] * 32),
        (lambda: nn.RNN(64, 256, 2), None),
    ],
)
def test_torchs_own_kernels_keep_about_as_much(make, lengths):
    x = torch.zeros(12, 64, 64, device="cuda")
    with torch.backends.cudnn.flags(enabled=False):
        own = held_by(make(), x, lengths)
    assert own / 3 < held_by(make(), x, lengths) < 2 * own


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: nn.LSTM(8, 16, 2, dropout=0.1, bidirectional=True, proj_size=4), "lstm"),
        (lambda: nn.GRU(8, 16, 2, bias=False), "gru"),
    ],
)
def test_a_profile_counts_the_estimate_and_says_so(make, name):
    model, x = make().cuda(), torch.ones(5, 2, 8, device="cuda")
    profile = inspector.inspect(model, x, timing=False, verify=True)
    assert profile.unmeasured == []
    assert profile.held_bytes == profile.verification["held_bytes"]
    summed = Lambda(lambda m, x: m.rnn(x)[0].sum(), rnn=model)
    peak = gpu_oracle.rounded_peak(summed, (x,), {})
    assert inspector.inspect(summed, x, timing=False).peak_bytes == peak
    with inspector.track(model) as run:
        model(x)
    for [text] in (profile.notices, run.notices):
        assert f"backward of {name} (first at " in text and "err high" in text


@pytest.mark.slow
def test_an_lstm_does_not_fit_when_its_reserve_does_not(run, tmp_path):
    (target := tmp_path / "lstm.py").write_text(LSTM_TARGET)
    options = ["--gpu", "t4", "--no-remedies", "--json"]
    status, printed, _ = run(f"{target}:build", *options, command="fit")
    answer = json.loads(printed)
    assert (status, answer["fits"]) == (1, False)
    reserve_of_a_sample = (6 * 3 - 1) * 100 * 1024 * 4
    assert 0.4 < answer["largest"] * reserve_of_a_sample / answer["capacity_bytes"] < 1
