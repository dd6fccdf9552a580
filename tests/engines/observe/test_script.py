"""The script runs as under Python, and ends in every way without losing the answer."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support import script_oracle
from tests.support.watching import PRELUDE, command, watch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("a_gpu_only_if_marked")]

LOOP = "for step in range(6):\n    train()\n    print('done', step)\nprint('the end')\n"
FACTS = """
import os, sys
print(sys.argv[1:], os.path.basename(sys.argv[0]), __name__, os.getcwd(), sys.path[0], __file__)
print(sys.modules["__main__"].__dict__ is globals(), __package__)
"""


def test_it_stops_after_three_whole_steps(tmp_path):
    done = watch(tmp_path, LOOP)
    assert done.status == 0 and done.stdout.startswith("done 0\ndone 1\ndone 2\n\n")
    assert "stopped after 3 optimizer steps" in done.stdout and done.stderr == ""
    assert done.run.steps["step"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(("steps", "rows"), [("1", 1), ("5", 5), ("9", 6), ("ALL", 6)])
def test_the_number_of_steps(steps, rows, tmp_path):
    done = watch(tmp_path, LOOP, "--steps", steps)
    assert (done.status, len(done.run.steps), "the end" in done.stdout) == (0, rows, rows == 6)


@pytest.mark.parametrize("form", [["tools/train.py"], ["-m", "tools.train"]])
def test_what_it_sees_is_what_python_shows(form, tmp_path):
    (tmp_path / "tools").mkdir()
    tensor = "if 'torch' in sys.modules: sys.modules['torch'].ones(1)"  # spares Python the import
    (tmp_path / "tools" / "train.py").write_text(FACTS + tensor)
    arguments = [*form, "--steps", "7", "--", "-m", "two words"]
    plain = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    done = command(tmp_path, *arguments)
    assert done.status == 0 and done.stdout.startswith(plain.stdout) and "two words" in plain.stdout


def test_torch_is_not_imported_before_the_script_does(tmp_path):
    source = "import sys\nprint('torch' in sys.modules)\nimport torch\ntorch.ones(5)\n"
    (tmp_path / "train.py").write_text(source)
    words = [sys.executable, "-m", "inspector", "watch", "--json", "train.py"]
    variables = script_oracle.environment(None)
    done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.stderr.strip(), json.loads(done.stdout)["peak_bytes"]) == ("False", 20)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_workers(method, tmp_path):
    source = f"""
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 40
        def __getitem__(self, index):
            return torch.full((64,), float(index))

    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(
            Rows(), batch_size=8, num_workers=1, multiprocessing_context={method!r}
        )
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
            print(int(batch.sum()) // 64)
    """
    done = watch(tmp_path, source)
    assert (done.status, done.stdout.split()[:3], done.stderr) == (0, ["28", "92", "156"], "")


def test_out_is_where_the_command_began(tmp_path):
    done = watch(tmp_path, "import os\nos.mkdir('run')\nos.chdir('run')\ntrain()\n")
    assert len(done.run.steps) == 1 and (tmp_path / "out" / "steps.csv").exists()


def test_its_exception_keeps_its_traceback(tmp_path):
    done = watch(tmp_path, "train()\ntrain()\nmodel(torch.ones(3, 5))\n")
    assert done.status == 1 and len(done.run.steps) == 2
    assert done.stderr.startswith(
        f'Traceback (most recent call last):\n  File "{tmp_path}/train.py"'
    )
    assert "cannot be multiplied" in done.stderr and "/inspector/" not in done.stderr
    assert "The script raised RuntimeError" in done.run.notices[0]


@pytest.mark.parametrize(("code", "status"), [("0", 0), ("7", 7), ("'no data'", 1)])
def test_its_exit_status(code, status, tmp_path):
    done = watch(tmp_path, f"train()\nraise SystemExit({code})\n")
    assert (done.status, len(done.run.steps)) == (status, 1)
    assert ("no data" in done.stderr) == (status == 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("steps", [2, 6])
@pytest.mark.parametrize("then", ["time.sleep(100)", "while True: model(torch.ones(64))"])
def test_a_signal(number, steps, then, tmp_path):
    source = f"""
    import os, threading, time
    log = open("log.txt", "w")
    log.write("unflushed")
    for _ in range({steps}):
        train()
    threading.Timer(0.05, os.kill, (os.getpid(), {int(number)})).start()
    {then}
    """
    done = watch(tmp_path, source, "--steps", "all")
    assert (done.status, len(done.run.steps)) == (-number, steps)
    assert f"interrupted after {steps} optimizer steps" in done.stdout
    assert (tmp_path / "log.txt").read_text() == "unflushed"


def test_cleaning_up_runs_and_except_exception_does_not(tmp_path):
    source = """
    try:
        while True:
            try:
                train()
            except Exception:
                print("caught")
    finally:
        print("cleaned up")
    """
    done = watch(tmp_path, source)
    assert done.status == 0 and done.stdout.startswith("cleaned up\n")


@pytest.mark.parametrize(
    "source",
    [
        "while True:\n    try: train()\n    except: pass\n",
        "from threading import *\nThread(target=Event().wait).start()\nwhile True: train()\n",
    ],
)
def test_a_script_that_would_never_end(source, tmp_path):
    done = watch(tmp_path, source)
    assert (done.status, len(done.run.steps)) == (0, 3)


def test_its_own_profiler_comes_first(tmp_path):
    source = """
    train()
    with torch.profiler.profile() as profile:
        train()
    print(any(event.name == "aten::addmm" for event in profile.events()))
    """
    done = watch(tmp_path, source)
    assert done.status == 0 and done.stdout.startswith("True\n")
    assert done.run.steps["peak_bytes"].isna().tolist() == [False, True]
    assert "profiler in step 2" in done.run.notices[0]


def test_its_own_ranges_may_span_steps(tmp_path):
    source = "with torch.profiler.record_function('all'):\n    for _ in range(6): train()\n"
    done = watch(tmp_path, source, "--steps", "all")
    assert (done.status, len(done.run.steps), done.run.notices) == (0, 6, [])


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        ("", ["trian.py"], "There is no script trian.py"),
        ("", ["torchrn", "train.py"], "There is no script or command torchrn"),
        ("", ["RANK=0"], "There is no command after RANK=0"),
        ("", ["--rank", "1", "train.py"], "Say how many"),
        ("", ["train.ipynb"], "nbconvert"),
        ("", ["-m", "nowhere"], "Cannot run the module 'nowhere'"),
        ("x = 1\nif x\n", ["train.py"], "train.py:2 has a syntax error"),
        ("print(1)", ["train.py"], "used no tensor"),
        ("import torch", ["train.py"], "used no tensor"),
        (PRELUDE, ["--steps", "0", "train.py"], "whole number from 1"),
        (PRELUDE, ["--gpu", "h1000", "train.py"], "h100"),
        (PRELUDE, ["--out", "train.py/out", "train.py"], "Cannot write in"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_gets_a_message(source, arguments, words, tmp_path):
    (tmp_path / "train.py").write_text(source)
    done = command(tmp_path, *arguments)
    assert done.status == 1 and words in done.stderr and "Traceback" not in done.stderr


def test_a_script_for_a_gpu_is_told_of_the_emulated_one(tmp_path):
    done = watch(tmp_path, "model.cuda()")
    assert done.status == 1 and "put --gpu NAME before the script" in done.stderr
