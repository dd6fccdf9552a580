"""A GPU's description for cuDNN, which can then choose engines and size workspaces without it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable

from inspector.emulation.catalogue import GpuSpec

# cuDNN's names for the limits in csrc/device.c, with their numbers in `cudaDeviceAttr`.
_ATTRIBUTES = {
    "maxThreadsPerBlock": 1,
    "maxSharedMemoryPerBlock": 8,
    "warpSize": 10,
    "regsPerBlock": 12,
    "maxThreadsPerSM": 39,
    "maxSharedMemoryPerBlockOptin": 97,
    "maxCtasPerSM": 106,
}


def device_json(gpu: GpuSpec, attribute: Callable[[int], int]) -> str:
    """The JSON of a `CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR`. `attribute` asks the emulated device.

    It is empty, which cuDNN refuses, if the user has switched this off or the GPU is older than
    Turing. The releases that can plan without a device have dropped such GPUs' kernels, and would
    offer only their slowest plans.
    """
    if gpu.capability < (7, 5) or os.environ.get("INSPECTOR_CUDNN_WORKSPACES") == "0":
        return ""
    major, minor = gpu.capability
    cores = gpu.multiprocessors * (64 if gpu.capability <= (8, 0) else 128)
    return json.dumps(
        {
            **{name: attribute(number) for name, number in _ATTRIBUTES.items()},
            "deviceName": gpu.device_name,
            "deviceVer": 100 * major + 10 * minor,
            "multiProcessorCount": gpu.multiprocessors,
            "totalGlobalMem": gpu.memory_bytes,
            "smClockRateKHz": gpu.float32_flops // (2 * cores) // 1000,
            # The catalogue lacks these two, and networks' plans were the same with other values.
            "memClockRateKHz": 1_593_000,
            "l2CacheSize": 40 * 2**20,
            "reservedSharedMemoryPerBlock": 1024 if major >= 8 else 0,
            "maxRegistersPerSM": 65536,
            "maxBlockSize": [1024, 1024, 64],
            "maxGridSize": [2**31 - 1, 65535, 65535],
            "supportCoopLaunch": 1,
            "pciDeviceId": 0,
            "isTccDriver": 0,
            "cudaDeviceId": 0,
            "driverVer": 13000,
        }
    )
