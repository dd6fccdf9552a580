"""Handing freed memory back to the operating system, which glibc does not do by itself."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import platform
import time
from collections.abc import Callable, Iterator

import psutil

_SLACK_BYTES = 64 * 2**20
_CHECK_SECONDS = 0.001
_SAMPLES = 6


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
        self._samples: collections.deque[int] = collections.deque(maxlen=_SAMPLES)

    def check(self) -> None:
        """Trim between nodes if the heap stays grown. Trimming a spike would only slow the next."""
        if time.monotonic() - self._checked < _CHECK_SECONDS:
            return
        self._samples.append(self._process.memory_info().rss)
        if len(self._samples) == _SAMPLES and min(self._samples) > self._floor + _SLACK_BYTES:
            trim()
            self._floor = self._process.memory_info().rss
            self._samples.clear()
        self._checked = time.monotonic()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
