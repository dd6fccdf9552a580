"""One plain step under the meter, to check the ledger against."""

from __future__ import annotations

import torch

from inspector.results.errors import InspectorError, describe
from inspector.results.schema import Verification
from inspector.runtime.headroom import is_out_of_memory
from inspector.runtime.meters.base import Meter
from inspector.runtime.preserve import Guard
from inspector.runtime.tensors import walk_graph
from inspector.runtime.workloads.step import Step
from inspector.torch_compat.autograd import leaf_of, next_sequence_number


def plain_step(step: Step, meter: Meter, guard: Guard) -> Verification:
    try:
        for _ in range(1 + meter.needs_warm_up):
            with meter.session() as readings:
                try:
                    _run(step, meter, guard)
                finally:
                    guard.rewind()
                    torch.clear_autocast_cache()
    except InspectorError:
        raise
    except Exception as error:
        cause = "does not fit in memory" if is_out_of_memory(error) else f"raised {describe(error)}"
        raise InspectorError(
            f"The plain step that verification runs {cause}. Inspect without verifying."
        ) from error
    start, forward, backward = readings
    return Verification(
        held_bytes=forward.requested - start.requested,
        peak_bytes=max(forward.peak, backward.peak) - start.used,
    )


def _run(step: Step, meter: Meter, guard: Guard) -> None:
    first = next_sequence_number()
    meter.mark()
    loss = step.forward(meter.device)
    meter.mark()
    leaves = [leaf_of(grad_fn) for grad_fn, _ in walk_graph([loss.grad_fn], first)[1]]
    if any(leaf is None for leaf in leaves):
        raise InspectorError(
            "The loss depends on a tensor that was computed with gradients before the step, and a "
            "plain step would use up that history. Detach the tensor, or inspect without verifying."
        )
    # The loss function may have weights of its own.
    guard.protect_gradients(leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter))
    loss.backward()
    meter.mark()
