"""The runner: clean processes, turns, sandboxes, and leaving nothing behind."""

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


def test_a_slow_import_is_done_once_unless_the_job_has_configured_it():
    def was_there(**variables):
        return run_task(task("import_module", "sympy.crypto", variables)).result()

    assert [was_there(HF_HOME="elsewhere"), was_there(), was_there()] == [False, False, True]


def test_what_a_task_leaves_in_a_buffer_or_to_atexit_is_written(tmp_path):
    run_task(task("keep_a_log", tmp_path / "log", uses_terminal=True)).result()
    assert (tmp_path / "log").read_text() == "begun and ended"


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
