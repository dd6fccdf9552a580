"""The workspaces that the real cuDNN sizes for an emulated GPU, and those that stay missing."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import inspector
from inspector.emulation.catalogue import CATALOGUE
from inspector.runtime.headroom import is_out_of_memory
from tests.support import gpu_oracle
from tests.support.models import Lambda
from tests.support.paths import ROOT

MIB = 2**20
needs_planning = pytest.mark.skipif(
    (torch.backends.cudnn.version() or 0) < 91100, reason="An older cuDNN needs a GPU to plan"
)

# Tensor cores need channels last, so a 16-bit convolution copies its input and its output.
PROBE = """
import json, sys, inspector
inspector.emulate(sys.argv[1])
import torch

layer = torch.nn.Conv2d(64, 64, 3, padding=1, device="cuda", dtype=torch.half)
x = torch.empty(64, 64, 64, 64, device="cuda", dtype=torch.half)
with inspector.track(layer) as run:
    layer(x)
print(json.dumps([run.peak_bytes / x.nbytes, run.notices]))
"""
NEARLY_FULL = """
import torch

layer = torch.nn.Conv2d(64, 64, 3, padding=1, device="cuda", dtype=torch.half)
optimizer = torch.optim.SGD(layer.parameters())
x = torch.empty(800, 64, 64, 64, device="cuda", dtype=torch.half)  # 400 MiB
for _ in range(3):
    layer(x).sum().backward()
    optimizer.step()
print("failed requests:", torch.cuda.memory_stats()["num_ooms"])
"""
TARGET = """
import torch

def build(benchmark=False):
    torch.backends.cudnn.benchmark = benchmark
    layers = [torch.nn.Conv2d(64, 64, 5), torch.nn.BatchNorm2d(64), torch.nn.Conv2d(64, 8, 3)]
    return torch.nn.Sequential(*layers), (torch.zeros(32, 64, 64, 64),)
"""


def on_emulated_h100(test):
    return needs_planning(pytest.mark.cuda(pytest.mark.emulated(test)))


def printed(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "terminate called" not in done.stderr, done.stderr
    return done


def scratch_of(call):
    """The most that a call allocates beyond its result."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return scratch


def half(*shape):
    return torch.empty(shape, device="cuda", dtype=torch.half, requires_grad=True)


def attend(query, key, value):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


@on_emulated_h100
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (nn.Conv1d, (64, 64, 4096)),
        (nn.Conv2d, (64, 64, 64, 64)),
        (nn.Conv3d, (8, 64, 32, 32, 32)),
        (nn.ConvTranspose2d, (64, 64, 64, 64)),
    ],
)
def test_a_convolution_in_16_bits_copies_its_operands_to_channels_last(make, shape):
    layer, x = make(64, 64, 3, padding=1, bias=False).cuda().half(), half(*shape)
    y, copies = layer(x), pytest.approx(2 * x.nbytes, rel=0.25)
    gradient = torch.empty_like(y)
    assert scratch_of(lambda: layer(x)) == copies
    assert scratch_of(lambda: torch.autograd.grad(y, x, gradient)) == copies


@on_emulated_h100
def test_channels_last_needs_no_such_copy():
    layer = nn.Conv2d(64, 64, 3).cuda().half().to(memory_format=torch.channels_last)
    x = half(64, 64, 64, 64).contiguous(memory_format=torch.channels_last)
    assert scratch_of(lambda: layer(x)) < x.nbytes / 10


@on_emulated_h100
@pytest.mark.parametrize("groups", [32, 8])
def test_the_backward_of_attention_sums_in_float32_and_for_each_head(groups):
    operands = [half(1, heads, 8192, 128) for heads in (32, groups, groups)]
    output = attend(*operands)
    gradient = torch.empty_like(output)
    sums, for_each_head = 2 * output.nbytes, 0 if groups == 32 else 2 * output.nbytes
    scratch = scratch_of(lambda: torch.autograd.grad(output, operands, gradient))
    assert scratch == pytest.approx(sums + for_each_head, abs=4 * MIB)


