"""Sweeps on a real scheduler and two worker processes."""

import json
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import psutil
import pytest

import inspector
from inspector.results.sweep_table import read_results
from inspector.studies.sweep import cluster as on_cluster
from inspector.studies.sweep.sources import find_source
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


@pytest.fixture
def client(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("workers")),
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.run(os.chdir, str(tmp_path_factory.mktemp("elsewhere")))
        yield client


def test_a_cluster_needs_no_shared_disk_and_can_lose_a_worker(client, run, monkeypatch):
    """One test, because each new worker has to import torch."""
    is_daemon = client.run(lambda: __import__("multiprocessing").current_process().daemon)
    assert list(is_daemon.values()) == [True, True]
    note = Path("pids").absolute()
    grid = f"batch = [1, 2, 3, 4, 5]\nnote = '{note}'"
    arguments = [*write_sweep(["nets.py:stalls"], grid), "--dask", client.scheduler.address]

    # The caller is killed: the worker ends the point that nobody waits for.
    caller = start_sweep(arguments)
    try:
        point, _, child = stalled_pids(note)
    finally:
        caller.kill()
        caller.wait()
    wait_until(lambda: is_gone(point) and is_gone(child))
    note.unlink()

    def kill_the_stalled_worker():
        pids = stalled_pids(note)
        os.kill(psutil.Process(pids[1]).parent().ppid(), signal.SIGKILL)
        return pids

    def read_and_remove(*where):
        source = find_source(*where)
        shutil.rmtree("study")
        return source

    with monkeypatch.context() as patch, ThreadPoolExecutor() as threads:
        patch.setattr("inspector.studies.sweep.driver.find_source", read_and_remove)
        killing = threads.submit(kill_the_stalled_worker)
        status, said, errors = run(*arguments, command="sweep")
    assert status == 0 and "5 ok" in said, errors
    wait_until(lambda: all(map(is_gone, killing.result())))
    results = read_results("out.csv")
    assert sorted((r.values["batch"], r.held_bytes) for r in results) == [
        (batch, held(batch)) for batch in range(1, 6)
    ]
    assert inspector.load(results[0].profile).held_bytes == held(results[0].values["batch"])

    def age_torch():
        from inspector.studies.sweep.machine import MACHINES

        for machine in MACHINES.values():
            machine.facts["torch"] = "2.0.0"

    client.run(age_torch)
    write_sweep(["nets.py:stalls"], grid.replace("5]", "5, 6, 7, 8, 9]"))
    status, _, errors = run(*arguments, command="sweep")
    assert status == 1 and "(tcp://127.0.0.1:" in errors and "has '2.0.0'" in errors
    assert "2.0.0" not in {row["torch"] for row in rows_of()}


def test_the_files_that_a_target_needs_are_found(run):
    write_sweep([])
    Path("study/unused.py").touch()
    Path("study/tiny").mkdir()
    Path("study/tiny/config.json").write_text(json.dumps({}))
    Path("study/tiny/model.safetensors").touch()
    home, needed = Path("study").absolute(), {"nets.py", "layers/widths.py", "sizes_of_mine.py"}
    for target, files, there in (
        ("../study/nets.py:build", needed, "/copy/nets.py:build"),
        ("nets:build", needed, "nets:build"),
        ("mine:build", {"mine.py", "neighbour.py"}, "mine:build"),  # in the working directory
        ("hf:tiny", {"tiny/config.json"}, "hf:/copy/tiny"),
        ("hf:owner/name", set(), "hf:owner/name"),
    ):
        source = find_source(target, home)
        assert (set(source.files), source.target("/copy")) == (files, there)


def test_no_scheduler_and_no_dask_are_one_line_each(run, monkeypatch):
    monkeypatch.setattr(on_cluster, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        arguments = [*write_sweep(["nets.py:build"]), "--dask", address]
        status, _, errors = run(*arguments, command="sweep")
    assert status == 1 and errors.startswith(f"error: Cannot reach a Dask scheduler at {address}")
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, on_cluster.__name__)
    assert "pip install distributed" in run(*arguments, command="sweep")[2]
