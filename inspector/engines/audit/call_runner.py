"""Running one call again and again, on operands of our choice and with the same random draws."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from inspector.engines.audit import samples
from inspector.engines.audit.taint import Flow, TaintPass
from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.measure.inventory import Inventory, MismatchError
from inspector.engines.inspect.measure.schedule import neutral
from inspector.engines.inspect.measure.trial import Namespace, Trial, make_operands
from inspector.results.errors import InspectorError
from inspector.runtime import interrupts
from inspector.runtime.preserve import PythonState
from inspector.simulation.costs import Cost


class CallRunner:
    def __init__(self, job: NodeJob, cost: Cost, device: torch.device) -> None:
        self.job, self.cost, self.device = job, cost, device
        self._generators = PythonState()
        self._generators.add_default_generators(device)

    @functools.cached_property
    def flow(self) -> Flow:
        """What forward does with the values of each operand, by position."""
        self._generators.restore()
        operands, positions = self.operands("valid"), range(len(self.job.call.operands))
        taint_pass = TaintPass({index: [operand_of(operands, index)] for index in positions})
        with (
            neutral(self.job, self.device),
            Trial(self.job, operands).opened() as trial,
            taint_pass.watching(),
        ):
            trial.run()
        return taint_pass.flow

    def operands(self, kind: samples.Distribution, reseeded: int | None = None) -> Namespace:
        """Operands with values of this kind. Live ones, indices and masks keep their own."""
        with neutral(self.job, self.device):
            operands = make_operands(self.job)
        for index in range(0 if self.job.live else len(self.job.call.operands)):
            if samples.is_real_or_complex(operand_of(operands, index)):
                self.fill(operands, index, kind, 2 * index + (index == reseeded))
        return operands

    def fill(self, operands: Namespace, index: int, kind: samples.Distribution, seed: int) -> None:
        """Give an operand new values: valid ones, if others are not safe for it."""
        tensor = operand_of(operands, index)
        if kind != "valid" and index not in self.flow.fixed:
            samples.fill(tensor, kind, seed)
        elif samples.is_real_or_complex(tensor):
            samples.fill(tensor, "valid", seed)

    @contextlib.contextmanager
    def forward(self, operands: Namespace) -> Iterator[tuple[Trial, Inventory]]:
        interrupts.check()
        self._generators.restore()
        with (
            neutral(self.job, self.device),
            Trial(self.job, operands).opened() as trial,
            contextlib.closing(Inventory(self.job, self.device)) as inventory,
        ):
            inventory.run(trial)
            found = inventory.locals.all
            if [b[:3] for b in found] != [b[:3] for b in self.cost.locals[: len(found)]]:
                raise MismatchError("it kept other tensors than when it was measured")
            yield trial, inventory


@contextlib.contextmanager
def unless_it_fails() -> Iterator[None]:
    """End an experiment without a result if the call refuses the values that it is given."""
    try:
        yield
    except InspectorError:
        raise
    except Exception:
        pass


def operand_of(operands: Namespace, index: int) -> Tensor:
    """An operand's tensor or, for a view that is written to, its base."""
    name = f"x{index}"
    return operands[f"{name}_base" if f"{name}_base" in operands else name]
