"""This machine's servers, one for each point that runs at a time, and handing tasks to them.

They are started with `subprocess`, which works in a daemonic Dask worker where `multiprocessing`
does not. Each lasts as long as this process, and ends its point when its connection closes.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

from inspector.errors import InspectorError
from inspector.sweep import gpus
from inspector.sweep.isolation import end_session
from inspector.sweep.results import ENVIRONMENT, LIBRARIES
from inspector.sweep.tasks import Machine, Outcome, Task

_LOOK_SECONDS = 0.1

Unwanted = Callable[[], bool]


class UnwantedError(Exception):
    """The sweep no longer waits for the task."""


class _Server:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking whether there is a GPU spoils a fork
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uPm", "inspector.sweep.server", str(theirs.fileno())],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it has to outlive a signal to our group, to clean up
            )

    def ask(self, message: Any, unwanted: Unwanted) -> Any:
        try:
            self._connection.send(message)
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
    def __init__(self) -> None:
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
        with gpus.claimed(usable, pause) as gpu:
            outcome = self._run(dataclasses.replace(task, gpu=gpu), unwanted)
        facts = machine.facts | {"options": task.options.summary(), "gpu_name": gpu and gpu.name}
        unused = set(LIBRARIES) - task.source.libraries
        outcome.environment = {name: facts.get(name) for name in ENVIRONMENT if name not in unused}
        outcome.host, outcome.gpus = machine.host, len(usable)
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
        for take in (self._take, _Server):
            with contextlib.suppress(EOFError, ConnectionError):
                server = take()
                libraries = sorted(task.source.libraries) if task.source and self._preloads else []
                if not server.ask(libraries, unwanted):  # importing one of them started CUDA
                    self._preloads = False
                    server.close()
                    server = _Server()
                    server.ask([], unwanted)
                outcome = server.ask(task, unwanted)
                self._idle.put(server)
                return outcome
        return Outcome("error", "The process that imports torch for it died twice.")

    def _take(self) -> _Server:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return _Server()


POOL = Pool()
atexit.register(POOL.close)
