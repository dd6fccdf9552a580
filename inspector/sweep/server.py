"""A process that imports torch once, and forks a process for each task that it is sent.

It computes nothing itself: neither CUDA nor torch's threads work in the fork of a process that has
used them.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterable
from multiprocessing.connection import Connection

import torch

from inspector.sweep.actions import act
from inspector.sweep.isolation import isolated
from inspector.sweep.tasks import Outcome, Task

# Importing transformers itself is lazy, and saves little.
_SLOW_PARTS = {"transformers": ("modeling_utils", "generation.utils", "models.auto.modeling_auto")}


def serve(caller: Connection) -> None:
    """Answers a task with its outcome, and libraries to import with whether it can still fork."""
    while True:
        message = caller.recv()
        caller.send(_run(message, caller) if isinstance(message, Task) else _preload(message))


def _preload(libraries: Iterable[str]) -> bool:
    for library in libraries:
        with contextlib.suppress(Exception):  # the point that needs it will say what is wrong
            importlib.import_module(library)
            for part in _SLOW_PARTS.get(library, ()):
                importlib.import_module(f"{library}.{part}")
    return not torch.cuda.is_initialized()


def _run(task: Task, caller: Connection) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="inspector-", ignore_cleanup_errors=True) as scratch:
        folder = os.path.realpath(scratch)
        if task.source and task.directory:
            folder = task.source.folder
        elif task.source:
            task.source.unpack(folder)
        return isolated(lambda: act(task, folder), task.options, caller)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that its point is ended too
    with contextlib.suppress(EOFError, ConnectionError, SystemExit):  # the caller has gone
        serve(Connection(int(sys.argv[1])))
    os._exit(0)  # unloading torch takes a second
