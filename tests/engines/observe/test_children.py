"""The process that trains is found below a script or a command, and may die in any way."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support import script_oracle
from tests.support.watching import PRELUDE, command, watch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("a_gpu_only_if_marked")]

WEIGHTS = 4 * (65 * 256 + 257 * 8)
PARENT = """
import os, sys, torch
torch.ones(4)
os.system(f"{sys.executable} child.py")
print("the parent goes on")
"""


def test_a_scripts_child_is_watched_and_ends_it(tmp_path):
    (tmp_path / "child.py").write_text(PRELUDE + "while True: train()")
    done = watch(tmp_path, PARENT, prelude="")
    assert done.status == 0 and "goes on" not in done.stdout
    assert "child.py on cpu: stopped after 3" in done.stdout
    assert done.run.at_peak["optimizer_state"] >= 2 * WEIGHTS == 2 * done.run.at_peak["parameter"]


def test_a_failure_in_the_background_with_its_output_in_a_log(tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + "train()\nraise KeyError('labels')")
    (tmp_path / "run.sh").write_text(f"nohup {sys.executable} train.py > log 2>&1 &\n")
    done = command(tmp_path, "--out", "out", "run.sh")
    assert (done.status, len(done.run.steps)) == (1, 1)
    assert "KeyError: 'labels'" in done.run.notices[0]


def test_an_exit_that_hides_a_lack_of_memory(tmp_path):
    source = "import sys\ntry: torch.empty(2**46)\nexcept RuntimeError: sys.exit(3)"
    (tmp_path / "train.py").write_text(PRELUDE + source)
    done = command(tmp_path, "--out", "out", f"{sys.executable} train.py | cat")
    assert done.status == 1 and done.run.out_of_memory["requested_bytes"] == 4 * 2**46


def test_a_signal_wakes_a_played_rank(tmp_path):
    source = """
    import os, threading, time
    train()
    threading.Timer(0.05, os.kill, (os.getpid(), 15)).start()
    time.sleep(3000)
    """
    assert watch(tmp_path, source, "--ranks", 2).status == -signal.SIGTERM


def test_a_childs_failure_before_any_tensor_has_no_table(tmp_path):
    (tmp_path / "child.py").write_text("import not_installed")
    done = watch(
        tmp_path, PARENT.replace('child.py")', 'child.py 2> log") and exit(3)'), prelude=""
    )
    assert (done.status, done.stdout) == (3, "")
    assert "child.py has failed with ModuleNotFoundError" in done.stderr


def test_a_failure_before_any_tensor_has_no_table(tmp_path):
    done = watch(tmp_path, "import torch\ntorch.ones(4)\nopen('data.json')", prelude="")
    assert (done.status, done.stdout) == (1, "") and "FileNotFoundError" in done.stderr


@pytest.mark.parametrize(
    ("death", "status", "words"),
    [
        ("ctypes.string_at(0)", -signal.SIGSEGV, "crashed with SIGSEGV"),
        ("os.abort()", -signal.SIGABRT, "crashed with SIGABRT at {line}"),
        ("os.kill(os.getpid(), signal.SIGHUP); time.sleep(100)", -signal.SIGHUP, "interrupted"),
        ("os._exit(7)", 7, "failed after 2"),
    ],
)
def test_a_sudden_end_keeps_the_detail(death, status, words, tmp_path):
    source = (
        f"import ctypes, os, signal, time\ntrain()\ntrain()\ntorch.ones(2**20)\n{death}  # dies"
    )
    done = watch(tmp_path, source)
    assert (done.status, len(done.run.steps)) == (status, 2)
    assert words.format(line=done.line("# dies")) in done.stdout + "".join(done.run.notices)
    assert done.run.peak_bytes > 4 * 2**20 and done.run.at_peak["parameter"] == WEIGHTS


@pytest.mark.parametrize("line", [["train.py"], ["sh", "-c", f"{sys.executable} train.py; true"]])
def test_sigkill_leaves_the_sizes(line, tmp_path):
    steps = PRELUDE + "import os\ntrain()\ntrain(4096)\n"
    (tmp_path / "whole.py").write_text(steps)
    (tmp_path / "train.py").write_text(steps + "os.kill(os.getpid(), 9)")
    words = [sys.executable, "-m", "inspector", "watch", "--json", *line]
    variables = script_oracle.environment(None)
    done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
    run, truth = json.loads(done.stdout), script_oracle.measure("whole.py", cwd=tmp_path)
    assert done.returncode == (-signal.SIGKILL if len(line) == 1 else 1)
    assert (len(run["steps"]), run["peak_bytes"]) == (2, truth.peak_bytes)
    assert "killed without warning" in run["notices"][0]
