"""Running a function in a forked process, under limits, and leaving nothing of it behind."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, Any

import psutil

from inspector.jobs.process import exit_at_once
from inspector.jobs.tasks import Limits, Outcome
from inspector.results.sizes import format_size

_LOOK_SECONDS = 0.05
_OUTPUT_BYTES = 2**16
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def isolated(
    function: Callable[[], Outcome], limits: Limits, caller: Connection, terminal: list[int]
) -> Outcome:
    """Call a function in a fork of this process, which has to lead its session.

    `terminal` has the descriptors for its stdin, stdout and stderr, or is empty to keep its output.
    Raises EOFError if the caller hangs up.
    """
    import resource

    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    output = bytearray()
    with (
        tempfile.TemporaryFile() as answer,
        open(reading, "rb", buffering=0) as printed,
        open(writing, "wb"),
    ):
        process = multiprocessing.get_context("fork").Process(
            target=_child,
            args=(function, answer, terminal or [0, writing, writing], bool(terminal), caller),
        )

        def collect() -> None:
            output[:] = (output + (printed.read(_OUTPUT_BYTES) or b""))[-_OUTPUT_BYTES:]

        started, base, outcome = time.monotonic(), psutil.Process().memory_info().rss, None
        try:
            process.start()
            while outcome is None and process.is_alive():
                if caller in wait([caller, reading, process.sentinel], _LOOK_SECONDS):
                    raise EOFError
                collect()
                outcome = _past_a_limit(process.pid, time.monotonic() - started, base, limits)
        finally:
            end_session(os.getpid())
        process.join()
        collect()
        answer.seek(0)
        if outcome is None:
            content = answer.read() if process.exitcode == 0 else None
            outcome = pickle.loads(content) if content else _died(process.exitcode or 0)
    outcome.seconds, outcome.output = round(time.monotonic() - started, 3), bytes(output)
    outcome.host_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * _MAXRSS_UNIT
    return outcome


def end_session(leader: int) -> None:
    """Kills what the leader started: its descendants, and the orphans that are in its session."""
    doomed = []
    with contextlib.suppress(psutil.NoSuchProcess):
        doomed += psutil.Process(leader).children(recursive=True)
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != leader and os.getsid(pid) == leader:
                doomed.append(psutil.Process(pid))
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _child(
    function: Callable[[], Outcome],
    answer: IO[bytes],
    streams: list[int],
    is_attended: bool,
    caller: Connection,
) -> None:
    caller.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgid(0, 0)  # a signal to its group must not reach its supervisor
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.stdin = os.fdopen(0, closefd=False)  # multiprocessing has closed it
    faulthandler.enable()
    with contextlib.suppress(OSError):  # when memory runs out, Linux should kill this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    ours = set(sys.modules)
    pickle.dump(function(), answer)
    answer.flush()
    users = [m for name, m in list(sys.modules.items()) if name not in ours and _is_users(name, m)]
    # A handler that hangs would go unnoticed, unless the user is watching.
    exit_at_once(runs_handlers=is_attended, modules=users)


def _is_users(name: str, module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    is_other = name.partition(".")[0] in (*sys.stdlib_module_names, "inspector")
    return isinstance(file, str) and "-packages" not in file and not is_other


def _past_a_limit(pid: Any, seconds: float, base: int, limits: Limits) -> Outcome | None:
    if limits.seconds and seconds > limits.seconds:
        return Outcome(
            "timeout",
            f"It did not finish in {limits.seconds:g} s. Raise --timeout, or use --no-timing.",
        )
    if limits.host_bytes and _resident_bytes(pid) - base > limits.host_bytes:
        return Outcome(
            "oom", f"It took more than {format_size(limits.host_bytes)} of memory. Raise --memory."
        )
    return None


def _resident_bytes(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        total = process.memory_info().rss
        for child in process.children(recursive=True):
            total += child.memory_full_info().uss  # a fork shares most of its pages
    return total


def _died(code: int) -> Outcome:
    if code == -signal.SIGKILL:
        return Outcome(
            "oom",
            "Its process was killed by SIGKILL, which is how the system ends one when memory runs "
            "out. Use a smaller size, or in a sweep fewer --jobs or --meta.",
        )
    if code >= 0:
        return Outcome("error", f"Its process exited with status {code} before it had a result.")
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return Outcome("error", f"Its process was killed by {name} ({signal.strsignal(-code)}).")
