"""Finding out by experiment how a call makes one of its storages."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from inspector.auditing.contents import count_values, whole_storage
from inspector.auditing.rig import Rig, operand_of, unless_it_fails
from inspector.auditing.samples import Kind
from inspector.capture.snippet import flat_view
from inspector.tensors import is_plain


class Makeup:
    """The operands have values of every size, so that no clamp or saturation passes unnoticed."""

    def __init__(self, rig: Rig, block: int) -> None:
        self._rig, self._block = rig, block
        self._operands = rig.job.call.operands
        self.is_mask = count_values(self._values()) <= 2
        self.copy_of, self.keeps_order = self._find_original(self._values(kind="wild"))

    @functools.cached_property
    def reads(self) -> list[int]:
        """The operands that its values depend on. Indices and masks always count."""
        values = self._values()
        return [
            index
            for index in range(len(self._operands))
            if not self._is_random(index) or not _same_values(values, self._values(index))
        ]

    def _is_random(self, index: int) -> bool:
        dtype = getattr(torch, self._operands[index].layout.dtype)
        return dtype.is_floating_point or dtype.is_complex

    def _values(self, reseeded: int | None = None, kind: Kind = "spread") -> Tensor:
        with self._rig.forward(self._rig.operands(kind, reseeded)) as (trial, inventory):
            outputs = [t for t in trial.outputs if self._block in inventory.blocks.of(t, "output")]
            return whole_storage((outputs or inventory.kept_tensors()[self._block])[0])

    def _find_original(self, values: Tensor) -> tuple[int | None, bool]:
        """The operand that it is a copy or a cast of, and whether it lies in the same order."""
        for index, spec in enumerate(self._operands):
            others = [other for other in range(len(self._operands)) if other != index]
            # Recorded indices or a mask may leave an operand as it is, in this batch only.
            if math.prod(spec.layout.shape) != len(values) or not all(map(self._is_random, others)):
                continue
            operand = operand_of(self._rig.operands("wild"), index).detach()
            if operand.is_complex() != values.is_complex() or operand.device != values.device:
                continue
            if _same_values(values, whole_storage(operand).to(values.dtype)):
                return index, True
            if _same_values(values, operand.to(values.dtype).reshape(-1).contiguous()):
                return index, False
        return None, False


def live_masks(rig: Rig) -> set[int]:
    """A live call has only its real operands. If those vary, two values are no accident."""
    assert rig.job.live
    lent = [operand.tensor for operand in rig.job.live.operands if operand.tensor is not None]
    floats = [t for t in lent if is_plain(t) and t.is_floating_point() and t.numel() > 2]
    if floats and not any(count_values(flat_view(tensor)) > 2 for tensor in floats):
        return set()
    with unless_it_fails(), rig.forward(rig.operands("valid")) as (trial, inventory):
        tensors = [*trial.outputs, *(t for kept in inventory.kept_tensors().values() for t in kept)]
        return {
            inventory.blocks.of(tensor, "output")[0]
            for tensor in tensors
            if is_plain(tensor) and tensor.numel() and count_values(whole_storage(tensor)) == 2
        }
    return set()


def _same_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
