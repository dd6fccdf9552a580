"""A tracked run's tables, file, summary and gap, and the command that makes one."""

import json
import os
import subprocess
import sys
import types

import pandas as pd
import psutil
import pynvml
import pytest
import torch
from torch import nn

import inspector
from inspector.engines.observe import gap
from inspector.engines.observe.annotations import RangeAnnotations, TorchCall
from inspector.engines.observe.categories import category_of
from inspector.engines.observe.replay import Baseline, Replay
from inspector.results.files import write_files
from inspector.results.run import files_of
from inspector.runtime.meters import nvml
from inspector.runtime.meters.cuda import CudaAllocatorMeter
from inspector.torch_compat.profiler import Entered, Memory
from tests.support.paths import DATA

RELEASED = DATA / "run-v1.json"
MIB = 2**20


@pytest.fixture
def tracked():
    model = nn.Sequential()
    model.add_module("=first[/b]", nn.Linear(16, 16))
    model.add_module("act", nn.Tanh())
    optimizer = torch.optim.Adam(model.parameters())
    with inspector.track(model, optimizer) as run:
        model(torch.ones(256, 16)).sum().backward()
        optimizer.step()
    return run


def test_the_peak_has_a_place(tracked):
    # The input, tanh's output and its gradient are alive, with the loss and the loss's gradient.
    event = tracked.peak_event
    assert (event["phase"], event["op"], event["module"]) == ("backward", "TanhBackward0", "act")
    assert event["source"].startswith(__file__)
    row = tracked.timeline.iloc[event["event"]]
    assert row[list(tracked.at_peak)].to_dict() == tracked.at_peak
    assert tracked.peak_bytes == 3 * 4 * 256 * 16 + 2 * 4


@pytest.mark.parametrize("name", ["run.json", "run.json.gz"])
def test_a_run_is_saved_and_loaded(tracked, tmp_path, name):
    tracked.save(tmp_path / name)
    loaded = inspector.load(tmp_path / name)
    assert isinstance(loaded, inspector.Run)
    pd.testing.assert_frame_equal(loaded.tensors, tracked.tensors)
    pd.testing.assert_frame_equal(loaded.timeline, tracked.timeline)
    assert (loaded.at_peak, loaded.gap, repr(loaded)) == (
        tracked.at_peak,
        tracked.gap,
        repr(tracked),
    )


def test_the_first_released_format_still_opens_and_needs_no_torch():
    script = (
        f"import sys, inspector; run = inspector.load({str(RELEASED)!r}); repr(run); "
        "print(run.resident_bytes, run.timeline['gradient'].max(), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    weights, batch = 4 * 16 * 17, 4 * 8 * 16  # Linear(16, 16) on 8 rows
    assert done.stdout.split() == [str(weights + batch), str(weights), "False"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=3), "newer.*Upgrade"),
        (lambda data: data["tensors"].pop(0), "do not add up"),
        (lambda data: data.update(events=[]), "do not add up"),
        (lambda data: data["events"].append(data["events"][0]), "is damaged"),
        (lambda data: data["tensors"][0].update(category="weight"), "storages.0.category"),
    ],
)
def test_a_damaged_or_newer_file(tmp_path, change, message):
    data = json.loads(RELEASED.read_text())
    change(data)
    (tmp_path / "run.json").write_text(json.dumps(data))
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.load(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda trace: trace["storages"].pop(), "storages or spans that it does not have"),
        (lambda trace: trace["spans"].pop(), "storages or spans that it does not have"),
        (lambda trace: trace["spans"][1].__setitem__(3, 1), "spans that it does not have"),
        (lambda trace: trace["events"].pop(0), "do not add up"),
    ],
)
def test_a_damaged_trace(tracked, tmp_path, change, message):
    tracked.save(path := tmp_path / "run.json")
    data = json.loads(path.read_text())
    change(data["trace"])
    path.write_text(json.dumps(data))
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.load(path)


def test_names_stay_text(tracked, tmp_path):
    write_files({tmp_path / name: text for name, text in files_of(tracked).items()})
    assert "'=first[/b].weight" in pd.read_csv(tmp_path / "tensors.csv")["parameter"].tolist()
    assert "=first[/b].weight" in repr(tracked)


@pytest.mark.parametrize("width", [80, 120])
def test_the_summary_fits_its_width(tracked, width):
    assert max(map(len, tracked.summary(width).splitlines())) <= width


def test_the_gap_on_the_cpu(tracked):
    figures, weights = tracked.gap, 4 * 16 * 17
    assert figures["tensor_bytes"] == 4 * weights + 2 * 4  # with gradients, moments and counts
    assert figures["tensor_bytes"] + figures["rest_bytes"] == figures["system_bytes"]
    assert figures["system_bytes"] == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert figures["reserve_bytes"] is None


def test_tensors_that_are_not_resident_leave_the_rest_unknown():
    assert gap.gap_between(100, gap.SystemReading(60))["rest_bytes"] is None


