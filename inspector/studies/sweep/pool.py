"""This machine's servers, one for each point that runs at a time, and handing tasks to them.

They are started with `subprocess`, which works in a daemonic Dask worker where `multiprocessing`
does not. Each lasts as long as this process, and ends its point when its connection closes.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing import Pipe
from typing import Any

from inspector.emulation import emulating
from inspector.emulation.catalogue import GpuSpec
from inspector.results.errors import InspectorError
from inspector.results.sweep_table import ENVIRONMENT, LIBRARIES
from inspector.studies.sweep import gpus
from inspector.studies.sweep.isolation import end_session
from inspector.studies.sweep.tasks import Machine, Outcome, Task

_LOOK_SECONDS = 0.1

Unwanted = Callable[[], bool]


class UnwantedError(Exception):
    """The sweep no longer waits for the task."""


class _Server:
    def __init__(self, emulated: GpuSpec | None, writable: Sequence[str]) -> None:
        settings = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking whether there is a GPU spoils a fork
        }
        if emulated:
            settings = emulating(emulated, settings, writable=writable)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uPm", "inspector.studies.sweep.server", str(theirs.fileno())],
                env=settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it has to outlive a signal to our group, to clean up
            )

    def ask(self, task: Task, libraries: list[str], unwanted: Unwanted) -> Any:
        try:
            self._connection.send((task, libraries))
            while not self._connection.poll(_LOOK_SECONDS):
                if unwanted():
                    raise UnwantedError
            return self._connection.recv()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        end_session(self._process.pid)
        self._process.terminate()
        self._connection.close()
        self._process.wait()


class Pool:
    def __init__(self, emulated: GpuSpec | None = None, writable: Sequence[str] = ()) -> None:
        self._emulated = emulated
        self._new_server = functools.partial(_Server, emulated, writable)
        self._idle: queue.LifoQueue[_Server] = queue.LifoQueue()
        self._lock = threading.Lock()
        self._machine: Machine | None = None
        self._preloads = True

    def perform(self, task: Task, unwanted: Unwanted) -> Outcome:
        """Whatever happens to the task is in the outcome. Several threads may call this."""

        def pause() -> None:
            time.sleep(_LOOK_SECONDS)
            if unwanted():
                raise UnwantedError

        assert task.source
        machine = self.machine(unwanted)
        usable = gpus.usable(machine.gpus, task.options.device, machine.host)
        is_shared = not self._emulated  # an emulated GPU is its process's own
        claim = (
            gpus.claimed(usable, pause) if is_shared else contextlib.nullcontext(machine.gpus[0])
        )
        with claim as gpu:
            outcome = self._run(dataclasses.replace(task, gpu=gpu), unwanted)
        facts = machine.facts | {"options": task.options.summary(), "gpu_name": gpu and gpu.name}
        unused = set(LIBRARIES) - task.source.libraries
        outcome.environment = {name: facts.get(name) for name in ENVIRONMENT if name not in unused}
        outcome.host, outcome.gpus = machine.host, len(usable) if is_shared else 0
        return outcome

    def machine(self, unwanted: Unwanted) -> Machine:
        if not hasattr(os, "fork"):
            raise InspectorError(
                "A sweep forks its points, which Windows cannot do. Run it under WSL, or on Linux "
                "workers with --dask."
            )
        with self._lock:
            if self._machine is None:
                outcome = self._run(Task("describe"), unwanted)
                if outcome.error:
                    raise InspectorError(
                        f"No point can run. {outcome.error} Check that `inspector run` works."
                    )
                self._machine = outcome.value
            return self._machine

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def _run(self, task: Task, unwanted: Unwanted) -> Outcome:
        # The loss of a server is seldom the task's doing, so it gets a second, new one.
        for is_second_try in (False, True):
            with contextlib.suppress(EOFError, ConnectionError):
                server = self._new_server() if is_second_try else self._take()
                libraries = sorted(task.source.libraries) if task.source and self._preloads else []
                outcome = server.ask(task, libraries, unwanted)
                if outcome is None:  # importing one of them started CUDA
                    self._preloads = False
                    server.close()
                    server = self._new_server()
                    outcome = server.ask(task, [], unwanted)
                self._idle.put(server)
                return outcome
        return Outcome("error", "The process that imports torch for it died twice.")

    def _take(self) -> _Server:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return self._new_server()


POOL = Pool()
# A process can change neither its GPU nor its sandbox.
_POOLS: dict[tuple[GpuSpec | None, tuple[str, ...]], Pool] = {(None, ()): POOL}


def perform(task: Task, unwanted: Unwanted) -> Outcome:
    key = task.options.emulated, task.options.writable
    return _POOLS.setdefault(key, Pool(*key)).perform(task, unwanted)


def run_here(tasks: Sequence[Task], jobs: int) -> Generator[tuple[int, Outcome], None, None]:
    """Each task's index and outcome, as they finish. Closing it ends those that are running."""
    stop, threads = threading.Event(), ThreadPoolExecutor(jobs)
    try:
        placed = (dataclasses.replace(task, directory=os.getcwd(), jobs=jobs) for task in tasks)
        indices = {threads.submit(perform, task, stop.is_set): i for i, task in enumerate(placed)}
        for future in as_completed(indices):
            yield indices.pop(future), future.result()
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)


@atexit.register
def _close_pools() -> None:
    for pool in _POOLS.values():
        pool.close()
