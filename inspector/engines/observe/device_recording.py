"""What is recorded about one device, in detail or by counters, one stretch at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from inspector.engines.observe.annotations import RangeAnnotations
from inspector.engines.observe.counters import CpuCounters, CudaCounters, FailedAllocation, Usage
from inspector.engines.observe.devices import meter_of
from inspector.engines.observe.script_replay import CountersOnlyInterval, ScriptReplay
from inspector.torch_compat.profiler import Entered, Memory


class DeviceRecording:
    """`watched` gives the addresses of the tensors that are known and alive."""

    def __init__(
        self,
        counters: CpuCounters | CudaCounters,
        notebook: RangeAnnotations,
        watched: Callable[[], set[int]],
    ) -> None:
        self.counters, self.device, self._watched = counters, counters.device, watched
        self.replay = ScriptReplay(notebook, meter_of(self.device))
        self.blank: CountersOnlyInterval | None = None
        self.allocated_bytes = 0
        self.reserved_bytes: int | None = None

    def end_detail(self) -> None:
        if self.blank is None:
            self.replay.leave_open_ranges()
            self.blank = CountersOnlyInterval(self._watched())

    def catch_up(self, step: int, refusal: FailedAllocation | None = None) -> None:
        """Bring the trace to the present, or to the moment of a refusal."""
        if self.blank:
            blocks = refusal.blocks if refusal else self.counters.blocks()
            self.replay.bridge(self.blank, blocks, self._watched(), step)
            self.blank = None
            if refusal:
                self.replay.mark_refusal(None)

    def take(self, events: Iterable[Entered | Memory | None], step: int) -> Usage:
        """The figures of the stretch that has these events."""
        counted = self.counters.counting(events)
        if self.blank:
            collections.deque(counted, maxlen=0)
        else:
            self.replay.feed(counted)
        usage = self.counters.take()
        self.allocated_bytes = max(self.allocated_bytes, usage.peak_bytes)
        if usage.reserved_bytes is not None:
            self.reserved_bytes = max(self.reserved_bytes or 0, usage.reserved_bytes)
        if not self.blank:
            self.replay.settle(usage)
            self.replay.assign_step(step)
        elif usage.peak_bytes > self.blank.peak_bytes:
            self.blank.peak_bytes, self.blank.peak_step = usage.peak_bytes, step
            self.blank.watched_at_peak = self._watched()
        resident = self.replay.resident_bytes
        return usage._replace(
            peak_bytes=usage.peak_bytes + resident, end_bytes=usage.end_bytes + resident
        )
