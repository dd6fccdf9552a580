"""Starting an emulated GPU, which takes a new process, and each way in which that can fail."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import inspector
from inspector.emulation import choose_gpu, compiling
from inspector.emulation.catalogue import CATALOGUE
from tests.support.paths import ROOT


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def printed(*arguments, **variables):
    done = python(*arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("RTX 4090", "rtx4090"),
        ("rtx-3090", "rtx3090"),
        ("A100 80GB", "a100-80gb"),
        ("H-100", "h100"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert choose_gpu(typed, None) == CATALOGUE[name]
    assert choose_gpu(typed, "10GiB").memory_bytes == choose_gpu(typed, 10 * 2**30).memory_bytes


def test_the_catalogue_is_listed_with_its_sources(run):
    gpus = json.loads(run("--json", command="gpus")[1])["gpus"]
    names = "t4 l4 a10g l40s a100-40gb a100-80gb h100 h200 b200 rtx3090 rtx4090 rtx5090".split()
    assert set(names) < {gpu["name"] for gpu in gpus} == set(CATALOGUE)
    assert all(gpu["source"] and 0 < gpu["context_bytes"] < 2**30 for gpu in gpus)


@pytest.mark.parametrize(
    ("command", "arguments", "words"),
    [
        ("run", ["--gpu", "h10"], "Unknown GPU 'h10'.*rtx4090"),
        ("run", ["--gpu", "a100"], "a100-40gb or a100-80gb"),
        ("run", ["--gpu", "h100", "--gpu-memory", "24"], "with its unit"),
        ("run", ["--gpu-memory", "24GiB"], "Name one"),
        ("track", ["--gpu", "h100", "--device", "cpu"], "Leave --device out"),
        ("run", ["--gpu", "t4"], "torch is already imported.*inspector emulate --gpu t4"),
        ("audit", ["--gpu", "h100"], "does not compute.*without --gpu"),
    ],
)
def test_bad_options(run, command, arguments, words):
    status, _, error = run("mine.py:build", *arguments, command=command)
    assert status == 1 and re.search(words, error), error


@pytest.fixture
def uncompiled(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return compiling.compiled_runtime.__wrapped__


@pytest.mark.starts_emulation
@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CC", "no-such-compiler", "needs a C compiler.*apt-get install gcc"),
        ("CC", "false", "could not compile"),
        ("XDG_CACHE_HOME", os.devnull, "Set XDG_CACHE_HOME"),
    ],
)
def test_what_stops_the_compiling(uncompiled, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    with pytest.raises(inspector.InspectorError, match=words):
        uncompiled()


@pytest.mark.starts_emulation
def test_it_is_compiled_once(uncompiled, monkeypatch):
    folder = uncompiled()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert uncompiled() == folder
    assert {path.name for path in folder.iterdir()} == {"libcuda.so.1", "libnvidia-ml.so.1"}


def test_another_system(uncompiled, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(inspector.InspectorError, match=r"needs Linux.*WSL"):
        uncompiled()


@pytest.mark.starts_emulation
def test_a_torch_for_the_cpu(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("cuda: Optional[str] = None")
    path = os.pathsep.join(map(str, (tmp_path, ROOT)))
    done = python("-m", "inspector", "run", "a.py:b", "--gpu", "h100", PYTHONPATH=path)
    assert done.returncode == 1 and "for the CPU only" in done.stderr
    assert "pip install" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.starts_emulation
def test_a_commands_status_flags_and_own_start_up_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    emulate = ["-m", "inspector", "emulate", "--gpu", "t4"]
    code = "import sys; print(sys.argv[1:]); sys.exit(7)"
    path = os.pathsep.join(map(str, (tmp_path, ROOT)))
    done = python("-u", *emulate, "--", sys.executable, "-c", code, "--gpu", "x", PYTHONPATH=path)
    assert (done.returncode, done.stdout) == (7, "theirs\ntheirs\n['--gpu', 'x']\n")
    assert "-- python train.py" in python(*emulate, "train.py").stderr


@pytest.mark.starts_emulation
@pytest.mark.slow
@pytest.mark.parametrize("by_command", [False, True])
def test_inductors_workers_have_the_gpu(by_command):
    """They get `sys.path` as their PYTHONPATH. Libraries set the variable, and NVML sees a GPU."""
    script = (
        "import inspector; inspector.emulate('t4'); import torch\n"
        "from torch._inductor.compile_worker.subproc_pool import SubprocPool\n"
        "print(SubprocPool(1).submit(torch.cuda.device_count).result(120))"
    )
    command = ["-m", "inspector", "emulate", "--gpu", "t4", "--", sys.executable]
    started = command if by_command else []
    assert printed(*started, "-c", script, PYTORCH_NVML_BASED_CUDA_CHECK="1") == "1\n"


@pytest.mark.starts_emulation
@pytest.mark.slow
def test_children_have_the_gpu_and_a_real_driver_is_never_loaded(tmp_path):
    """The driver here is a mock, which leaves a file behind when it is loaded."""
    source = f"""#include <stdio.h>
        __attribute__((constructor)) void loaded(void) {{ fopen("{tmp_path}/loaded", "w"); }}"""
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = [
            "cc",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{name}",
            "-o",
            tmp_path / name,
            "-xc",
            "-",
        ]
        subprocess.run(command, input=source, text=True, check=True)
    ask = (
        "import torch; x = torch.ones(8, 8, device='cuda'); "
        "print(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1], (x @ x).sum().item())"
    )
    parent = (
        "import inspector, subprocess, sys; "
        f"inspector.emulate('h100', writable={str(tmp_path)!r}); "  # for the mock's file
        f"inspector.emulate('t4', memory='2GiB'); {ask}; "
        f"subprocess.run([sys.executable, '-c', {ask!r}], check=True)"
    )
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3"}
    assert printed("-c", parent, **variables) == f"Tesla T4 {2**31} 512.0\n" * 2
    assert not (tmp_path / "loaded").exists()
    late = "import ctypes, inspector; ctypes.CDLL('libcuda.so.1'); inspector.emulate('t4')"
    assert "already loaded libcuda.so.1" in python("-c", late, **variables).stderr
    assert (tmp_path / "loaded").exists()


TRAINING = """
import torch
from tests.support import gpu_oracle, models

