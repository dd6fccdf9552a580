"""Running a plan's step for real, beside the unplanned one."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from inspector.emulation import caveats
from inspector.engines.inspect.verification import plain_step
from inspector.results.errors import InspectorError
from inspector.results.plan import Plan
from inspector.results.progress import Progress
from inspector.runtime import interrupts
from inspector.runtime.devices import place
from inspector.runtime.headroom import failing_allocations, is_out_of_memory
from inspector.runtime.meters import choose_meter
from inspector.runtime.meters.base import Meter
from inspector.runtime.preserve import Guard
from inspector.runtime.workloads.step import Step

_ROUNDS = 3


class PlanCheck(NamedTuple):
    peak_bytes: int
    planned_ms: list[float]
    unplanned_ms: list[float]  # of the same rounds; none if that step does not fit


@interrupts.deferred()
def verify_plan(plan: Plan, step: Step, progress: Progress) -> PlanCheck:
    device, on_meta = place(step, None)
    if on_meta:
        raise InspectorError(
            "--verify runs a real step, which a model on 'meta' cannot do. Leave one of them out."
        )
    meter, _ = choose_meter("auto", device)
    progress("Verifying", 0, None)
    with caveats.ignored():  # the plan has them already
        return _check(plan, step, meter)


def _check(plan: Plan, step: Step, meter: Meter) -> PlanCheck:
    device = meter.device
    # The guard comes second, because it puts back the attributes that it found.
    with plan.apply(step.model), Guard(device) as guard, failing_allocations(device):
        guard.protect_module(step.model)
        guard.protect((step.args, step.kwargs))
        peak = plain_step(step, meter, guard)["peak_bytes"]
    planned, unplanned, fits = [], [], True
    for _ in range(_ROUNDS):
        interrupts.check()
        with plan.apply(step.model):
            planned.append(_time(step, meter))
        try:
            unplanned += [_time(step, meter)] if fits else []
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fits = False
    return PlanCheck(peak, planned, unplanned if fits else [])


def _time(step: Step, meter: Meter) -> float:
    with contextlib.ExitStack() as stack:
        stack.enter_context(failing_allocations(meter.device))
        stack.callback(step.model.zero_grad)
        start = meter.clock()
        step.forward(meter.device).backward()
        return 1000 * (meter.clock() - start)
