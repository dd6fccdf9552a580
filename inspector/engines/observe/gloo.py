"""Letting each of gloo's collectives finish before the step goes on.

Its threads hold the tensors a moment longer than the caller does. The profiler does not see a free
on such a thread, and the block would count as alive for good.
"""

from __future__ import annotations

import contextlib
import datetime
import time
from pathlib import Path
from typing import Any

from inspector.torch_compat import distributed

_WORKER = "pt_gloo_runloop"
# A rank may start collectives in an order that only works if it does not wait for them.
_MAX_SECONDS = 5
_POLL_SECONDS = 0.0001


def finish(call: distributed.Collective, result: Any) -> None:
    """Wait for a collective. Its `result` keeps the tensors while the threads let go of them."""
    if call.kind in ("send", "receive", "barrier") or not call.is_on_gloo:
        return
    # The caller's own wait raises an error again. Asking `is_completed` would keep the GIL, which
    # gloo's thread may need while it has the work's lock.
    with contextlib.suppress(RuntimeError):
        distributed.work_in(result).wait(datetime.timedelta(seconds=_MAX_SECONDS))
    deadline = time.monotonic() + _MAX_SECONDS
    while not _workers_are_idle() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _workers_are_idle() -> bool:
    """Whether none of gloo's threads is running. Only Linux can say that one is."""
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            if f"({_WORKER}) R" in status.read_text():
                return False
    return True
