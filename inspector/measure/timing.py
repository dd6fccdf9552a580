"""Timing one snippet, with the meter off."""

from __future__ import annotations

import statistics
import time

from inspector.capture.recording import Job
from inspector.host_memory import trim
from inspector.measure.costs import Incoming
from inspector.measure.trial import Namespace, Trial, make_operands
from inspector.meters.base import Meter

# Slow calls are steady and dominate the cost of an inspection, so they get the fewest runs.
_FEWEST_RUNS, _MOST_RUNS = 3, 7
_ENOUGH_SECONDS = 0.02


def run_once(job: Job, operands: Namespace, incoming: Incoming, meter: Meter) -> tuple[float, float]:
    """The seconds that forward and backward take."""
    stamps = []

    def stamp() -> None:
        meter.synchronize()
        stamps.append(time.perf_counter())

    with Trial(job, operands).opened() as trial:
        stamp()
        trial.run()
        stamp()
        trial.find_outputs()
        if not trial.seed(incoming):
            return stamps[1] - stamps[0], 0.0
        trial.forget(empty_data=False)
        trial.backward(stamp, on_start=stamp)
    return stamps[1] - stamps[0], stamps[3] - stamps[2]


def measure_time(job: Job, incoming: Incoming, meter: Meter) -> tuple[float, float]:
    """Median milliseconds of forward and of backward. The run for memory was the warm-up."""
    samples: list[tuple[float, float]] = []
    operands = None
    while len(samples) < _FEWEST_RUNS or (
        len(samples) < _MOST_RUNS and sum(map(sum, samples)) < _ENOUGH_SECONDS
    ):
        if operands is None or any(operand.written for operand in job.call.operands):
            operands = make_operands(job)
        if meter.device.type == "cpu":
            trim()  # in a step, what forward keeps goes to fresh pages, and faulting them takes time
        samples.append(run_once(job, operands, incoming, meter))
    forward, backward = zip(*samples, strict=True)
    return 1000 * statistics.median(forward), 1000 * statistics.median(backward)
