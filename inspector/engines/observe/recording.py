"""All that is recorded about a script's memory, on each of its devices."""

from __future__ import annotations

import torch

from inspector.engines.observe.annotations import Labels, RangeAnnotations
from inspector.engines.observe.counters import (
    CpuCounters,
    CudaCounters,
    FailedAllocation,
    GpuPeaks,
    Usage,
    refusal_on,
)
from inspector.engines.observe.device_recording import DeviceRecording
from inspector.engines.observe.profiler import Profiler
from inspector.engines.observe.script_replay import CountersOnlyInterval, ScriptReplay
from inspector.engines.observe.storage_watcher import StorageWatcher
from inspector.torch_compat.allocator import on_cuda_out_of_memory, when_cuda_starts


class ScriptRecording:
    """Its `main` device is the CPU until the script allocates on a GPU, and then the GPU that the
    first step fills most. The CPU is recorded further only if the script offloads to it.

    Between `pause` and `resume` no tensor may be made or freed.
    """

    def __init__(self) -> None:
        self.notebook = RangeAnnotations()
        self.notebook.begin(Labels([]))  # the trace drops what no range holds
        self.notebook.pause()
        self.watcher = StorageWatcher(self.notebook)
        self.peaks = GpuPeaks()
        self._profiler = Profiler(self.notebook)
        self.main = DeviceRecording(CpuCounters(), self.notebook, self.watcher.addresses)
        self._cpu: DeviceRecording | None = self.main  # None once its counters have a gap
        self._gpus: dict[int, DeviceRecording] = {}
        self._refusals: dict[int, FailedAllocation] = {}  # by GPU
        self.may_profile = True
        self.follows_refusal = False  # the GPU that has run out of memory becomes the main one

    @property
    def device(self) -> torch.device:
        return self.main.device

    @property
    def replay(self) -> ScriptReplay:
        return self.main.replay

    @property
    def is_in_detail(self) -> bool:
        return self.main.blank is None

    @property
    def refusal(self) -> FailedAllocation | None:
        return self.main.counters.refusal or self._refusals.get(self.device.index)

    def others(self) -> list[DeviceRecording]:
        return [each for each in self._recorded() if each is not self.main]

    def note_refusals_on_gpus(self) -> None:
        def note(index: int, nbytes: int) -> None:
            self._refusals.pop(index, None)  # the latest comes last
            self._refusals[index] = refusal_on(index, nbytes)

        when_cuda_starts(lambda: on_cuda_out_of_memory(note))

    def forget_refusal(self) -> None:
        for each in self._recorded():
            each.counters.refusal = each.replay.refused_at = None
        self._refusals.clear()

    def resume(self, in_detail: bool, step: int) -> None:
        if in_detail and self.may_profile:
            self.catch_up(step)
            self._profiler.start()
            self.notebook.resume()
            return
        for each in self._recorded():
            each.end_detail()
        if self._cpu not in self._recorded():
            self._cpu = None
        elif self.may_profile:
            self._profiler.start(with_ranges=False)

    def pause(self, step: int) -> Usage | None:
        """Gives the main device's figures since the last pause, if it has any."""
        is_counted, was_in_detail = self._profiler.is_running, self.is_in_detail
        events = list(self._profiler.stop())
        self._find_gpus(was_in_detail)
        usages = {each: each.take(events, step) for each in self._gpus.values()}
        if self._cpu and is_counted:
            if self._cpu not in self._recorded():
                self._cpu.end_detail()
            elif was_in_detail:
                self._cpu.catch_up(step)
            usages[self._cpu] = self._cpu.take(events, step)
        before = self.main
        if self.follows_refusal and self._refusals:
            self.main = self._gpus[next(reversed(self._refusals))]
        elif self._gpus and (step == 1 or before is self._cpu):
            self.main = max(self._gpus.values(), key=lambda each: each.allocated_bytes)
        usage = usages.get(self.main)
        if usage and self.main is not before:
            return usage._replace(peak_bytes=self.main.allocated_bytes)
        return usage

    def catch_up(self, step: int, refusal: FailedAllocation | None = None) -> None:
        for each in self._recorded():
            each.catch_up(step, refusal if each is self.main else None)

    def _recorded(self) -> list[DeviceRecording]:
        gpus = [each for _, each in sorted(self._gpus.items())]
        if self._cpu and (
            not gpus or any(self._cpu.device in g.replay.other_devices for g in gpus)
        ):
            return [*gpus, self._cpu]
        return gpus

    def _find_gpus(self, in_detail: bool) -> None:
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if index not in self._gpus and (
                index in self._refusals or self.peaks.read(index)["allocated_bytes"]["all"]["peak"]
            ):
                counters = CudaCounters(torch.device("cuda", index), self.peaks)
                self._gpus[index] = DeviceRecording(counters, self.notebook, self.watcher.addresses)
                self._gpus[index].blank = None if in_detail else CountersOnlyInterval(set())