@on_emulated_h100
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32)), (8, 8, 64, 64)),
        (lambda: nn.Sequential(nn.Conv1d(8, 32, 3), nn.ConvTranspose1d(32, 8, 3)), (8, 8, 512)),
        (
            lambda: Lambda(lambda m, x: attend(*[m.layer(x).half()] * 3), layer=nn.Linear(64, 64)),
            (2, 4, 512, 64),
        ),
    ],
)
def test_a_profile_has_the_workspaces_of_a_real_step_and_no_notice(make, shape):
    model = Lambda(lambda m, x: m.net(x).sum(), net=make()).cuda()
    x = torch.ones(shape, device="cuda")
    gpu_oracle.take_workspaces()
    profile = inspector.inspect(model, x, timing=False)
    assert profile.peak_bytes == gpu_oracle.rounded_peak(model, (x,), {})
    with inspector.track(model) as run:
        model(x).backward()
    assert profile.notices == run.notices == profile.unmeasured == []


@on_emulated_h100
def test_the_search_for_the_quickest_plan_is_in_the_first_step_only():
    layer, x = nn.Conv2d(64, 64, 5).cuda(), torch.empty(31, 64, 64, 64, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), inspector.track(layer) as run:
        first, second = (scratch_of(lambda: layer(x)) for _ in range(2))
    assert first > second
    [text] = run.notices
    assert "cudnn.benchmark" in text


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize(("length", "copies"), [(4096, 1), (4099, 6)])
def test_a_missing_workspace_has_a_bound_from_the_largest_call(length, copies, tmp_path):
    model = Lambda(lambda m, x: torch.fft.fft(x[:1]).sum() + torch.fft.fft(x).sum())
    x = torch.empty(4096, length, device="cuda", dtype=torch.complex64)
    with inspector.track(model) as run:
        model(x)
    run.save(tmp_path / "run.json")
    [record] = json.loads((tmp_path / "run.json").read_text())["notice_codes"]
    assert record["code"] == "missing_workspace" and "fft_c2c (first at " in record["text"]
    assert record["fields"]["missing_bytes"] == 32 * MIB + copies * 2 * x.nbytes


@on_emulated_h100
def test_finding_no_plan_that_fits_is_running_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, device="cuda")
    error = RuntimeError("GET was unable to find an engine to execute this computation")
    assert is_out_of_memory(error)
    torch.cuda.reset_accumulated_memory_stats()
    assert not is_out_of_memory(error)


ONE_OF_EACH_CAPABILITY = {gpu.capability: gpu.name for gpu in CATALOGUE.values()}


@needs_planning
@pytest.mark.slow
@pytest.mark.parametrize(("capability", "name"), ONE_OF_EACH_CAPABILITY.items())
def test_each_capability_is_planned_for_or_has_the_notice(capability, name):
    copies, notices = json.loads(printed("-c", PROBE, name).stdout)
    if capability < (7, 5):
        [text] = notices
        assert copies == pytest.approx(1, abs=0.01) and text.startswith("The workspace of conv2d")
    else:
        assert (copies, notices) == (pytest.approx(3, abs=0.1), [])


@needs_planning
@pytest.mark.slow
def test_doing_without_a_workspace_is_not_running_out_of_memory(tmp_path):
    (script := tmp_path / "train.py").write_text(NEARLY_FULL)
    options = ["--gpu", "t4", "--gpu-memory", "1300MiB", "--steps", "all"]
    done = printed("-m", "inspector", "watch", *options, "--out", tmp_path / "out", script)
    assert int(done.stdout.partition("failed requests:")[2].split()[0]) > 0
    [path] = (tmp_path / "out").glob("*.json")
    document = json.loads(path.read_text())
    assert (document["out_of_memory"], document["notices"]) == (None, [])


@needs_planning
@pytest.mark.slow
def test_fit_does_not_count_the_search_as_needed(run, tmp_path):
    (target := tmp_path / "net.py").write_text(TARGET)
    options = [f"{target}:build", "--gpu", "t4", "--no-remedies", "--json", "--set"]
    plain, searching = (
        json.loads(run(*options, f"benchmark={flag}", command="fit")[1])
        for flag in ("false", "true")
    )
    assert plain["fits"] is searching["fits"] is True
    assert plain["needed_bytes"] == searching["needed_bytes"]
    [text] = set(searching["notices"]) - set(plain["notices"])
    assert "cudnn.benchmark" in text
