"""Sweeps on this machine. Those in this process share their servers, and so one import of torch."""

import json
import os
import random
import shutil
import signal
import sys
import uuid
from pathlib import Path

import pytest
import torch
import transformers

import inspector
from inspector.results.sweep_table import read_results
from inspector.studies.sweep.machine import MACHINES, HostGpu, Machine, usable
from tests.support import oracle
from tests.support.paths import DATA
from tests.support.sweeps import (
    held,
    is_gone,
    rows_of,
    stalled_pids,
    start_sweep,
    wait_until,
    write_sweep,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="its failures are Linux's"),
]

GPT2 = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64, "use_cache": False}
WRAPPED = f"""
import torch, transformers

def gpt2(batch, seq):
    tokens = torch.zeros(batch, seq, dtype=torch.long)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**{GPT2}))
    return model, (), dict(input_ids=tokens, labels=tokens)
"""


@pytest.fixture
def sweep(run):
    def invoke(*arguments, status=0):
        found, output, errors = run(*arguments, command="sweep")
        assert found == status, errors
        return output + errors

    return invoke


def test_a_row_per_point_and_only_new_points_run_again(sweep):
    arguments = write_sweep(["nets.py:build"], "batch = [2, 4, 2]\nseq = 5")
    arguments.remove("--no-timing")
    said = sweep(*arguments)
    assert "2 points in out.csv: 2 ok." in said and " left" in said
    rows, before = rows_of(), Path("out.csv").read_bytes()
    assert list(rows[0])[:7] == "target batch seq status error held_bytes peak_bytes".split()
    for row, batch in zip(rows, (2, 4), strict=True):
        assert (row["batch"], row["held_bytes"]) == (str(batch), str(held(batch, 5)))
        assert row["resident_bytes"] == str((16 * 17 + batch * 5 * 16) * 4)
        assert (row["torch"], row["device"]) == (torch.__version__, "cpu")
        assert (row["meter"], row["estimated"], row["error"]) == ("cpu-allocator", "false", "")
        assert float(row["time_fwd_ms"]) > 0

    write_sweep(["nets.py:build"], "seq = 5\nbatch = [1, 2, 4]")
    assert "(2 from an earlier run): 3 ok" in sweep(*arguments, "--nodes", "nodes.csv")
    assert Path("out.csv").read_bytes().startswith(before)
    assert [(row["batch"], row["op"], row["mem_held"]) for row in rows_of("nodes.csv")] == [
        (str(batch), op, str(size))
        for batch in (2, 4, 1)
        for op, size in (("linear", 0), ("tanh", batch * 5 * 16 * 4), ("sum", 4))
    ]
    for result in read_results("out.csv"):
        assert inspector.load(result.profile).held_bytes == held(**result.values)

    nodes = Path("nodes.csv").read_bytes()
    for cut in (20, nodes.index(b"\n") + 5, nodes.rindex(b"import")):
        Path("nodes.csv").write_bytes(nodes[:cut])
        sweep(*arguments, "--nodes", "nodes.csv")
        assert Path("nodes.csv").read_bytes() == nodes
    elsewhere = ["--out", "other.csv", "--nodes", "nodes.csv"]
    assert "not this sweep's" in sweep(*arguments, *elsewhere, status=1)

    shutil.rmtree("out.profiles")
    assert "--retry" in sweep(*arguments, "--nodes", "nodes.csv", status=1)
    sweep(*arguments, "--nodes", "nodes.csv", "--retry")
    assert (len(rows_of()), len(rows_of("nodes.csv"))) == (3, 9)
    Path("study/sizes_of_mine.py").write_text("WIDTH = 32")
    assert "files of nets.py:build have changed" in sweep(*arguments)


