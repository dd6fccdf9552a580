"""The CUDA caching allocator's settings and counters, and the CPU allocator's events."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from inspector.torch_compat.profiler import begin_range, end_range

_C: Any = torch._C

_MARK = "inspector: mark"


def cuda_allocator_settings() -> dict[str, Any]:
    """Under "PYTORCH_CUDA_ALLOC_CONF" is the text that set them, from whichever source."""
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])


@contextlib.contextmanager
def expandable_segments() -> Iterator[None]:
    """For the segments that are made in the block. The other settings stay."""
    own = cuda_allocator_settings()["PYTORCH_CUDA_ALLOC_CONF"]
    others = [each for each in own.split(",") if each and "expandable_segments" not in each]
    try:
        _C._accelerator_setAllocatorSettings(",".join([*others, "expandable_segments:True"]))
        yield
    finally:
        for text in ("expandable_segments:False", own):  # it lasts until it is named again
            _C._accelerator_setAllocatorSettings(text)


def cuda_history_is_on() -> bool:
    return _C._cuda_isHistoryEnabled()


@contextlib.contextmanager
def cuda_changes(device: torch.device) -> Iterator[list[int]]:
    """Once the block has ended: the size of each request, and minus that of each free."""
    changes: list[int] = []
    signs = {"alloc": 1, "free_requested": -1}
    try:
        torch.cuda.memory._record_memory_history(context=None, stacks="python")
        yield changes
        entries = torch.cuda.memory._snapshot()["device_traces"][device.index or 0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    changes += (signs[each["action"]] * each["size"] for each in entries if each["action"] in signs)


def profiler_is_running() -> bool:
    return _C._autograd._profiler_enabled()


def start_allocator_events() -> None:
    # The legacy profiler opens in microseconds and silently; Kineto does neither.
    profiler = _C._profiler
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, False, True, False, False, False, profiler._ExperimentalConfig()
    )
    _C._autograd._enable_profiler_legacy(config)


def mark_allocator_events() -> None:
    end_range(begin_range(_MARK))


def stop_allocator_events() -> list[int | None]:
    """In order: the size of each allocation, minus the size of each free, and None for a mark."""
    threads = _C._autograd._disable_profiler_legacy()
    events = [
        event
        for thread in threads
        for event in thread
        if event.kind() == "memory_alloc" or event.name() == _MARK
    ]
    if len(threads) > 1:
        events.sort(key=lambda event: event.start_us())
    return [event.cpu_memory_usage() if event.name() != _MARK else None for event in events]


# Of a GPU's allocator. Each takes the device's index.
STATISTICS_READERS = ((_C, "_cuda_memoryStats"), (_C, "_accelerator_getDeviceStats"))
PEAK_RESETTERS = ((_C, "_cuda_resetPeakMemoryStats"), (_C, "_accelerator_resetPeakStats"))
read_statistics: Any = getattr(_C, "_cuda_memoryStats", None)  # a build for the CPU has neither
reset_peaks: Any = getattr(_C, "_cuda_resetPeakMemoryStats", None)


def current_stream_id(gpu: torch.device) -> int:
    """Much sooner than through a `Stream`."""
    return _C._cuda_getCurrentStream(gpu.index)[0]


def on_cuda_out_of_memory(callback: Callable[[int, int], None]) -> None:
    """It gets the device's index and the bytes, before the error is raised. It stays for good."""
    _C._cuda_attach_out_of_memory_observer(lambda index, nbytes, *_: callback(index, nbytes))


when_cuda_starts: Callable[[Callable[[], None]], None] = torch.cuda._lazy_call


def report_gpus(visible_now: Callable[[], int]) -> None:
    """Count the GPUs by this until CUDA starts, however early the profiler has asked the driver.

    By NVML, torch would count none if CUDA_VISIBLE_DEVICES names a real machine's second or third.
    """
    by_driver = _C._cuda_getDeviceCount
    at_start: list[int] = []

    def count() -> int:
        return min(at_start[0] if at_start else visible_now(), by_driver())

    when_cuda_starts(lambda: at_start.append(visible_now()))
    _C._cuda_getDeviceCount = count
    torch.cuda._device_count_nvml = lambda: visible_now()


def accept_any_cudnn() -> None:
    """Skip torch's one check of cuDNN, which refuses a GPU whose kernels that release dropped."""
    names = torch.backends.cudnn._init.__globals__
    if names.get("_cudnn"):
        names["__cudnn_version"] = names["_cudnn"].getVersionInt()


def free_cublas_workspaces() -> None:
    """The next matmul takes one anew."""
    torch._C._cuda_clearCublasWorkspaces()
