"""Exact bytes and a true peak, from the CPU allocator's own events."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from inspector.runtime.meters.base import Meter, Reading
from inspector.torch_compat.allocator import (
    mark_allocator_events,
    profiler_is_running,
    start_allocator_events,
    stop_allocator_events,
)


class CpuAllocatorMeter(Meter):
    """The CPU's meter. It sees a free only if it saw the allocation, in the same session."""

    name = "cpu-allocator"

    @contextlib.contextmanager
    def session(self) -> Iterator[list[Reading]]:
        readings: list[Reading] = []
        events: list[int | None] = []
        try:
            start_allocator_events()
            yield readings
        finally:
            if profiler_is_running():
                events = stop_allocator_events()
        used = peak = 0
        changes: list[int] = []
        for change in events:
            if change is None:
                readings.append(Reading(used, peak, used, peak, tuple(changes)))
                peak, changes = used, []
            else:
                used += change
                peak = max(peak, used)
                changes.append(change)

    def mark(self) -> None:
        mark_allocator_events()

    def works(self) -> bool:
        """Whether this build of torch reports an allocation of a known size."""
        size = 1000
        try:
            with self.session() as readings:
                self.mark()
                torch.empty(size, dtype=torch.uint8, device="cpu")
                self.mark()
        except (AttributeError, RuntimeError, TypeError):
            return False
        return [(reading.used, reading.peak) for reading in readings] == [(0, 0), (0, size)]