def test_every_failure_is_a_row_and_can_be_run_again(sweep):
    expected = {
        "raises": ("error", "ValueError: two lines"),
        "segfault": ("error", "SIGSEGV"),
        "killed": ("oom", "SIGKILL"),
        "os._exit": ("error", "exited with status 0"),
        "sys.exit": ("error", "SystemExit: 3"),
        "MemoryError": ("oom", "MemoryError"),
        "a large node": ("oom", "does not fit"),
        "mapped memory": ("oom", "more than 128.0 MiB"),
        "prints": ("ok", ""),
    }
    arguments = write_sweep(["nets.py:fails"], f"how = {list(expected)}")
    said = sweep(*arguments, "--memory", "128MiB")
    assert "1 ok, 4 oom, 4 error" in said and "a,b" not in said
    rows = {row["how"]: row for row in rows_of()}
    for how, (status, cause) in expected.items():
        assert rows[how]["status"] == status and cause in rows[how]["error"], rows[how]
        assert rows[how]["held_bytes"] == (str(held()) if status == "ok" else "")
        assert rows[how]["time_fwd_ms"] == ""
    logs = {how: Path("out.profiles", f"{row['point']}.log") for how, row in rows.items()}
    assert logs["prints"].read_bytes().endswith(b"last words")
    assert "nets.py" in logs["segfault"].read_text()

    Path("mended").touch()
    write_sweep(["nets.py:fails"], "how = ['raises', 'prints']")
    assert "1 ok, 1 error" in sweep(*arguments)
    assert "(1 from an earlier run): 2 ok" in sweep(*arguments, "--retry")
    assert sorted(row["how"] for row in rows_of()) == sorted(expected)
    assert not logs["raises"].exists()


def test_a_timeout_ends_the_point_and_its_children(sweep):
    sweep(*write_sweep(["nets.py:stalls"], "batch = 3\nnote = 'pids'"), "--timeout", "2")
    assert [(row["status"], row["peak_bytes"]) for row in rows_of()] == [("timeout", "")]
    point, _, child = stalled_pids("pids")
    wait_until(lambda: is_gone(point) and is_gone(child))


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_sweep_leaves_no_process_and_goes_on(sweep, sign):
    arguments = write_sweep(["nets.py:stalls"], "batch = [1, 2, 3, 4]\nnote = 'pids'")
    arguments += ["--nodes", "nodes.csv"]
    caller = start_sweep(arguments)
    try:
        pids = stalled_pids("pids")
        wait_until(lambda: len(rows_of()) == 2)
        assert "libtorch" not in Path(f"/proc/{caller.pid}/maps").read_text()
        assert "Another sweep is writing" in sweep(*arguments, status=1)
    finally:
        os.killpg(caller.pid, sign)
        caller.wait()
    wait_until(lambda: all(map(is_gone, pids)))
    said = Path("stderr.txt").read_text()
    assert "Traceback" not in said
    if sign == signal.SIGINT:
        assert caller.returncode == 130 and "run the same command to go on" in said
    assert "(2 from an earlier run): 4 ok" in sweep(*arguments)
    assert [int(row["held_bytes"]) for row in rows_of()] == [held(batch) for batch in (1, 2, 3, 4)]
    assert [row["batch"] for row in rows_of("nodes.csv")] == list("111222333444")


def test_dtype_and_autocast_are_axes_unless_the_factory_names_them(sweep):
    grid = "dtype = ['float32', 'bf16']\nautocast = ['off', 'bfloat16']\nstatus = '=1'\n'@x' = -1"
    said = sweep(*write_sweep(["nets.py:build", "nets:own"], grid), "--nodes", "nodes.csv")
    assert "nets.py:build runs without the keys that it does not take: status, @x" in said
    cast_input = 2 * 3 * 16 * 2
    results = read_results("out.csv")
    assert [result.held_bytes for result in results[:5]] == [
        held(),
        held(itemsize=2) + cast_input,
        held(itemsize=2),
        held(itemsize=2),
        held(len("float32=1"), 2),
    ]
    assert results[6].held_bytes == held(len("bf16=1"), 2)
    assert results[0].values == {"dtype": "float32", "autocast": "off"}
    for rows, dtype in ((rows_of(), "dtype"), (rows_of("nodes.csv"), "grid.dtype")):
        assert [rows[0][name] for name in (dtype, "grid.status", "'@x")] == ["float32", "", ""]
        assert [rows[-1][name] for name in (dtype, "grid.status", "'@x")] == ["bf16", "'=1", "-1"]


