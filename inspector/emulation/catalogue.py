"""The GPUs that can be emulated."""

from __future__ import annotations

import re
from dataclasses import dataclass

from inspector.results.errors import InspectorError, suggestion

_MIB, _GIGA, _TERA = 2**20, 10**9, 10**12
# By generation: the peak rate of 16 lanes one way, as gigagpu.com lists it. A slot can be slower.
_PCIE = {3: 16 * _GIGA, 4: 32 * _GIGA, 5: 64 * _GIGA}


@dataclass(frozen=True)
class GpuSpec:
    name: str
    device_name: str  # as the driver gives it; some libraries choose kernels by it
    memory_bytes: int  # as torch reports it, which is less than the size on the box
    context_bytes: int  # an allowance for the CUDA context and the libraries' own memory
    capability: tuple[int, int]
    multiprocessors: int
    bytes_per_second: int
    # Dense, without sparsity. `half_flops` is the tensor cores' rate, accumulating in float32.
    float32_flops: int
    tf32_flops: int
    half_flops: int
    source: str

    @property
    def usable_bytes(self) -> int:
        return self.memory_bytes - self.context_bytes

    @property
    def link_bytes_per_second(self) -> int:
        """The rate to or from the host: PCIe 3 before Ampere, 4 up to Ada, and 5 from Hopper on."""
        return _PCIE[3 if self.capability < (8, 0) else 4 if self.capability < (9, 0) else 5]


def _spec(
    name: str,
    device_name: str,
    mebibytes: tuple[int, int],
    capability: tuple[int, int],
    multiprocessors: int,
    gigabytes_per_second: int,
    teraflops: tuple[float, float, float],
    source: str,
) -> GpuSpec:
    memory, context = (size * _MIB for size in mebibytes)
    float32, tf32, half = (round(rate * _TERA) for rate in teraflops)
    bandwidth = gigabytes_per_second * _GIGA
    return GpuSpec(
        name, device_name, memory, context, capability, multiprocessors, bandwidth,
        float32, tf32, half, source,
    )  # fmt: skip


# Memory and multiprocessors are from device properties and out-of-memory messages that users have
# posted. The memory moves by about 1% with the driver. The allowance is what such messages show in
# use beyond torch's reserved memory, for one process without NCCL: the upper end of the usual
# values, rounded up to 50 MiB. The rates are NVIDIA's, read in the secondary sources named.
_POSTED = "Memory and allowance: posted torch output."
_BEKMAN = "github.com/stas00/ml-engineering"
_LIGHTNING = "Lightning's throughput.py"

_SPECS = (
    _spec("t4", "Tesla T4", (15095, 150), (7, 5), 40, 320, (8.1, 8.1, 65),
          f"{_POSTED} FLOPs: {_LIGHTNING}; it has no TF32. Bandwidth: sysrqmts.com."),
    _spec("l4", "NVIDIA L4", (22563, 350), (8, 9), 58, 300, (30.3, 60, 121),
          f"{_POSTED} FLOPs: {_LIGHTNING}. Bandwidth, and 7,424 cores at 128 a multiprocessor: "
          "fpsbench.com."),
    _spec("a10g", "NVIDIA A10G", (22587, 350), (8, 6), 80, 600, (35, 35, 70),
          f"{_POSTED} Bandwidth: baseten.co. TF32 and half FLOPs: as measured in "
          "github.com/zzc0721/torch-performance-test-data. Float32 FLOPs not confirmed."),
    _spec("l40s", "NVIDIA L40S", (45455, 550), (8, 9), 142, 864, (91.6, 183, 362),
          f"{_POSTED} Rates: {_BEKMAN}."),
    _spec("a100-40gb", "NVIDIA A100-SXM4-40GB", (40442, 550), (8, 0), 108, 1555, (19.5, 156, 312),
          f"Memory: posted torch output. Allowance: the 80 GB model's. FLOPs: {_BEKMAN}. "
          "Bandwidth: sysrqmts.com."),
    _spec("a100-80gb", "NVIDIA A100-SXM4-80GB", (81152, 550), (8, 0), 108, 2039, (19.5, 156, 312),
          f"{_POSTED} Rates: {_BEKMAN}."),
    _spec("h100", "NVIDIA H100 80GB HBM3", (81090, 750), (9, 0), 132, 3350, (67, 494.5, 989),
          f"{_POSTED} Rates: {_BEKMAN}."),
    _spec("h200", "NVIDIA H200", (143156, 750), (9, 0), 132, 4800, (67, 494.5, 989),
          f"Memory: posted torch output. Allowance: the H100's. Rates: {_BEKMAN}."),
    _spec("b200", "NVIDIA B200", (182631, 750), (10, 0), 148, 8000, (80, 1125, 2250),
          f"{_POSTED} Rates: {_BEKMAN}."),
    _spec("rtx3090", "NVIDIA GeForce RTX 3090", (24125, 450), (8, 6), 82, 936, (35.6, 35.6, 71),
          f"{_POSTED} Float32 and TF32 FLOPs: {_LIGHTNING}. Half FLOPs and bandwidth: tables in "
          "public training code."),
    _spec("rtx4090", "NVIDIA GeForce RTX 4090", (24092, 600), (8, 9), 128, 1008,
          (82.6, 82.6, 165.2), f"{_POSTED} Rates: hmc-tech.com."),
    _spec("rtx5090", "NVIDIA GeForce RTX 5090", (32117, 650), (12, 0), 170, 1792,
          (104.8, 104.8, 209.5),
          f"{_POSTED} Bandwidth and float32 FLOPs: Linux Format, May 2025. Half FLOPs: tables in "
          "public training code. TF32 FLOPs not confirmed."),
)  # fmt: skip
CATALOGUE = {spec.name: spec for spec in _SPECS}


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())


def find_gpu(name: str) -> GpuSpec:
    typed = _plain(str(name))
    for spec in _SPECS:
        if typed in (_plain(spec.name), _plain(spec.device_name)):
            return spec
    sizes = [spec.name for spec in _SPECS if _plain(spec.name.partition("-")[0]) == typed]
    hint = f" Say which: {' or '.join(sizes)}." if sizes else suggestion(typed, CATALOGUE)
    raise InspectorError(f"Unknown GPU {name!r}.{hint} The names are {', '.join(CATALOGUE)}.")


def link_of(device_name: object) -> int:
    """The bandwidth to the host of a GPU as the driver names it. Any other is taken for PCIe 4."""
    specs = (spec for spec in _SPECS if spec.device_name == device_name)
    return next((spec.link_bytes_per_second for spec in specs), _PCIE[4])
