"""Getting a result out of a script that is ended by a signal, crashes, or calls `os._exit`."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from inspector.engines.observe.script import scripts_stack
from inspector.jobs.process import Signalled
from inspector.patching import Function, replace

ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")
_PATIENCE_SECONDS = 120  # a crash may have left a lock taken

_callbacks: list[object] = []  # C has only their addresses


def raise_on_signals() -> None:
    """Have SIGTERM and SIGHUP raise in this process, as Ctrl-C does."""
    process = os.getpid()

    def handler(number: int, frame: object) -> None:
        if os.getpid() == process:
            raise Signalled(number)
        _die(number)  # a pool ends its workers in this way

    for number in ENDING_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handler)


def on_sudden_end(conclude: Callable[[BaseException], object]) -> None:
    """Call back before this process crashes or leaves by `os._exit`, with that as an exception.

    A Python handler would run only after the faulting instruction, so this one is called from C.
    """
    if os.name != "posix":
        return
    process, libc = os.getpid(), ctypes.CDLL(None)
    numbers = [getattr(signal, name) for name in _CRASHES]

    def on_exit(original: Function, status: int) -> None:
        try:
            if os.getpid() == process and threading.current_thread() is threading.main_thread():
                conclude(SystemExit(status))
        finally:
            original(status)

    def on_crash(number: int) -> None:
        try:
            for each in numbers:
                libc.signal(each, None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
            if os.getpid() == process:
                libc.signal(signal.SIGALRM, None)
                signal.alarm(_PATIENCE_SECONDS)
                conclude(Signalled(number, scripts_stack()))
        finally:
            signal.raise_signal(number)

    replace(os, "_exit", on_exit)
    _callbacks.append(callback := ctypes.CFUNCTYPE(None, ctypes.c_int)(on_crash))
    for number in numbers:
        if signal.getsignal(number) == signal.SIG_DFL:
            libc.signal(number, callback)


def _die(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


class Witness:
    """A process that speaks if this one dies.

    The script itself then stays in the process that the user started, with its id and its signals.
    """

    def __init__(self) -> None:
        self._telling: int | None = None

    def start(self, speak: Callable[[], object]) -> None:
        if not hasattr(os, "fork"):
            return
        sys.stdout.flush()
        listening, telling = os.pipe()
        if not (pid := os.fork()):
            os.close(telling)
            _witness(listening, speak)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
        os.close(listening)
        self._telling = telling
        os.register_at_fork(after_in_child=lambda: self.dismiss(b""))

    def dismiss(self, word: bytes = b"done") -> None:
        telling, self._telling = self._telling, None
        if telling is not None:
            with contextlib.suppress(OSError):
                os.write(telling, word)
                os.close(telling)


def _witness(listening: int, speak: Callable[[], object]) -> NoReturn:
    try:
        if not os.fork():  # so that it is no child, for which the script might wait
            for number in (signal.SIGINT, *ENDING_SIGNALS):
                signal.signal(number, signal.SIG_IGN)
            if not os.read(listening, 1):
                speak()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
