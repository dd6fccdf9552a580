"""A played rank's `send` and `recv`. Its `Peers` decide what arrives."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from inspector import emulation
from inspector.emulation.timing.work import NcclCall
from inspector.jobs.placement import Placement
from inspector.results.errors import InspectorError
from inspector.simulation.pipeline import Action
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.distributed import Collective
from inspector.torch_compat.source_lines import current_line

TORCH_PIPELINES = "torch.distributed.pipelining"
_PIPELINES = (TORCH_PIPELINES, "deepspeed.runtime.pipe", "megatron.core.pipeline_")
_PASSING_ON = ("inspector.", "torch.", "deepspeed.comm.", "deepspeed.utils.", "contextlib")
_MAX_ECHOED = 256  # integers of a message, which may be a size


@dataclasses.dataclass
class Message:
    """One end of a transfer. Only the call's work keeps it, and so its tensor."""

    kind: Literal["send", "receive"]
    tensor: Tensor
    peer: int | None  # its rank in the world. None receives from any
    name: str  # `Peers` gives it one, which is the same at both ends
    work: NcclCall
    group: Any = None
    tag: int | str = 0
    is_between_stages: bool = True  # or else it stays in a ring of twins. `Peers` may change it
    is_done: bool = False


class Peers(Protocol):
    @property
    def are_stages(self) -> bool:
        """Whether the time of a transfer is left to `simulation.pipeline`."""

    def post(self, message: Message) -> None: ...

    def wait(self, message: Message) -> None:
        """Fill a received tensor."""


class Messages:
    def __init__(self, placement: Placement, peers: Peers) -> None:
        self._placement, self.peers = placement, peers
        self.listeners: list[Callable[[Action, str, NcclCall], None]] = []

    def post(self, call: Collective) -> list[Message]:
        own, _, per_node = self._placement
        peer = None if call.peer is None else dist.get_global_rank(call.group, call.peer)
        kind: Any = call.kind
        nodes = len({rank // per_node for rank in (own, own if peer is None else peer)})
        messages = []
        for tensor in call.inputs or call.outputs:
            work = NcclCall(kind, tensor.nbytes, 2, nodes)
            are_stages = self.peers.are_stages
            messages.append(Message(kind, tensor, peer, "", work, call.group, call.tag, are_stages))
            with unobserved(), emulation.untimed():
                self.peers.post(messages[-1])
            self._announce(kind, messages[-1])
        return messages

    def wait(self, messages: list[Message]) -> None:
        for message in messages:
            if not message.is_done:
                with unobserved(), emulation.untimed(), torch.no_grad():
                    self.peers.wait(message)
                message.is_done = True
                self._announce("await_send" if message.kind == "send" else "await_receive", message)

    def _announce(self, action: Action, message: Message) -> None:
        for listener in self.listeners if message.is_between_stages else ():
            listener(action, message.name, message.work)


class Twins:
    """The rank receives what it has sent itself, as in a ring of equal ranks."""

    are_stages = False

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self._sent: dict[tuple[torch.Size, torch.dtype], Any] = {}

    def post(self, message: Message) -> None:
        """A short message of integers is kept as numbers, because a copy would take memory."""
        if message.kind == "send":
            tensor = message.tensor
            is_echoed = not tensor.is_floating_point() and tensor.numel() <= _MAX_ECHOED
            self._sent[tensor.shape, tensor.dtype] = tensor.tolist() if is_echoed else None

    def wait(self, message: Message) -> None:
        if message.kind == "send":
            return
        tensor = message.tensor
        if (key := (tensor.shape, tensor.dtype)) not in self._sent:
            sender = "any rank" if message.peer is None else f"rank {message.peer}"
            self._refuse(f"a message from {sender}")
        echo = self._sent[key]
        tensor.zero_() if echo is None else tensor.copy_(torch.tensor(echo, device="cpu"))


def is_in_pipeline(libraries: str | tuple[str, ...] = _PIPELINES) -> bool:
    """Whether a library's pipeline is calling, and not a model inside it, which may be a ring."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    callers = (n for n in modules if n.startswith(_PIPELINES) or not n.startswith(_PASSING_ON))
    return next(callers, "").startswith(libraries)


def refuse_to_wait(placement: Placement, what: str) -> NoReturn:
    rank, ranks, _ = placement
    raise InspectorError(
        f"{current_line()} waits for {what}, but only rank {rank} of {ranks} is played, and "
        f"the other ranks do not exist. Start all of them: torchrun --nproc-per-node {ranks} "
        "-m inspector watch SCRIPT.py"
    )
