"""A GPU's identity and memory as its driver reports them. Whatever it does not know is None."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import pynvml


def describe_gpu(uuid: str) -> dict[str, str | int | None]:
    facts: dict[str, str | int | None] = dict.fromkeys(
        ("gpu_uuid", "gpu_driver", "gpu_total_bytes", "gpu_used_bytes")
    )
    with contextlib.suppress(pynvml.NVMLError), _driver():
        facts["gpu_driver"] = pynvml.nvmlSystemGetDriverVersion()
        facts["gpu_uuid"], handle = _find(uuid)
        memory = _memory(handle)
        facts.update(gpu_total_bytes=memory.total, gpu_used_bytes=memory.used)
    return facts


def memory_in_use(uuid: str) -> tuple[int | None, int | None]:
    """The GPU's memory in use: by all processes, and by this one."""
    used = own = None
    with contextlib.suppress(pynvml.NVMLError), _driver():
        handle = _find(uuid)[1]
        used = _memory(handle).used
        # In a container the driver may list the host's process ids, or ours with no memory.
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            if process.pid == os.getpid():
                own = process.usedGpuMemory or None
    return used, own


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _find(uuid: str) -> tuple[str, Any]:
    """Find a GPU by torch's UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES."""
    try:
        return f"GPU-{uuid}", pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return f"MIG-{uuid}", pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _memory(handle: Any) -> Any:
    # Version 2 leaves out the driver's own reserve, as nvidia-smi does.
    return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)


def has_driver() -> bool:
    """Whether NVIDIA's driver is there, without starting it."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
