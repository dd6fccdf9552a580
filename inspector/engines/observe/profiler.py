"""Starting and stopping torch's profiler, without its chatter."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator

import torch

from inspector.engines.observe.annotations import RangeAnnotations
from inspector.results.errors import InspectorError
from inspector.results.files import without_stderr
from inspector.torch_compat.allocator import profiler_is_running
from inspector.torch_compat.profiler import Entered, Memory, read_trace, start_trace, stop_trace

Piece = list[Entered | Memory | None]
TAKEN_OVER = (
    "A torch profiler was used inside the block, and took over the one that tracking needs. "
    "Profile in a step of its own."
)
_PROBE_BYTES = 512


class Profiler:
    """Gives its trace in pieces, each from a `start` to a `stop`."""

    def __init__(self, annotations: RangeAnnotations) -> None:
        self._annotations = annotations
        self._has_started = self.is_running = False
        self._events: Iterator[Entered | Memory | None] = iter(())
        self._probed: torch.device | None = None

    def start(self, with_ranges: bool = True) -> None:
        older = None if self._has_started else torch.empty(1, device="cpu")
        _RUNNING.add(self)
        self._has_started = self.is_running = True
        with without_stderr():  # Kineto logs from C++, and its setting cannot be put back
            start_trace(with_ranges)
            del older  # torch warns at the first free of an older block, then at each 1,000th

    def stop(self) -> None:
        """Stop tracing. Reading the trace takes long, and is left to `piece`."""
        _RUNNING.discard(self)
        was_running, self.is_running = self.is_running, False
        self._annotations.pause()
        if was_running and profiler_is_running():
            with without_stderr():
                self._events = read_trace(stop_trace(), RangeAnnotations.FIRST_RANGE)

    def piece(self) -> Piece:
        """Stop, and return the events since `start`."""
        self.stop()
        return list(self._events)

    def probe(self, device: torch.device) -> None:
        """Make a test allocation, unless a GPU is in use and could then reserve more."""
        if device.type == "cpu" or not torch.cuda.memory_allocated(device):
            self._probed = device
            torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device)

    def checked_piece(self) -> Piece:
        """The `piece` of a tracked block, which begins after the probe."""
        events, first = self.piece(), RangeAnnotations.FIRST_RANGE
        starts = (at for at, e in enumerate(events) if isinstance(e, Entered) and e.name == first)
        if (start := next(starts, None)) is None:
            raise InspectorError(TAKEN_OVER)
        probed, self._probed = self._probed, None
        seen = {e.device for e in events[:start] if isinstance(e, Memory) and e.nbytes > 0}
        if probed and probed not in seen:
            raise InspectorError(
                f"The allocator of {probed} did not report a test allocation, so nothing was "
                "tracked. Use torch's own allocator, and unset PYTORCH_NO_CUDA_MEMORY_CACHING."
            )
        return events[start:]


_RUNNING: weakref.WeakSet[Profiler] = weakref.WeakSet()


def _stop_in_child() -> None:
    """Stop the trace that a loader's worker inherits, or it would grow as long as that lives."""
    for trace in list(_RUNNING):
        trace.stop()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_in_child)
