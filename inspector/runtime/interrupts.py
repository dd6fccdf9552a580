"""Ctrl-C, held back to a moment at which everything can be put back.

Python raises `KeyboardInterrupt` between any two instructions: in a `finally` that has yet to stop
the profiler, or in a weak reference's callback, which swallows it. Inside `deferred`, it is raised
only by `check`, in a call of someone else's code that takes long, or as the block ends.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")

_RETRY_SECONDS = 0.1
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CONTEXT_MANAGERS = (os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)


class _Handler:
    """Stands in for the handler of a signal, and calls it when that is safe."""

    def __init__(
        self,
        number: signal.Signals,
        original: Callable[[int, FrameType | None], Any],
        catchable: bool,
    ) -> None:
        self._number, self._original, self._catchable = number, original, catchable
        self._is_waiting = self._is_retry = self._is_closing = self._is_closed = False
        self._raised: BaseException | None = None
        self._seen_in: set[tuple[FrameType, int]] = set()  # with the instruction
        self._retries: threading.Thread | None = None
        self._stop = threading.Event()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_retry, self._is_retry = self._is_retry, False
        if is_retry and not self._is_waiting:
            return
        self._is_waiting = True
        stack = [each for each, _ in traceback.walk_stack(frame)] if frame else []
        delicate = next(filter(_is_delicate, stack), None)
        if delicate is None or self._is_closed:  # someone kept us, and has put us back
            self.deliver(frame)
        elif any(each.f_code is interruptible.__code__ for each in stack):
            self._catchable = False  # a finalizer could swallow it
            self.deliver(frame)
        elif is_retry and delicate is not frame and (delicate, delicate.f_lasti) in self._seen_in:
            self.deliver(frame)  # it is still in the same call, which could raise by itself too
        elif not self._is_closing:
            self._seen_in.add((delicate, delicate.f_lasti))
            if self._retries is None:
                self._retries = threading.Thread(target=self._retry, daemon=True)
                with contextlib.suppress(RuntimeError):  # no memory for a thread
                    self._retries.start()

    def _is_installed(self) -> bool:
        """Whether this is still the signal's handler. A tracked block may set its own."""
        return signal.getsignal(self._number) is self

    def _retry(self) -> None:
        while not self._stop.wait(_RETRY_SECONDS):
            if self._is_waiting and self._is_installed():
                self._is_retry = True
                if hasattr(signal, "pthread_kill"):  # this also ends a sleep or a wait
                    signal.pthread_kill(threading.main_thread().ident or 0, self._number)
                else:
                    _thread.interrupt_main(self._number)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self._is_waiting and not _holds:
            self._is_waiting = False
            self._seen_in.clear()
            try:
                self._original(self._number, frame)
            except BaseException as error:
                self._raised = None if self._catchable or self._is_closed else error
                raise
        if self._raised:
            raise self._raised

    def close(self) -> None:
        self._is_closing = True
        self._stop.set()
        if self._retries and self._retries.is_alive():
            self._retries.join()
        if self._is_installed():
            signal.signal(self._number, self._original)
        try:
            self._is_closed = True
            self.deliver()
        finally:
            self._raised = None  # its traceback holds us, and the step's tensors


def _is_delicate(frame: FrameType) -> bool:
    """Whether an exception at the wrong instruction could leave something changed."""
    code = frame.f_code
    return code.co_filename.startswith(_OURS) or (
        code.co_name in ("__enter__", "__exit__") and code.co_filename.startswith(_CONTEXT_MANAGERS)
    )


_active: dict[signal.Signals, _Handler] = {}
_holds: list[None] = []


@contextlib.contextmanager
def deferred(catchable: bool = False, number: signal.Signals = signal.SIGINT) -> Iterator[None]:
    """Hold a signal back. Unless `catchable`, one that the model swallows is raised again."""
    original = signal.getsignal(number)
    if number in _active or not callable(original) or not _on_main_thread():
        yield
        return
    handler = _Handler(number, original, catchable)
    signal.signal(number, handler)
    _active[number] = handler
    try:
        yield
    finally:
        del _active[number]
        handler.close()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Inside `deferred`, keep a signal waiting however long the block takes, to lose no work."""
    _holds.append(None)
    try:
        yield
    finally:
        _holds.pop()


def check() -> None:
    """Raise an interrupt that is waiting. Call it where any other error could be raised too."""
    if _active and _on_main_thread():
        for handler in _active.values():
            handler.deliver()


def checking(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """The function, with a `check` before each call."""

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        check()
        return function(*args, **kwargs)

    return checked


def interruptible(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call a function that only computes, and that may therefore be ended anywhere."""
    return function(*args, **kwargs)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