def test_attention_and_checkpointing_reach_transformers_models(sweep):
    targets = ["hf:tiny", "wrapped.py:gpt2", "nets.py:build", "torchvision:resnet18"]
    grid = "batch = 2\nseq = 8\nattention = 'eager'\ncheckpointing = [false, true]\n"
    arguments = write_sweep(targets, grid + "n_inner = 64\nnum_classes = 3\nimage_size = 32")
    Path("study/wrapped.py").write_text(WRAPPED)
    Path("study/tiny").mkdir()
    config = GPT2 | {"n_inner": 8, "model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    Path("study/tiny/config.json").write_text(json.dumps(config))
    sweep(*arguments)

    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**GPT2, attn_implementation="eager")
    )
    tokens = torch.zeros(2, 8, dtype=torch.long)
    plain = oracle.step(model, (), {"input_ids": tokens, "labels": tokens})
    model.gradient_checkpointing_enable()
    checkpointed = oracle.step(model, (), {"input_ids": tokens, "labels": tokens})
    *gpt2, refused, _, resnet = read_results("out.csv")
    assert [(r.held_bytes, r.peak_bytes) for r in gpt2] == [plain, checkpointed] * 2
    assert "only on a transformers model" in refused.error
    assert resnet.values == {"batch": 2, "num_classes": 3, "image_size": 32}
    assert list(inspector.load(resnet.profile).nodes["shape"])[-2] == (2, 3)
    assert [row["transformers"] for row in rows_of()][3:5] == [transformers.__version__, ""]

    for target, typo, hint in (
        ("hf:tiny", "n_layers", "n_layer"),
        ("torchvision:resnet18", "num_clases", "num_classes"),
    ):
        arguments = write_sweep([target], f"{typo} = 2")
        assert f"Did you mean {hint!r}?" in sweep(*arguments, "--out", "new.csv", status=1)


