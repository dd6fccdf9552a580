"""The other stages of a target's pipeline. Its shapes are known, so each stage is played alone."""

from __future__ import annotations

import collections

from inspector.emulation import emulated_at
from inspector.emulation.values.contents import forget
from inspector.runtime.ranks.messages import Message


class AssumedStages:
    are_stages = True

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._counts: collections.Counter[str] = collections.Counter()

    def begin_step(self) -> None:
        """Stages run different numbers of steps, and a message has to have one name in all."""
        self._counts.clear()

    def post(self, message: Message) -> None:
        ends = self._rank, message.peer
        route = str(ends if message.kind == "send" else ends[::-1])
        self._counts[route] += 1
        message.name = f"{route}{self._counts[route]}"

    def wait(self, message: Message) -> None:
        if message.kind == "send":
            return
        tensor = message.tensor
        if not tensor.is_floating_point():
            tensor.fill_(tensor.numel() == 1)  # one number is torch's vote for static shapes
        elif emulated_at(tensor.device):
            forget(tensor)
        else:
            tensor.normal_()