@pytest.mark.parametrize(
    ("processes", "context", "others"),
    [
        ({os.getpid(): 900, 1: 2000}, 300, 2100),
        ({os.getpid() + 1: 900}, None, None),  # the host's ids, seen from a container
        ({os.getpid(): None}, None, None),  # Windows
        ({os.getpid(): 0}, None, None),
    ],
)
def test_the_gap_on_a_gpu(monkeypatch, tmp_path, processes, context, others):
    listed = [types.SimpleNamespace(pid=p, usedGpuMemory=size) for p, size in processes.items()]
    for owner, name, value in (
        (pynvml, "nvmlInit", None),
        (pynvml, "nvmlShutdown", None),
        (pynvml, "nvmlDeviceGetHandleByUUID", "handle"),
        (pynvml, "nvmlDeviceGetMemoryInfo", types.SimpleNamespace(used=3000)),
        (pynvml, "nvmlDeviceGetComputeRunningProcesses", listed),
        (torch.cuda, "get_device_properties", types.SimpleNamespace(uuid="1234")),
        (torch.cuda, "memory_allocated", 250),
        (torch.cuda, "memory_reserved", 600),
    ):
        monkeypatch.setattr(owner, name, lambda *_, value=value, **__: value)
    figures = gap.gap_between(200, gap.read_system(torch.device("cuda", 0)))
    assert list(figures.values()) == [3000, 200, 50, 350, 2400, context, others]

    data = json.loads(RELEASED.read_text())
    data.update(gap=figures, environment={"device": "cuda:0"})
    (tmp_path / "run.json").write_text(json.dumps(data))
    summary = repr(inspector.load(tmp_path / "run.json"))
    assert "nvidia-smi" in summary
    assert summary.count("unknown") == (2 if context is None else 0)


def test_the_gap_without_a_driver(monkeypatch):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    assert nvml.memory_in_use("1234") == (None, None)


def test_events_as_a_gpu_would_give_them():
    gpu, annotations = torch.device("cuda", 0), RangeAnnotations()
    annotations.end(number := annotations.begin(TorchCall("linear", "model.py:1", 0, [])))
    trace = [
        Entered(f"inspector#{number}", False, -1),
        Memory(0x100, 32 * MIB, gpu),  # cuBLAS's workspace
        Memory(0x200, 64, torch.device("cpu")),
        Memory(0x300, 512, torch.device("cuda", 1)),
        None,
    ]
    replay = Replay(annotations, CudaAllocatorMeter(gpu), Baseline(0, {}))
    replay.feed(trace)
    log = replay.finish()
    (block,) = log.blocks
    assert (block.nbytes, category_of(block, has_backward=True)) == (32 * MIB, "temporary")
    assert log.other_devices == {torch.device("cuda", 1)}


@pytest.mark.parametrize(
    ("options", "state_before", "state_after"),
    [
        ([], 2, 2),
        (["--warmup", "0"], 0, 2),
        (["--optimizer", "SGD", "--optimizer-set", "momentum=0.9"], 1, 1),
        (["--optimizer", "none"], 0, 0),
    ],
)
def test_the_command(run, options, state_before, state_after):
    status, output, error = run("mine.py:build", "--batch=4", *options, "--out=o", command="track")
    assert status == 0, error
    timeline, weights = pd.read_csv("o/timeline.csv"), 4 * 16 * 17
    copies = (timeline["optimizer_state"] // weights).tolist()
    assert (copies[0], copies[-1]) == (state_before, state_after)
    assert timeline["input"][0] == 4 * 4 * 3 * 16
    assert pd.read_csv("o/at_peak.csv")["bytes"].sum() == timeline["total"].max()
    assert repr(inspector.load("o/run.json")).splitlines()[0] in output
    # The lines are the model's and the optimizer's, not those of whatever ran the command.
    assert timeline["source"].dropna().str.contains("torch|inspector").all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mine.py:build", "--optimizer", "adamww"], "Did you mean 'adamw'"),
        (["mine.py:build", "--optimizer-set", "speed=1"], "Check --optimizer and --optimizer-set"),
        (["mine.py:build", "--optimizer-set", "fused"], "Write --optimizer-set KEY=VALUE"),
        (["mine.py:build", "--optimizer", "none", "--optimizer-set", "lr=1"], "takes no"),
        (["mine.py:build", "--optimizer", "sparseadam"], "with this --optimizer"),
        (["mine.py:mismatched"], "The step raised RuntimeError"),
    ],
)
def test_the_commands_errors(run, arguments, message):
    status, output, error = run(*arguments, command="track")
    assert (status, output) == (1, "")
    assert message in error


@pytest.mark.skipif(sys.platform != "linux", reason="other systems swap")
@pytest.mark.slow
def test_the_command_shows_what_was_alive_when_memory_ran_out(tmp_path):
    (tmp_path / "big.py").write_text(
        "import torch\n"
        "class Big(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x).repeat(2**20, 2**15)\n"
        "def build(): return Big(16, 16), torch.ones(8, 16)\n"
    )
    command = [sys.executable, "-m", "inspector", "track", "big.py:build"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert "512 B" in done.stdout
    assert "big.py:3. Use a smaller batch" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), ", until it ran OUT OF MEMORY: "),
        (lambda: torch.ones(2) @ torch.ones(3), ", until the block raised: "),
    ],
)
def test_the_headline_says_why_the_step_ended_early(action, words, tmp_path):
    with pytest.raises(RuntimeError), inspector.track(torch.nn.Linear(4, 4)) as run:
        action()
    run.save(tmp_path / "run.json")
    assert words in repr(inspector.load(tmp_path / "run.json")).splitlines()[0]


def test_a_view_that_is_written_without_gradients():
    with inspector.track(torch.nn.Linear(4, 4)) as run:
        torch.nn.Embedding(8, 4, padding_idx=0)
    assert run.at_peak["parameter"] == 4 * (20 + 32)
