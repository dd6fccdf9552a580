"""Finding out by experiment how a call makes one of its storages."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from inspector.engines.audit import samples
from inspector.engines.audit.call_runner import CallRunner, operand_of, unless_it_fails
from inspector.engines.audit.saved_values import MANY, count_values, whole_storage
from inspector.engines.inspect.capture.snippet import flat_view
from inspector.engines.inspect.measure.trial import Namespace
from inspector.runtime.tensors import is_plain

_DRAWS = 4
_SMALLEST_LIVE_MASK = 256  # elements. Fewer have two values by accident too easily.


class StorageProbe:
    """Runs a call on values of every size, so that no clamp or saturation goes unnoticed.

    A call that refuses them gets the most cautious answer.
    """

    def __init__(self, runner: CallRunner, local: int) -> None:
        self._runner, self._local = runner, local
        self._operands = runner.job.call.operands
        self._counts: dict[tuple[tuple[int, int], ...], int] = {}

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why its operands cannot be varied, if they cannot."""
        with unless_it_fails():
            unknown = self._runner.flow.unknown
            return next((why for index, why in unknown.items() if self._is_random(index)), None)
        return None

    @functools.cached_property
    def reads(self) -> list[int]:
        """The operands that its values depend on. Indices and masks always count."""
        everything = list(range(len(self._operands)))
        with unless_it_fails():
            values = self._values(self._runner.operands("spread"))
            return [
                index
                for index in everything
                if not self._is_free(index)
                or not _same_values(values, self._values(self._runner.operands("spread", index)))
            ]
        return everything

    @functools.cached_property
    def original(self) -> tuple[int, bool] | None:
        """The operand that it is a copy or a cast of, and whether it lies in the same order."""
        with unless_it_fails():
            values = self._values(self._runner.operands("wild"))
            for index, spec in enumerate(self._operands):
                others = [other for other in range(len(self._operands)) if other != index]
                # Recorded indices or a mask may leave an operand as it is, in this batch only.
                if self._is_random(index) and not self._is_free(index):
                    continue
                if math.prod(spec.layout.shape) == len(values) and all(map(self._is_free, others)):
                    operand = operand_of(self._runner.operands("wild"), index).detach()
                    if _same_values(values, whole_storage(operand).to(values)):
                        return index, True
                    if _same_values(values, operand.to(values).reshape(-1)):
                        return index, False
        return None

    def count_values(self, few: Mapping[int, int]) -> int:
        """How many values it has at most, given the operands that have only one or two."""
        key = tuple(few.items())
        if key not in self._counts:
            self._counts[key] = MANY
            if all(index in few or self._varies(index) for index in range(len(self._operands))):
                self._counts[key] = self._count(few, "spread") or self._count(few, "valid") or MANY
        return self._counts[key]

    def is_binary(self, index: int) -> bool:
        recorded = self._runner.job.values.get(index)
        return recorded is not None and bool(((recorded == 0) | (recorded == 1)).all())

    def _varies(self, index: int) -> bool:
        recorded = self._runner.job.values.get(index)
        return self._is_random(index) or (recorded is not None and len(recorded.unique()) > 2)

    def _count(self, few: Mapping[int, int], kind: samples.Distribution) -> int | None:
        """How many values it takes over several draws, as two rows have two in any one draw."""
        seen: set[complex] = set()
        with unless_it_fails():
            for draw in range(_DRAWS):
                values = self._values(self._draw(few, kind, draw))
                if count_values(values) == MANY:
                    return MANY
                seen.update(values.unique().tolist())
            return min(len(seen), MANY)
        return None

    def _draw(self, few: Mapping[int, int], kind: samples.Distribution, draw: int) -> Namespace:
        operands = self._runner.operands(kind)
        for index in range(len(self._operands)):
            seed = index * _DRAWS + draw
            if few.get(index) == 2 and (self._is_random(index) or self.is_binary(index)):
                self._runner.fill(operands, index, "binary", seed)
            elif self._is_random(index) and index in few:
                flat_view(operand_of(operands, index)).fill_(0.5)
            elif self._is_random(index):
                self._runner.fill(operands, index, kind, seed)
        return operands

    def _is_free(self, index: int) -> bool:
        """Whether it can be given any values."""
        return self._is_random(index) and index not in self._runner.flow.fixed

    def _is_random(self, index: int) -> bool:
        dtype = getattr(torch, self._operands[index].layout.dtype)
        return dtype.is_floating_point or dtype.is_complex

    def _values(self, operands: Namespace) -> Tensor:
        with self._runner.forward(operands) as (trial, inventory):
            outputs = [t for t in trial.outputs if self._local in inventory.locals.of(t, "output")]
            return whole_storage((outputs or inventory.kept_tensors()[self._local])[0])


def live_masks(runner: CallRunner) -> set[int]:
    """A live call's two-valued locals, if its real operands vary enough to rule out chance."""
    assert runner.job.live
    lent = [operand.tensor for operand in runner.job.live.operands if operand.tensor is not None]
    floats = [t for t in lent if is_plain(t) and t.is_floating_point() and t.numel() > 2]
    if floats and not any(count_values(flat_view(tensor)) == MANY for tensor in floats):
        return set()
    with unless_it_fails(), runner.forward(runner.operands("valid")) as (trial, inventory):
        tensors = [*trial.outputs, *(t for kept in inventory.kept_tensors().values() for t in kept)]
        return {
            inventory.locals.of(tensor, "output")[0]
            for tensor in filter(is_plain, tensors)
            if tensor.numel() >= _SMALLEST_LIVE_MASK and count_values(whole_storage(tensor)) == 2
        }
    return set()


def _same_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