torch.cuda.memory._record_memory_history(context=None)
for factory in (models.encoder, models.lstm, models.bert, models.resnet):
    model, args, kwargs = gpu_oracle.on_gpu(factory())
    with torch.autocast("cuda", enabled=factory is models.encoder):
        gpu_oracle.trainer(model, args, kwargs)()
    2.0 ** torch.arange(8.0, device="cuda")
# Autocast empties its cache in the order of a hash table, so a free shows only by its effect.
for position, event in enumerate(torch.cuda.memory._snapshot()["device_traces"][0]):
    if event["action"] == "alloc":
        print(position, event["addr"], event["size"])
"""
WITHOUT_VALUES = """
from inspector.emulation import Runtime, choose_gpu, compiled_runtime
Runtime(compiled_runtime()).configure(choose_gpu("h100", None))
"""


@pytest.mark.starts_emulation
@pytest.mark.slow
def test_following_values_changes_no_allocation():
    """These models read no values, so they take the same path without them."""
    ours = printed("-c", "import inspector; inspector.emulate('h100')" + TRAINING).splitlines()
    assert len(ours) > 2000
    assert ours == printed("-c", WITHOUT_VALUES + TRAINING).splitlines()


@pytest.mark.starts_emulation
@pytest.mark.slow
def test_a_sweep(run):
    Path("grid.toml").write_text('targets = ["mine.py:build"]\n[grid]\nbatch = [8, 16, 2000000]')
    arguments = ["grid.toml", "--out", "out.csv", "--jobs", "2", "--gpu-memory", "1GiB"]
    assert "2 ok, 1 oom" in run(*arguments, "--gpu", "t4", command="sweep")[1]
    rows = [r for r in csv.DictReader(Path("out.csv").read_text().splitlines()) if not r["error"]]
    assert {int(row["held_bytes"]) for row in rows} == {n * 3 * 16 * 4 + 4 for n in (8, 16)}
    assert all(row["gpu_name"] == "Tesla T4" and "emulated=t4" in row["options"] for row in rows)
    assert "not mixed" in run(*arguments, "--gpu", "l4", command="sweep")[2]
