"""The fallback: resident memory from psutil, with tracemalloc for Python's own peaks."""

from __future__ import annotations

import contextlib
import threading
import tracemalloc
from collections.abc import Iterator

import psutil
import torch

from inspector.runtime.host_memory import can_trim, trim
from inspector.runtime.meters.base import Meter, Reading

_SAMPLE_SECONDS = 0.0002


class ProcessMeter(Meter):
    """A meter that sees pages once they are written, and peaks that outlast a sample."""

    name = "process"
    resolution = noise = 128 * 1024
    # A first run also faults in code, thread stacks and the BLAS library's buffers.
    needs_warm_up = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._process = psutil.Process()
        self._lock = threading.Lock()
        self._readings: list[Reading] = []
        self._peak = self._untraced = 0

    @contextlib.contextmanager
    def session(self) -> Iterator[list[Reading]]:
        self._readings = []
        stop = threading.Event()
        sampler = threading.Thread(target=self._sample, args=(stop,), daemon=True)
        with contextlib.ExitStack() as stack:
            if not tracemalloc.is_tracing():
                stack.callback(tracemalloc.stop)
                tracemalloc.start()
            sampler.start()
            stack.callback(sampler.join)
            stack.callback(stop.set)
            self.mark()
            self._readings.clear()
            yield self._readings

    def mark(self) -> None:
        with self._lock:
            traced, traced_peak = tracemalloc.get_traced_memory()
            # tracemalloc cannot see tensors, but it has NumPy's and Python's peak exactly.
            peak = max(self._peak, self._resident(), self._untraced + traced_peak)
            trim()  # freed memory stays resident until then
            used = self._resident()
            self._readings.append(Reading(used, peak, used, peak))
            self._peak, self._untraced = used, used - traced
            tracemalloc.reset_peak()

    def sees_frees(self) -> bool:
        """Whether freed memory leaves the process. That takes glibc, and the main thread."""
        size = 4 * 2**20
        with self.session() as readings:
            # glibc maps the first block of a size, and takes the next from a heap.
            for _ in range(2):
                block = torch.ones(size, dtype=torch.uint8, device="cpu")
                self.mark()
                del block
                self.mark()
        return can_trim() and readings[2].used - readings[3].used > size // 2

    def _resident(self) -> int:
        return self._process.memory_info().rss

    def _sample(self, stop: threading.Event) -> None:
        while not stop.wait(_SAMPLE_SECONDS):
            with self._lock:
                self._peak = max(self._peak, self._resident())
