"""What is sent to a point's process, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from inspector.emulation.catalogue import GpuSpec
from inspector.studies.sweep.gpus import HostGpu
from inspector.studies.sweep.sources import TargetSource


@dataclass(frozen=True)
class PointOptions:
    device: str | None = None
    meter: str = "auto"
    timing: bool = True
    meta: bool = False
    timeout: float | None = None
    memory: int | None = None
    emulated: GpuSpec | None = None
    writable: tuple[str, ...] = ()  # in the sandbox of an emulated GPU

    def summary(self) -> str:
        """Those that change a row's figures. A GPU's number does not."""
        device = (self.device or "model").partition(":")[0]
        text = f"device={device} meter={self.meter} timing={self.timing} meta={self.meta}".lower()
        if gpu := self.emulated:
            text += f" emulated={gpu.name} gpu_memory={gpu.memory_bytes}"
        return text


@dataclass(frozen=True)
class Task:
    action: Literal["describe", "check", "measure"]  # a function in `actions`
    source: TargetSource | None = None
    values: dict[str, Any] = field(default_factory=dict)  # a point's, or to check, the whole grid's
    options: PointOptions = PointOptions()
    directory: str | None = None  # the caller's. None on another machine, where files are unpacked
    jobs: int = 1  # how many points share the machine's threads
    gpu: HostGpu | None = None


@dataclass(frozen=True)
class Machine:
    host: str
    facts: dict[str, Any]
    gpus: list[HostGpu]


@dataclass(frozen=True)
class KeyCheck:
    """What a target makes of a grid's keys."""

    taken: list[str]
    known: list[str]  # for hints
    fault: str | None  # why a value cannot be used


@dataclass(frozen=True)
class PointMeasurement:
    cells: dict[str, Any]
    profile: bytes  # compressed JSON


@dataclass
class Outcome:
    status: str
    error: str | None = None
    value: Any = None  # what the action returned: a Machine, KeyCheck or PointMeasurement
    seconds: float | None = None
    output: bytes = b""  # the end of what it printed
    host: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    gpus: int = 0  # how many the machine has for this sweep
