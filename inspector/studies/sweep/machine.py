"""Running points on this machine, each with a GPU to itself."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from inspector.jobs.job import Job
from inspector.jobs.runner import CAN_FORK, LOOK_SECONDS, Runner, Unwanted, UnwantedError
from inspector.jobs.tasks import Outcome, Task
from inspector.results.errors import InspectorError
from inspector.results.sweep_table import ENVIRONMENT, LIBRARIES
from inspector.studies.sweep.tasks import PointOutcome, PointTask

_ACTIONS = "inspector.studies.sweep.actions"


@dataclass(frozen=True)
class HostGpu:
    device: str
    selector: str  # the value of CUDA_VISIBLE_DEVICES that shows only this one
    uuid: str
    name: str


@dataclass(frozen=True)
class Machine:
    host: str
    facts: dict[str, Any]
    gpus: list[HostGpu]


MACHINES: dict[str | None, Machine] = {}  # this one, by the GPU that it emulates
_describing = threading.Lock()


def run_here(
    points: Sequence[PointTask], jobs: int | None
) -> Generator[tuple[int, PointOutcome], None, None]:
    """Each point's index and outcome, as they finish. Closing it ends those that are running."""
    with Runner(points[0].options.job if points else Job(), jobs) as runner:
        threads = runner.threads(runner.workers)
        indices = {
            threads.submit(perform, point, runner.run, runner.is_stopped): index
            for index, point in enumerate(points)
        }
        for future in as_completed(indices):
            yield indices.pop(future), future.result()


def perform(point: PointTask, run: Callable[[Task], Outcome], unwanted: Unwanted) -> PointOutcome:
    """Run a point on a free GPU. Whatever happens is in the outcome. Any thread may call this."""
    job = point.options.job
    machine = _described(job, run)
    gpus = usable(machine.gpus, job.device, machine.host)
    # An emulated GPU is its process's own.
    with contextlib.nullcontext(machine.gpus[0]) if job.gpu else _claimed(gpus, unwanted) as gpu:
        # A point on the CPU sees no GPU, because those may be other points'.
        visible = gpu.selector if gpu else "" if job.device == "cpu" else None
        outcome = run(
            Task(
                f"{_ACTIONS}:act",
                job.changed(target=point.source.target(point.source.folder), **point.training),
                (dataclasses.replace(point, gpu_device=gpu.device if gpu else None),),
                directory=None if point.is_remote else os.getcwd(),
                variables={} if visible is None else {"CUDA_VISIBLE_DEVICES": visible},
                limits=point.options.limits,
            )
        )
    facts = machine.facts | {"options": point.options.summary(), "gpu_name": gpu and gpu.name}
    unused = set(LIBRARIES) - point.source.libraries
    environment = {name: facts.get(name) for name in ENVIRONMENT if name not in unused}
    shared = 0 if job.gpu else len(gpus)
    return PointOutcome(**vars(outcome), host=machine.host, environment=environment, gpus=shared)


def _described(job: Job, run: Callable[[Task], Outcome]) -> Machine:
    if not CAN_FORK:
        raise InspectorError(
            "A sweep forks its points, which Windows cannot do. Run it under WSL, or on Linux "
            "workers with --dask."
        )
    with _describing:
        if job.gpu not in MACHINES:
            outcome = run(Task(f"{_ACTIONS}:describe", job, directory=None))
            if outcome.error:
                raise InspectorError(
                    f"No point can run. {outcome.error} Check that `inspector run` works."
                )
            MACHINES[job.gpu] = outcome.value
        return MACHINES[job.gpu]


def usable(gpus: list[HostGpu], device: str | None, host: str) -> list[HostGpu]:
    """The GPUs for points on `device`. Without one, any point may move its model to a GPU."""
    chosen = [gpu for gpu in gpus if device in (None, "cuda", gpu.device)]
    if not chosen and device not in (None, "cpu"):
        found = ", ".join(gpu.device for gpu in gpus) or "no GPU"
        raise InspectorError(
            f"There is no device {device} on {host}, where torch sees {found}. Choose another "
            "--device, or a machine with an NVIDIA GPU and a CUDA build of torch."
        )
    # Another model of GPU is another environment.
    return [gpu for gpu in chosen if gpu.name == chosen[0].name]


@contextlib.contextmanager
def _claimed(gpus: list[HostGpu], unwanted: Unwanted) -> Iterator[HostGpu | None]:
    """Wait for a free GPU. Locks are files, so they hold between Dask workers and sweeps too."""
    while gpus:
        for gpu in gpus:
            path = Path(tempfile.gettempdir(), f"inspector-{os.getuid()}-gpu-{gpu.uuid}.lock")
            try:
                lock = filelock.FileLock(path).acquire(blocking=False)
            except filelock.Timeout:
                continue
            with lock:
                yield gpu
            return
        time.sleep(LOOK_SECONDS)
        if unwanted():
            raise UnwantedError
    yield None
