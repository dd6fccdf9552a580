"""An output layer's weights as they were, for logits that are first read after an update."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.torch_compat.tensors import weight_slots


class WeightSlot(NamedTuple):
    slots: dict[str, Any]  # of its module
    name: str
    tensor: Tensor


def weights_of(module: torch.nn.Module) -> list[WeightSlot]:
    return [WeightSlot(slots, name, slots[name]) for slots, name in weight_slots(module)]


@contextlib.contextmanager
def in_place(weights: Iterable[WeightSlot]) -> Iterator[None]:
    """Give modules these weights for a while."""
    with contextlib.ExitStack() as undo:
        for slots, name, tensor in weights:
            if name in slots:
                undo.callback(slots.__setitem__, name, slots[name])
            else:
                undo.callback(slots.pop, name, None)
            slots[name] = tensor
        yield


class KeptWeights:
    """Copies in the host's memory, so that logits which nobody reads cost the GPU nothing."""

    def __init__(self, weights: Iterable[WeightSlot]) -> None:
        self._copies = [
            (each._replace(tensor=_on_host(each.tensor.detach())), each.tensor.device)
            for each in weights
        ]

    def restored(self) -> Iterator[WeightSlot]:
        for copy, device in self._copies:
            with caveats.ignored():
                tensor = copy.tensor.to(device, non_blocking=True)
            yield copy._replace(tensor=torch.nn.Parameter(tensor, requires_grad=False))


def _on_host(weight: Tensor) -> Tensor:
    if not weight.is_cuda:
        return weight.clone()
    copy = torch.empty_like(weight, device="cpu", pin_memory=True)
    with caveats.ignored():  # no code reads these values
        return copy.copy_(weight, non_blocking=True)  # the stream puts it before the update
