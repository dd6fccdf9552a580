"""Watching scripts as users do, in a process of their own."""

import functools
import multiprocessing
import os
import signal
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import inspector
from inspector import cli
from inspector.emulation import emulated_gpu
from inspector.sandbox import real_path
from tests.support.paths import ROOT

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8)).to(device)
optimizer = torch.optim.Adam(model.parameters())

def train(rows=32):
    loss = model(torch.randn(rows, 64, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss

"""


class Watched(NamedTuple):
    status: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def run(self):
        assert (self.folder / "out").exists(), self.stderr
        return inspector.load(self.folder / "out" / "run.json")

    def line(self, words):
        """As a run names the one line of the script that has these words."""
        script = self.folder / "train.py"
        lines = script.read_text().splitlines()
        (number,) = (number for number, text in enumerate(lines, 1) if words in text)
        return f"{real_path(script)}:{number}"  # the tests may be running in a mirror


@functools.cache
def _server():
    """Its children have torch already, which saves seconds each. `watch --gpu` needs a new one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "inspector.engines.observe.session", "torch._dynamo"])
    return context


def _command(folder, arguments, variables):
    os.chdir(folder)
    os.environ.update(variables, COLUMNS="160")
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be running under nohup
    multiprocessing.set_start_method(None, force=True)
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        os.dup2(os.open(f".{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = ["inspector", "watch", *arguments]
    cli.main()


def command(folder, *arguments, looks_ahead=False):
    """The tests are of the first steps also on an emulated GPU, where the default looks ahead."""
    if emulated_gpu() and "--steps" not in arguments and not looks_ahead:
        arguments = "--steps", 3, *arguments
    # A stage is a new process, and its script may import from `tests` too.
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    given = folder, list(map(str, arguments)), os.environ | {"PYTHONPATH": paths}
    process = _server().Process(target=_command, args=given)
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    streams = (folder.joinpath(f".{name}").read_text() for name in ("stdout", "stderr"))
    return Watched(process.exitcode, *streams, folder)


def watch(folder, source, *options, prelude=PRELUDE, arguments=()):
    (folder / "train.py").write_text(prelude + textwrap.dedent(source))
    return command(folder, "--out", "out", *options, "train.py", *arguments)
