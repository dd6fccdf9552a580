"""Telling a ring of equal ranks, as in ring attention, from a pipeline's stages.

A rank of a ring sends as far one way as it receives from the other, and tensors of one shape. Its
peers are its twins, so it can receive its own messages, and they need not be played.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.distributed as dist

from inspector.jobs.launching.other_ranks import MAX_STAGES
from inspector.runtime.ranks.messages import Message


class Route(NamedTuple):
    group: str
    size: int
    kind: str
    offset: int  # from the sender to the receiver, around the group

    @classmethod
    def of(cls, message: Message) -> Route:
        assert message.peer is not None
        group = message.group
        offset = dist.get_group_rank(group, message.peer) - group.rank()
        offset = offset if message.kind == "send" else -offset
        return cls(group.group_name, group.size(), message.kind, offset % group.size())

    @property
    def mirror(self) -> Route:
        return self._replace(kind="receive" if self.kind == "send" else "send")

    @property
    def ring_size(self) -> int:
        """How many ranks a message would pass until it is back."""
        return self.size // math.gcd(self.size, self.offset)

    @property
    def is_too_long(self) -> bool:
        return self.ring_size > MAX_STAGES


class Rings:
    """The first wait on a route decides for good what it is."""

    def __init__(self) -> None:
        self.is_ring: dict[Route, bool] = {}
        self._posted: dict[Route, set[tuple[torch.Size, torch.dtype]]] = {}

    def note_posted(self, message: Message) -> None:
        if (route := Route.of(message)) not in self.is_ring:
            self._posted.setdefault(route, set()).add((message.tensor.shape, message.tensor.dtype))

    def decide(self, message: Message) -> bool | None:
        """Call it as the message is awaited. None if only a later receive can tell."""
        if (route := Route.of(message)) not in self.is_ring:
            # Two ranks that swap tensors may as well be two stages.
            is_possible = route.ring_size > 2 or any(
                is_ring and each.group == route.group for each, is_ring in self.is_ring.items()
            )
            form = message.tensor.shape, message.tensor.dtype
            if is_possible and form in self._posted.get(route.mirror, ()):
                self.is_ring[route] = self.is_ring[route.mirror] = True
            elif route.is_too_long and route.kind == "send" and route.mirror not in self.is_ring:
                return None
            else:
                self.rule_out(route)
        return self.is_ring[route]

    def rule_out(self, route: Route) -> None:
        self.is_ring[route] = False
        self._posted.pop(route, None)
