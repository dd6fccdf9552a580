"""A GPU's identity and memory as its driver reports them."""

from __future__ import annotations

import contextlib

import pynvml


def describe_gpu(uuid: str) -> dict[str, str | int | None]:
    """What NVML knows of the device with torch's `uuid`. Whatever it does not know is None.

    The UUID is used because NVML's indices ignore CUDA_VISIBLE_DEVICES.
    """
    facts: dict[str, str | int | None] = dict.fromkeys(
        ("gpu_uuid", "gpu_driver", "gpu_total_bytes", "gpu_used_bytes")
    )
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        facts["gpu_driver"] = pynvml.nvmlSystemGetDriverVersion()
        for name in (f"GPU-{uuid}", f"MIG-{uuid}"):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByUUID(name)
                facts["gpu_uuid"] = name
                # Version 2 leaves out the driver's own reserve, as nvidia-smi does.
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
                facts.update(gpu_total_bytes=memory.total, gpu_used_bytes=memory.used)
                break
    return facts
