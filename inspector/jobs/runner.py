"""The one way to run a job in a clean process, here and now or beside others."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any

from inspector.emulation import emulated_gpu
from inspector.jobs.host import cores, free_host_bytes
from inspector.jobs.isolation import end_session
from inspector.jobs.job import Job
from inspector.jobs.server import CANNOT_FORK
from inspector.jobs.tasks import Outcome, Task, perform

CAN_FORK = hasattr(os, "fork")
LOOK_SECONDS = 0.1
_TRIES = 3  # the loss of a server is seldom the task's doing
_MIN_TASK_BYTES = 2**30  # of host memory, until a task has shown more
# What a library's target will import. Importing transformers itself is lazy, and saves little.
_IMPORTS_OF = {
    "hf": ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"],
    "timm": ["timm"],
    "torchvision": ["torchvision"],
}

Unwanted = Callable[[], bool]


class UnwantedError(Exception):
    """Nobody waits for the task any more."""


class Runner:
    """Runs one command's tasks, so many at a time. Leaving its block ends those that remain.

    By default, jobs on an emulated GPU use all cores, as far as the host's memory allows. Others
    take turns, because they share a GPU or their times are real.
    """

    def __init__(self, job: Job, workers: int | None = None) -> None:
        is_emulated = bool(job.gpu or emulated_gpu()) and (job.device or "").startswith("cuda")
        self.workers = workers or (cores() if is_emulated else 1)
        self._room = None if workers else free_host_bytes()
        self._task_bytes, self._running = _MIN_TASK_BYTES, 0
        self._turns, self._stop = threading.Condition(), threading.Event()
        self._pools: list[ThreadPoolExecutor] = []

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)

    def threads(self, count: int) -> ThreadPoolExecutor:
        """Threads for functions that call `run` side by side. They end with the runner."""
        self._pools.append(pool := ThreadPoolExecutor(count))
        return pool

    def is_stopped(self) -> bool:
        return self._stop.is_set()

    def run(self, task: Task) -> Outcome:
        """Wait for a turn, and then for the outcome. Any thread may call this."""
        with self._turn():
            outcome = run_task(dataclasses.replace(task, neighbours=self.workers), self.is_stopped)
            self._task_bytes = max(self._task_bytes, outcome.host_bytes)
        return outcome

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._turns:
            self._turns.wait_for(self._has_room)
            self._running += 1
        try:
            yield
        finally:
            with self._turns:
                self._running -= 1
                self._turns.notify_all()

    def _has_room(self) -> bool:
        most = self.workers if self._room is None else self._room // self._task_bytes
        return self._running < max(min(self.workers, most), 1)


def run_task(task: Task, unwanted: Unwanted = lambda: False) -> Outcome:
    """Run a task at once, in a new process. Whatever happens to it is in the outcome."""
    if unwanted():
        raise UnwantedError
    if not CAN_FORK:
        return _spawned(task)
    job = task.job
    # A process can change neither its GPU nor its sandbox.
    kind = job.gpu, job.gpu_memory, job.makes_up_values, job.writable
    return _SERVERS.setdefault(kind, _Server()).run(task, unwanted)


def _spawned(task: Task) -> Outcome:
    """Run a task where there is no fork. The imports are repeated, and it has no limits."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(perform, task, os.getcwd()).result()
        except BrokenExecutor:
            return Outcome("error", "Its process ended before it had a result.")


class _Server:
    """The caller's side of a `server`, which starts with the first task and lasts as long as we do.

    It is started with `subprocess`, which works in a daemonic Dask worker where `multiprocessing`
    does not. It imports whatever earlier tasks had to, so that later ones need not.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._imported: dict[str, None] | None = {}  # None once one of them has started CUDA

    def run(self, task: Task, unwanted: Unwanted) -> Outcome:
        for _ in range(_TRIES):
            with contextlib.suppress(EOFError, ConnectionError), self._send(task) as connection:
                answer = _receive(connection, unwanted)
                if isinstance(answer, int):
                    return self._outcome(connection, answer, unwanted)
                if answer != CANNOT_FORK:
                    return answer
                self._imported = None
            time.sleep(LOOK_SECONDS)  # for a server that is ending, so that it is started anew
        return Outcome("error", "The process that imports torch for it keeps dying.")

    def _send(self, task: Task) -> Connection:
        ours, theirs = Pipe()
        with self._lock, theirs:
            if self._process is None or self._process.poll() is not None:
                self._start()
            known = _IMPORTS_OF.get(task.job.target.partition(":")[0], [])
            modules = [] if self._imported is None else [*known, *self._imported]
            terminal = [0, 1, 2] if task.uses_terminal else []
            socket.send_fds(self._requests, [b"."], [theirs.fileno(), *terminal])
        ours.send((task, modules))
        return ours

    def _outcome(self, connection: Connection, supervisor: int, unwanted: Unwanted) -> Outcome:
        try:
            outcome = _receive(connection, unwanted)
        except BaseException:
            end_session(supervisor)
            raise
        with self._lock:
            if self._imported is not None:
                self._imported.update(dict.fromkeys(outcome.imported))
        return outcome

    def _start(self) -> None:
        settings = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking whether there is a GPU spoils a fork
        }
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uPm", "inspector.jobs.server", str(theirs.fileno())],
                env=settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a signal to our group must leave it time to clean up
            )

    def close(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()


def _receive(connection: Connection, unwanted: Unwanted) -> Any:
    while not connection.poll(LOOK_SECONDS):
        if unwanted():
            raise UnwantedError
    return connection.recv()


_SERVERS: dict[tuple[Any, ...], _Server] = {}


@atexit.register
def _close_servers() -> None:
    for server in _SERVERS.values():
        server.close()
