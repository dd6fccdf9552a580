"""An output layer's weights as they were, for logits that are first read after an update."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.torch_compat.tensors import weight_slots


class KeptWeights:
    """Copies in the host's memory, so that logits which nobody reads cost the GPU nothing."""

    def __init__(self, module: torch.nn.Module, with_frozen: bool) -> None:
        self._copies = [
            (slots, name, slots[name].device, _on_host(slots[name].detach()))
            for slots, name in weight_slots(module)
            if with_frozen or slots[name].requires_grad
        ]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the layer these weights for a while."""
        with contextlib.ExitStack() as undo:
            for slots, name, device, copy in self._copies:
                if name in slots:
                    undo.callback(slots.__setitem__, name, slots[name])
                else:
                    undo.callback(slots.pop, name, None)
                with caveats.ignored():
                    slots[name] = torch.nn.Parameter(copy.to(device, non_blocking=True), False)
            yield


def _on_host(weight: Tensor) -> Tensor:
    if not weight.is_cuda:
        return weight.clone()
    copy = torch.empty_like(weight, device="cpu", pin_memory=True)
    with caveats.ignored():  # no code reads these values
        return copy.copy_(weight, non_blocking=True)  # the stream puts it before the update
