"""Timing one snippet, with the meter off."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable

import torch

from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.measure.trial import Namespace, Trial, make_gradient, make_operands
from inspector.runtime.headroom import available_bytes
from inspector.runtime.meters.base import Meter
from inspector.simulation.costs import Cost, Incoming, Sum, layout_bytes

# Slow calls are steady and dominate the cost of an inspection, so they get the fewest runs.
_FEWEST_RUNS, _MAX_RUNS = 3, 7
_ENOUGH_SECONDS = 0.02


def run_once(
    job: NodeJob, operands: Namespace, incoming: Incoming, meter: Meter
) -> tuple[float, float]:
    """The seconds that forward and backward take."""
    stamps = []

    def stamp() -> None:
        stamps.append(meter.clock())

    with Trial(job, operands).opened() as trial:
        stamp()
        trial.run()
        stamp()
        trial.find_outputs()
        trial.seed(incoming)
        if not trial.seeded_roots:
            return stamps[1] - stamps[0], 0.0
        trial.forget(empty_data=False)
        trial.backward(stamp, on_start=stamp)
    return stamps[1] - stamps[0], stamps[3] - stamps[2]


def operand_supply(job: NodeJob) -> Callable[[], Namespace]:
    """The same operands each time, unless the call writes to them."""
    reusable = None if any(operand.written for operand in job.call.operands) else make_operands(job)
    return lambda: reusable or make_operands(job)


def measure_time(
    job: NodeJob, operands: Callable[[], Namespace], incoming: Incoming, meter: Meter
) -> tuple[float, float]:
    """Median milliseconds of forward and of backward. The run for memory was the warm-up."""
    forward, backward = _medians(lambda: run_once(job, operands(), incoming, meter), meter)
    return forward, backward


def add_time_of_sums(costs: list[Cost], sums: list[tuple[int, Sum]], meter: Meter) -> None:
    """Add to each node's backward the time of summing its gradient with an earlier one."""
    times = {each: _time_sum(each, meter) for each in {each for _, each in sums}}
    for index, each in sums:
        if (own := costs[index].time_bwd_ms) is not None:
            costs[index] = dataclasses.replace(costs[index], time_bwd_ms=own + times[each])


def _time_sum(each: Sum, meter: Meter) -> float:
    dense = each.old.kind == each.new.kind == "dense"
    if not dense or 3 * layout_bytes(each.old) > available_bytes(meter.device):
        return 0.0
    old, new = make_gradient(each.old), make_gradient(each.new)

    def once() -> tuple[float]:
        start = meter.clock()
        torch.add(old, new, out=old if each.in_place else None)
        return (meter.clock() - start,)

    return _medians(once, meter)[0]


def _medians(once: Callable[[], tuple[float, ...]], meter: Meter) -> list[float]:
    """The median of each of the durations that `once` returns, in milliseconds."""
    if meter.has_steady_clock:
        return [round(1000 * seconds, 9) for seconds in once()]
    samples = [once() for _ in range(_FEWEST_RUNS)]
    while len(samples) < _MAX_RUNS and sum(map(sum, samples)) < _ENOUGH_SECONDS:
        samples.append(once())
    return [1000 * statistics.median(column) for column in zip(*samples, strict=True)]