def test_the_optimizer_and_the_ranks_are_axes(sweep):
    Path("study").mkdir()
    Path("study/wide.py").write_text(
        "import torch\n"
        "def build():\n"
        "    return torch.nn.Linear(256, 256, bias=False), torch.ones(1, 256)\n"
        "def own(**keywords):\n"
        "    return torch.nn.Tanh(), torch.ones(len(keywords), requires_grad=True)\n"
    )
    grid = "optimizer = ['sgd', 'sgd-momentum']\nranks = [2, 4]\nshard = 'fsdp'"
    arguments = write_sweep(["wide.py:build"], grid)
    assert "Leave --nodes out" in sweep(*arguments, "--nodes", "nodes.csv", status=1)
    assert "4 ok" in sweep(*arguments)
    weight, inputs = 256 * 256 * 4, 256 * 4
    assert [(row["resident_bytes"], row["held_bytes"]) for row in rows_of()] == [
        (str(copies * weight // ranks + inputs), "") for copies in (1, 2) for ranks in (2, 4)
    ]
    step = inspector.load(read_results("out.csv")[3].profile)
    assert step.at_peak["optimizer_state"] == weight // 4

    # Keys that one target takes are that target's own, and the others run without them.
    write_sweep(["wide.py:build", "wide.py:own"], grid)
    assert "5 ok" in sweep(*arguments, "--out", "own.csv")
    sizes = [int(row["resident_bytes"]) for row in rows_of("own.csv")]
    assert sizes == [weight + inputs, *[3 * 4] * 4]


def test_points_are_seeded_and_a_broken_target_gives_rows(sweep):
    sweep(*write_sweep(["nets.py:draws", "=missing.py:build"], "batch = [1, 2]"))
    random.seed(0)
    torch.manual_seed(0)
    size = held(random.randint(1, 1000), int(torch.randint(1, 50, ())))
    results = read_results("out.csv")
    assert [result.held_bytes for result in results] == [size, size, None, None]
    assert results[3].target == "=missing.py:build" and "There is no file" in results[3].error
    assert rows_of()[3]["target"] == "'=missing.py:build"


def test_each_gpu_has_one_point_at_a_time(sweep, monkeypatch):
    gpus = [HostGpu(f"cuda:{i}", str(i + 4), uuid.uuid4().hex, "Stand-in") for i in range(2)]
    monkeypatch.setitem(MACHINES, None, Machine("host", {}, gpus))
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    # Without the command's own cap on --jobs, as on Dask workers, the locks alone must do it.
    monkeypatch.setattr("inspector.studies.sweep.driver._jobs", lambda *_: 4)
    arguments = write_sweep(["nets.py:takes_a_gpu"], "batch = [1, 2, 3, 4, 5]")[:-2]
    assert "5 ok" in sweep(*arguments, "--timeout", "120")
    assert sorted(map(str, Path().glob("seen-*"))) == ["seen-gpu-4", "seen-gpu-5"]

    other = HostGpu("cuda:2", "6", "", "Another model")
    assert usable([*gpus, other], "cuda", "") == gpus
    assert (usable(gpus, "cuda:1", ""), usable(gpus, "cpu", "")) == (gpus[1:], [])


def test_jobs_share_the_threads_and_may_change(sweep):
    sweep(*write_sweep(["nets.py:build"], "batch = 1"))
    sweep(*write_sweep(["nets.py:build"], "batch = [1, 2, 3]"), "--jobs", "2")
    alone, *shared = (int(row["threads"]) for row in rows_of())
    assert shared == [max(alone // 2, 1)] * 2


def test_other_environments_and_other_files_are_left_alone(sweep):
    arguments = write_sweep(["nets.py:build"], "batch = 1")
    sweep(*arguments)
    write_sweep(["nets.py:build"], "batch = [1, 2]")
    ours = Path("out.csv").read_bytes()
    Path("theirs.csv").write_bytes(b"point,target\n1,2")
    shutil.rmtree("out.profiles")  # or its rows would outrank the file's
    for content, extra, cause in (
        (ours.replace(torch.__version__.encode(), b"2.0.0"), [], "has torch '2.0.0'"),
        (ours, ["--meter", "process"], "meter=process"),
        (ours, ["--nodes", "theirs.csv"], "not this sweep's file of nodes"),
        (ours, ["--nodes", "out.csv"], "the same file"),
        (Path(DATA, "sweep-v1.csv").read_bytes(), [], "other keys (act, batch, check"),
        (b"target,batch,status\n", [], "not a sweep's CSV file"),
    ):
        Path("out.csv").write_bytes(content)
        assert cause in sweep(*arguments, *extra, status=1)
        assert Path("out.csv").read_bytes() == content
    assert Path("theirs.csv").read_bytes() == b"point,target\n1,2"


@pytest.mark.parametrize(
    ("grid", "extra", "message"),
    [
        ("bacth = [1]", [], "Did you mean 'batch'?"),
        ("checkpoint = true", [], "Did you mean 'checkpointing'?"),
        ("device = 'cpu'", [], "an option of the command: --device"),
        ("dtype = ['float32', 'flaot16']", [], "Did you mean 'float16'?"),
        ("optimizer = ['adamw', 'adamv']", [], "Did you mean 'adam"),
        ("ranks = 0", [], "Give a whole number"),
        ("shard = 'fsdp'", [], "shard needs a number of ranks"),
        ("autocast = true", [], "Use bfloat16 or float16"),
        ("checkpointing = 'false'", [], "without quotes"),
        ("attention = 'eager'\nattn_implementation = 'sdpa'", [], "the same key"),
        ("batch = 1\nseq = 2 3", [], "line 4"),
        ("batch = [1,", [], "line 3"),
        ("batch = []", [], "has no values"),
        ("batch = 2026-01-01", [], "Put it in quotes"),
        ("[gird]", [], "Did you mean 'grid'?"),
        (f"batch = {[*range(101)]}\nseq = {[*range(100)]}", [], "10,100 points"),
        ("", ["--memory", "8"], "Give a unit"),
        ("", ["--timeout", "0"], "leaves no time"),
        ("", ["--device", "cuda:99"], "There is no device cuda:99"),
        ("", ["--out", "study"], "ends in .csv"),
        ("", ["--dask", "tcp://127.0.0.1:1", "--jobs", "2"], "Leave --jobs out"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_refused_before_anything_is_written(sweep, grid, extra, message):
    (line,) = sweep(*write_sweep(["nets.py:build"], grid), *extra, status=1).splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(Path().glob("out*"))
