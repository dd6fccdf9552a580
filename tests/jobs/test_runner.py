"""The runner: clean processes, turns, sandboxes, and leaving nothing behind."""

import gzip
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from inspector import InspectorError
from inspector.jobs import runner as running
from inspector.jobs.job import Job
from inspector.jobs.runner import Runner, run_task
from inspector.jobs.tasks import Task
from tests.support.sweeps import is_gone, stalled_pids, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its failures are Linux's")

EMULATED = Job(gpu="t4", device="cuda")


def task(name, *arguments, job=None, **fields):
    return Task(f"tests.support.tasks:{name}", job or Job(), arguments, **fields)


@pytest.mark.parametrize("can_fork", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_task_has_a_new_process(monkeypatch, can_fork):
    monkeypatch.setattr(running, "CAN_FORK", can_fork)
    counts, pids = zip(*(run_task(task("count_calls")).result() for _ in range(2)), strict=True)
    assert counts == (1, 1) and len({*pids, os.getpid()}) == 3


@pytest.mark.parametrize(
    ("job", "free_bytes", "at_once"),
    [(EMULATED, 2**40, 3), (EMULATED, 2**20, 1), (Job(device="cuda"), 2**40, 1), (Job(), 2**40, 1)],
)
def test_only_emulated_jobs_share_the_cores(tmp_path, monkeypatch, job, free_bytes, at_once):
    monkeypatch.setattr(running, "cores", lambda: 3)
    monkeypatch.setattr(running, "free_host_bytes", lambda: free_bytes)
    waits = Job(keywords={"patience": 60 if at_once > 1 else 0})
    with Runner(job) as runner:
        outcomes = runner.threads(3).map(runner.run, [task("meet", tmp_path, 3, job=waits)] * 3)
        assert max(each.result() for each in outcomes) == at_once


def test_leaving_a_runner_ends_its_tasks(tmp_path):
    with pytest.raises(KeyboardInterrupt), Runner(Job()) as runner:
        threads = runner.threads(2)
        for name in "ab":
            threads.submit(runner.run, task("stall", tmp_path / name))
        (pid,) = stalled_pids(tmp_path / "a")
        raise KeyboardInterrupt
    wait_until(lambda: is_gone(pid))
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_a_task_whose_server_and_supervisor_are_killed_runs_again(tmp_path):
    with Runner(Job()) as runner:
        runner.threads(1).submit(runner.run, task("stall", note := tmp_path / "pid"))
        (first,) = stalled_pids(note)
        note.unlink()
        supervisor, server, *_ = psutil.Process(first).parents()
        for process in (server, supervisor):
            process.send_signal(signal.SIGKILL)
        assert stalled_pids(note) != [first] and is_gone(first)


def target(folder, code):
    (folder / "theirs.py").write_text(code)
    return Job(f"{folder}/theirs.py:build")


@pytest.mark.slow
def test_a_library_is_imported_ahead_only_if_that_gives_the_same_one(tmp_path):
    def answers(name, first_lines):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        code = "was_there = 'timm' in sys.modules\nimport timm\n"
        code += "def build(): return was_there, getattr(timm, 'is_patched', False)"
        job = target(folder, f"import os, sys\n{first_lines}\n{code}")
        return [run_task(task("call_target", job=job)).result() for _ in range(2)]

    assert answers("plain", "") == [(False, False), (True, False)]
    assert answers("configured", "os.environ['ANY_CACHE'] = 'mine'") == [(False, False)] * 2
    (tmp_path / "timm.py").write_text("is_patched = True")
    assert answers("patched", f"sys.path.insert(0, {str(tmp_path)!r})") == [(False, True)] * 2


CACHING = """
import os, time
def build(path):
    if not os.path.exists(path):
        with open(path, "w") as file:
            time.sleep(0.5)
            file.write("tokens")
    return open(path).read()
"""


def test_a_factory_never_reads_what_another_is_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "cores", lambda: 3)
    tasks = [task("call_target", tmp_path / "cache", job=target(tmp_path, CACHING))] * 3
    with Runner(EMULATED) as runner:
        assert [each.result() for each in runner.threads(3).map(runner.run, tasks)] == [
            "tokens"
        ] * 3


LOGGING = """
import atexit, gzip
def build(folder):
    global packed
    log, packed = open(folder / "log", "w"), gzip.open(folder / "log.gz", "wt")
    log.write("begun")
    packed.write("packed")
    atexit.register(log.write, " and ended")
"""


def test_what_a_factory_leaves_open_or_to_atexit_is_written(tmp_path):
    job = target(tmp_path, LOGGING)
    run_task(task("call_target", tmp_path, job=job, uses_terminal=True)).result()
    assert (tmp_path / "log").read_text() == "begun and ended"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"packed"


def test_output_is_kept_or_shown_and_an_exit_is_no_result(capfd):
    kept = run_task(task("shout"))
    assert kept.output.startswith(b"to stdout\nto stderr\n") and capfd.readouterr() == ("", "")
    shown = run_task(task("shout", uses_terminal=True))
    assert (shown.output, capfd.readouterr()) == (b"", ("to stdout\n", "to stderr\n"))
    with pytest.raises(InspectorError, match="tried to end the program"):
        shown.result()


@pytest.mark.slow
@pytest.mark.starts_emulation
@pytest.mark.parametrize(
    ("job", "gpu", "is_held_back"),
    [(Job(), None, False), (Job(ranks=2), None, True), (EMULATED, "Tesla T4", True)],
)
def test_made_up_values_stay_in_a_sandbox(tmp_path, monkeypatch, job, gpu, is_held_back):
    """This process has torch, so it enters no sandbox itself."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "_SERVERS", servers := {})
    Path("model.pt").write_text("trained")
    try:
        assert run_task(task("write_and_name_gpu", "model.pt", job=job)).result() == gpu
    finally:
        for server in servers.values():
            server.close()
    assert Path("model.pt").read_text() == ("trained" if is_held_back else "made up")
