"""A process that does the slow imports once, and forks for each task that it is sent.

It computes nothing itself: neither CUDA nor torch's threads work in the fork of a process that has
used them. A task comes on a connection of its own, so any number can run at a time.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterable
from multiprocessing.connection import Connection

from inspector.jobs.isolation import isolated
from inspector.jobs.process import prepare_process
from inspector.jobs.tasks import Outcome, Task, perform
from inspector.results.errors import InspectorError

CANNOT_FORK = "cannot fork"  # an answer: one of the imports has started CUDA
_MAX_DESCRIPTORS = 4  # a task's connection, and the caller's stdin, stdout and stderr


def serve(requests: socket.socket) -> None:
    """Answer each task with its supervisor's pid and then its outcome, until the caller goes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a supervisor
    gc.disable()  # while importing, it would walk the growing heap again and again
    is_prepared = False
    while descriptors := socket.recv_fds(requests, 1, _MAX_DESCRIPTORS)[1]:
        caller, terminal = Connection(descriptors[0]), descriptors[1:]
        with caller, contextlib.suppress(EOFError, ConnectionError):
            task, modules = caller.recv()
            try:
                if not is_prepared:
                    prepare_process(task.job)
            except InspectorError as error:
                caller.send(Outcome("error", str(error)))
                return
            is_prepared = True
            if not _import([task.function.partition(":")[0], *modules]) and modules:
                caller.send(CANNOT_FORK)
                return
            if os.fork() == 0:
                requests.close()
                _supervise(task, caller, terminal)
        for descriptor in terminal:
            os.close(descriptor)


def _import(modules: Iterable[str]) -> bool:
    """Import those that are new, and say whether this process can still fork."""
    if new := [name for name in modules if name not in sys.modules]:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may run a program
        for name in new:
            # The task that needs one will say what is wrong with it.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                importlib.import_module(name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        gc.freeze()  # a task's collections then neither walk the libraries nor copy their pages
    return not importlib.import_module("torch").cuda.is_initialized()


def _supervise(task: Task, caller: Connection, terminal: list[int]) -> None:
    try:
        os.setsid()
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that its task is ended too
        caller.send(os.getpid())
        with tempfile.TemporaryDirectory(prefix="inspector-", ignore_cleanup_errors=True) as folder:
            outcome = isolated(lambda: perform(task, folder), task.limits, caller, terminal)
        caller.send(outcome)
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # unloading torch takes a second
