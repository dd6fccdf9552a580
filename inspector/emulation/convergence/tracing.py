"""Seeing the lines that one running frame comes to, as a debugger does."""

from __future__ import annotations

import ctypes
import inspect
import sys
import threading
from types import FrameType
from typing import Any, Protocol

from inspector.torch_compat.calls import never_compiled


class Follower(Protocol):
    def at_line(self, frame: FrameType, variables: dict[str, Any]) -> bool:
        """Whether to go on following."""

    def at_return(self) -> None: ...


class _Thread(threading.local):
    followers = 0
    before: Any = None  # a debugger's trace function, which waits while there are followers


_THREAD = _Thread()


class FrameTracer:
    """It is kept as its frame's `f_trace`, and so tells one call of a function from the next."""

    def __init__(self, before: Any) -> None:
        self._before = before
        self.followers: dict[object, Follower] = {}
        self.notes: dict[object, Any] = {}  # whatever should last as long as the frame

    @classmethod
    def of(cls, frame: FrameType) -> FrameTracer:
        if not isinstance(tracer := frame.f_trace, cls):
            frame.f_trace = tracer = cls(tracer)
        return tracer

    def add(self, key: object, follower: Follower) -> None:
        self.followers[key] = follower
        if sys.gettrace() is not _ignore_call:  # Python also drops it after an error, as Ctrl-C
            _THREAD.followers, _THREAD.before = 0, sys.gettrace()
            sys.settrace(_ignore_call)
        _THREAD.followers += 1

    def _remove(self, key: object) -> None:
        del self.followers[key]
        _THREAD.followers -= 1
        if _THREAD.followers <= 0 and sys.gettrace() is _ignore_call:
            sys.settrace(_THREAD.before)

    @never_compiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> FrameTracer:
        if self._before and sys.gettrace() is not _ignore_call:
            self._before = self._before(frame, event, argument)
            return self
        variables = _variables_of(frame)
        for key, follower in list(self.followers.items()):
            if event == "return":
                self._remove(key)
                follower.at_return()
            elif event == "line" and not follower.at_line(frame, variables):
                self._remove(key)
        return self


@never_compiled
def _ignore_call(frame: FrameType, event: str, argument: Any) -> None:
    """No frame is traced unless its thread has a trace function."""


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """As `locals_of`, for a trace function.

    Before 3.13, Python writes its copy of the variables back when that function returns, unless
    this has been done already. An emptied copy would delete them all.
    """
    copy = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return copy
    found = dict(copy)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        if sys.getrefcount(copy) <= 3:  # or the program has it, from `locals()`
            copy.clear()
    return found
