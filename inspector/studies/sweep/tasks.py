"""What a sweep asks of a point's process, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from inspector.emulation import choose_gpu
from inspector.jobs.job import Job
from inspector.jobs.tasks import Limits, Outcome
from inspector.studies.sweep.sources import TargetSource


@dataclass(frozen=True)
class PointOptions:
    job: Job = field(default_factory=Job)  # what all points share: the device, the GPU and `meta`
    meter: str = "auto"
    timing: bool = True
    limits: Limits = field(default_factory=Limits)

    def summary(self) -> str:
        """The options that change a row's figures, as text. A GPU's number does not."""
        job = self.job
        device = (job.device or "model").partition(":")[0]
        text = f"device={device} meter={self.meter} timing={self.timing} meta={job.meta}".lower()
        if job.gpu:
            gpu = choose_gpu(job.gpu, job.gpu_memory)
            text += f" emulated={gpu.name} gpu_memory={gpu.memory_bytes}"
        return text


@dataclass(frozen=True)
class PointTask:
    action: Literal["check", "measure"]  # a function in `actions`
    source: TargetSource
    values: dict[str, Any]  # a point's, or to check, the whole grid's
    options: PointOptions
    training: dict[str, Any] = field(default_factory=dict)  # fields of its job, if it is tracked
    is_remote: bool = False  # it runs on another machine, where the source's files are unpacked
    gpu_device: str | None = None  # of the GPU that it has to itself, as its host numbers them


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
class PointOutcome(Outcome):
    """An outcome and where it ran. Its value is a `KeyCheck` or a `PointMeasurement`."""

    host: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    gpus: int = 0  # how many the machine has for this sweep
