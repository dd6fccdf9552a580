"""Running a model that is on `meta` as if it were on a real device.

Its weights become fake tensors that claim that device. Whatever no weight has touched stays real,
because models take other branches when their token ids or masks are fake.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector import _torch_compat as compat
from inspector.capture.arguments import tensors_in
from inspector.capture.registry import Registry
from inspector.graph import Target
from inspector.tensors import layout_of

_NEEDS_VALUES = frozenset(
    "item bool int float complex index tolist numpy array contains is_nonzero equal allclose "
    "nonzero argwhere unique unique_consecutive masked_select bincount".split()
)


class MissingValuesError(Exception):
    """A call read values that a model on `meta` does not have."""


class Hollow:
    def __init__(self, device: torch.device, registry: Registry) -> None:
        self._device = device
        self._registry = registry
        self._make_fake = compat.fake_tensor_maker(device)
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._invented: set[int] = set()  # real storages whose values are not the model's
        self.stand_ins: dict[int, Tensor] = {}  # real tensors for fake ones, while a region replays

    def twin(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return self.stand_ins.get(id(tensor), tensor)
        if id(tensor) not in self._twins:
            self._twins[id(tensor)] = (tensor, self._make_twin(tensor))
        return self.twin(self._twins[id(tensor)][1])

    def _make_twin(self, meta: Tensor) -> Tensor:
        if isinstance(meta, torch.nn.Parameter) or meta.is_floating_point() or meta.is_complex():
            return self._make_fake(meta)
        # Zero is a valid index into anything.
        layout = layout_of(meta)
        zeros = torch.zeros(layout.span, dtype=meta.dtype, device=self._device)
        return zeros.as_strided(layout.shape, layout.stride).detach()

    def substitute(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.twin(value)
        if type(value) in (tuple, list):
            return type(value)(map(self.substitute, value))
        if type(value) is dict:
            return {key: self.substitute(item) for key, item in value.items()}
        if isinstance(value, torch.device) and value.type == "meta":
            return self._device
        return value

    def note_invented(self, storages: tuple[int, ...]) -> None:
        self._invented.update(storages)

    def lacks_values(self, tensor: Tensor) -> bool:
        return compat.is_fake(tensor) or not self._invented.isdisjoint(
            self._registry.storages(tensor, "input")
        )

    def watched(self, func: Callable[..., Any], target: Target) -> Callable[..., Any]:
        """`func`, made to track which values are unknown, and to refuse to read those."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if target.op.startswith("new_") and target.form == "method":  # uses only dtype and device
                return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
            operands = tensors_in((args, kwargs))
            unknown = [tensor for tensor in operands if self.lacks_values(tensor)]
            if unknown and self._reads(target, operands, unknown):
                raise MissingValuesError
            result = func(*args, **kwargs)
            if unknown:
                for output in tensors_in(operands[0] if target.op == "setitem" else result):
                    # A conversion that returns its operand has not learned anything unknown.
                    unchanged = any(output is t for t in operands) and target.op in ("to", "type_as")
                    if not (compat.is_fake(output) or unchanged):
                        self.note_invented(self._registry.storages(output, "activation"))
            return result

        return call

    @staticmethod
    def _reads(target: Target, operands: list[Tensor], unknown: list[Tensor]) -> bool:
        if target.op == "getitem":
            return any(t.dtype is torch.bool and t is not operands[0] for t in unknown)
        return target.op in _NEEDS_VALUES or (target.op == "where" and len(operands) == 1)
