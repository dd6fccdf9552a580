"""A checkpointing plan: its figures, its code, and applying it to a model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from inspector.results import schema
from inspector.results.errors import InspectorError
from inspector.results.frames import frame_of
from inspector.results.result import StoredResult

if TYPE_CHECKING:
    import pandas as pd
    import torch


class Plan(StoredResult[schema.PlanDocument]):
    """What to recompute in backward. Made by `plan` or `load`. Sizes are in bytes."""

    @property
    def peak_bytes(self) -> int:
        """The step's peak under this plan."""
        return self._document["peak_bytes"]

    @property
    def needed_bytes(self) -> int:
        """What counts against the budget: the peak, and with `total` the rest of the device."""
        return self._document["needed_bytes"]

    @property
    def extra_time_ms(self) -> float:
        """What the plan adds to a step."""
        return self._document["extra_time_ms"]

    @property
    def host_bytes(self) -> int:
        """The pinned host memory that offloading takes."""
        return self._document["host_bytes"]

    @property
    def chunk(self) -> schema.ChunkRecord | None:
        """If the loss runs in slices: the output layer's `module`, and a slice's `tokens`."""
        chunk = self._document["chunk"]
        return chunk.copy() if chunk else None

    @functools.cached_property
    def choices(self) -> pd.DataFrame:
        """A row per module to checkpoint."""
        return frame_of(self._document["choices"], schema.ChoiceRow)

    @property
    def code(self) -> str:
        """Code that applies the plan to a variable `model`. Checkpoints need only PyTorch."""
        from inspector.present.screen.plan_code import plan_code

        return plan_code(self._document)

    @contextlib.contextmanager
    def apply(self, model: torch.nn.Module) -> Iterator[torch.nn.Module]:
        """Train `model` under the plan. When the block ends, its modules are as they were.

        Raises:
            InspectorError: This is not the model that was measured.
        """
        from inspector.remedies.edits import applied
        from inspector.remedies.live.handle import replacements_of
        from inspector.remedies.plans import edits_of

        self._check(model)
        if any(map(replacements_of, model.modules())):
            raise InspectorError(
                "A plan or a remedy is already applied to this model. Leave its block first."
            )
        with applied(model, edits_of(self._document)):
            yield model

    def _as_json(self) -> dict[str, Any]:
        return {**self._document, "code": self.code}

    def _check(self, model: torch.nn.Module) -> None:
        import torch

        if not isinstance(model, torch.nn.Module):
            raise InspectorError(
                f"A plan applies to a torch.nn.Module, not a {type(model).__name__}. Give it the "
                "model that was measured."
            )
        weights = model.named_parameters()
        shapes = {n: tuple(w.shape) for n, w in weights if not torch.nn.parameter.is_lazy(w)}
        types = {name: type(module).__name__ for name, module in model.named_modules()}
        planned = self._document["module_types"]
        differences = [
            f"{name or 'the model itself'} is {types.get(name, 'missing')} here, "
            f"and {planned.get(name, 'missing')} in the plan"
            for name in {**planned, **types}
            if planned.get(name, "").removeprefix("Lazy")
            != types.get(name, "").removeprefix("Lazy")
        ] + [
            f"{name} has the shape {shapes[name]} here, and {shape} in the plan"
            for name, shape in self._document["weight_shapes"].items()
            if shapes.get(name, shape) != shape
        ]
        if differences:
            raise InspectorError(
                f"This plan is for another model: {differences[0]}. Apply it to the model that was "
                "measured, before any wrapper such as DDP, or inspect this one and plan again."
            )
