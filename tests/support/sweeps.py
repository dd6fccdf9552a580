"""What the tests of sweeps share: a user's files, and ways to run and watch a sweep."""

import csv
import subprocess
import sys
import time
from pathlib import Path

import psutil

MODELS = """
import ctypes, mmap, os, random, signal, subprocess, sys, time
from pathlib import Path
import torch

def build(batch=2, seq=3):
    from layers.widths import WIDTH
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())
    return model, torch.ones(batch, seq, WIDTH)

def own(dtype, status="", **others):
    return build(len(dtype) + len(status), 1 + len(others))

def start_a_child(note):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(note + ".part").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    os.rename(note + ".part", note)

def stalls(batch, note):
    '''The point with batch 3 hangs the first time, in C and without releasing the GIL.'''
    if batch == 3 and not os.path.exists(note):
        start_a_child(note)
        ctypes.PyDLL(None).sleep(600)
    return build(batch)

class Greedy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).repeat(2**27).sum()

def fails(how):
    if how == "raises" and not os.path.exists("mended"):
        raise ValueError("two\\nlines")
    if how == "prints":
        print("a,b\\n" * 100_000)
        os.write(1, b"\\xff last words")
    if how == "a large node":
        return Greedy(2, 2), torch.ones(2)
    if how == "mapped memory":
        block = mmap.mmap(-1, 2**30)
        block[::4096] = b"x" * 2**18
        time.sleep(600)
    {
        "segfault": lambda: ctypes.string_at(0),
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "os._exit": lambda: os._exit(0),
        "sys.exit": lambda: sys.exit(3),
        "MemoryError": lambda: bytearray(2**30),
    }.get(how, int)()
    return build()

def draws(batch):
    return build(random.randint(1, 1000), int(torch.randint(1, 50, ())))

def takes_a_gpu(batch):
    '''Fails if another point has its GPU. The first two wait for each other.'''
    gpu = Path("gpu-" + os.environ["CUDA_VISIBLE_DEVICES"])
    gpu.mkdir()
    Path(f"seen-{gpu}").touch()
    while len(list(Path().glob("seen-*"))) < 2:
        time.sleep(0.01)
    time.sleep(0.2)
    gpu.rmdir()
    return build(batch)
"""


def held(batch=2, seq=3, itemsize=4):
    """Of `build`: Tanh's output, and the loss."""
    return (batch * seq * 16 + 1) * itemsize


def write_sweep(targets, grid="", folder="study"):
    Path(folder, "layers").mkdir(parents=True, exist_ok=True)
    Path(folder, "layers", "widths.py").write_text("from sizes_of_mine import WIDTH")
    Path(folder, "sizes_of_mine.py").write_text("WIDTH = 16")
    Path(folder, "nets.py").write_text(MODELS)
    Path(folder, "grid.toml").write_text(f"targets = {targets!r}\n[grid]\n{grid}\n")
    return [f"{folder}/grid.toml", "--out", "out.csv", "--no-timing", "--device", "cpu"]


def rows_of(path="out.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def start_sweep(arguments):
    command = [sys.executable, "-m", "inspector", "sweep", *arguments]
    with open("stderr.txt", "w") as errors:
        return subprocess.Popen(command, stderr=errors, start_new_session=True)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stalled_pids(note):
    """The point's, its supervisor's and its child's."""
    wait_until(Path(note).exists)
    return [int(pid) for pid in Path(note).read_text().split()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
