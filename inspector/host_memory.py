"""Handing freed memory back to the operating system, which glibc does not do by itself."""

from __future__ import annotations

import ctypes
import functools
import platform
import time
from collections.abc import Callable

import psutil

_SLACK_BYTES = 32 * 2**20
_CHECK_SECONDS = 0.005


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if platform.system() == "Linux" else None


def can_trim() -> bool:
    return _malloc_trim() is not None


def trim() -> None:
    if malloc_trim := _malloc_trim():
        malloc_trim(0)


class Trimmer:
    """Keeps the process from growing with every layer of a forward that keeps nothing.

    Small objects that last, such as autograd nodes, land in the holes that large tensors leave.
    The next large tensor then no longer fits there, and the heap grows.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._floor = self._process.memory_info().rss
        self._checked = time.monotonic()

    def check(self) -> None:
        if time.monotonic() - self._checked < _CHECK_SECONDS:
            return
        if self._process.memory_info().rss > self._floor + _SLACK_BYTES:
            trim()
            self._floor = self._process.memory_info().rss
        self._checked = time.monotonic()
