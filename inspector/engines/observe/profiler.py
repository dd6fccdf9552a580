"""Starting and stopping torch's profiler, without its chatter."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator

import torch

from inspector.engines.observe.annotations import Labels, RangeAnnotations
from inspector.results.errors import InspectorError
from inspector.results.files import without_stderr
from inspector.torch_compat.allocator import profiler_is_running
from inspector.torch_compat.profiler import Entered, Memory, read_trace, start_trace, stop_trace

_PROBE_BYTES = 512


class Profiler:
    """Gives its trace in pieces, each from a `start` to a `stop`."""

    def __init__(self, notebook: RangeAnnotations) -> None:
        self._notebook = notebook
        self._has_started = self.is_running = False

    def start(self, with_ranges: bool = True) -> None:
        older = None if self._has_started else torch.empty(1, device="cpu")
        _RUNNING.add(self)
        self._has_started = self.is_running = True
        with without_stderr():  # Kineto logs from C++, and its setting cannot be put back
            start_trace(with_ranges)
            del older  # torch warns at the first free of an older block, then at each 1,000th

    def stop(self) -> Iterator[Entered | Memory | None]:
        _RUNNING.discard(self)
        was_running, self.is_running = self.is_running, False
        self._notebook.pause()
        if not (was_running and profiler_is_running()):
            return iter(())
        with without_stderr():
            result = stop_trace()
        return read_trace(result, RangeAnnotations.FIRST_RANGE)

    def cut_short(self) -> None:
        self.stop()


class ProfilerSession(Profiler):
    """For a block, whose trace is one piece."""

    def __init__(self, device: torch.device, notebook: RangeAnnotations) -> None:
        super().__init__(notebook)
        self._device = device
        self._events: Iterator[Entered | Memory | None] = iter(())
        # A test allocation could make the CUDA allocator reserve more than the block does.
        self._needs_probe = device.type == "cpu" or not torch.cuda.memory_allocated(device)
        self.was_cut_short = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            self.start()
            if self._needs_probe:
                torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=self._device)
            self._notebook.begin(Labels([]))  # the trace drops what no range holds
            yield
        finally:
            self._events = self.stop()

    def cut_short(self) -> None:
        self.stop()
        self.was_cut_short = True

    def events(self) -> Iterator[Entered | Memory | None]:
        """Those of the user's block, which begins after the probe."""
        events, self._events = self._events, iter(())
        saw_probe = not self._needs_probe
        for event in events:
            if isinstance(event, Memory):
                saw_probe = saw_probe or (event.nbytes > 0 and event.device == self._device)
            elif event and event.name == RangeAnnotations.FIRST_RANGE:
                if saw_probe:
                    yield event
                    yield from events
                    return
                raise InspectorError(
                    f"The allocator of {self._device} did not report a test allocation, so nothing "
                    "was tracked. Use torch's own allocator, and unset "
                    "PYTORCH_NO_CUDA_MEMORY_CACHING."
                )
        raise InspectorError(
            "A torch profiler was used inside the block, and took over the one that tracking "
            "needs. Profile in a step of its own."
        )


_RUNNING: weakref.WeakSet[Profiler] = weakref.WeakSet()


def _stop_in_child() -> None:
    """A loader's worker would inherit the trace, and add to it for as long as it lives."""
    for trace in list(_RUNNING):
        trace.cut_short()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_in_child)
