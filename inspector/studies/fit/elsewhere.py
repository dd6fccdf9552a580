"""Running a job on another emulated GPU. A process has one, so that takes a new process."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from inspector import emulation
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.studies.fit.job import JobOutcome


def measure_elsewhere(job: Job, varied: str | None) -> tuple[JobOutcome, int | None]:
    """On `job.gpu`. If it fits there, also the largest size."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_measure, job, varied).result()
    except BrokenExecutor as error:
        raise InspectorError(f"The process that emulated {job.gpu} has died.") from error


def _measure(job: Job, varied: str | None) -> tuple[JobOutcome, int | None]:
    assert job.gpu
    emulation.start(job.gpu)
    from inspector.studies.fit.bench import Bench
    from inspector.studies.fit.sizes import largest_of

    bench = Bench(job.target)
    trial = bench.measure(job)
    return trial, largest_of(
        bench, job, varied, is_rough=True
    ).size if trial.fits and varied else None
