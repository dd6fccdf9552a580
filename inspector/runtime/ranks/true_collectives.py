"""Collectives that really pass between played ranks, for a script with experts on the CPU.

Its values are real, so its router is uneven in a way that no twin can tell. The first exchange of
token counts therefore summons the other ranks, as long as they are few.
"""

from __future__ import annotations

import collections
import traceback
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from inspector.emulation import emulated_gpu
from inspector.jobs.launching.meeting import current_meeting
from inspector.results.errors import InspectorError
from inspector.runtime.ranks.peers import PlayedPeers
from inspector.runtime.ranks.routing import is_count_exchange
from inspector.torch_compat.distributed import Collective

_MAX_RANKS = 8
_MAX_WEIGHTS, _MAX_WEIGHT_BYTES = 256, 2**24  # every script with DDP pays for keeping them
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
}


class TrueCollectives:
    def __init__(self, peers: PlayedPeers) -> None:
        self._peers = peers
        self._experts: set[int] = set()  # the ranks that share them with this one
        self._played: set[int] = set()
        self._has_messages = self._has_failed = False
        self._weight_bytes: collections.Counter[str] = collections.Counter()

    def fill_outputs(self, call: Collective) -> bool:
        """Says whether it has. Otherwise the other ranks are to be this one's twins."""
        self._has_messages |= call.kind in ("send", "receive")
        group = call.group
        has_gpu = emulated_gpu() or torch.cuda.is_initialized()
        if has_gpu or not (1 < group.size() <= _MAX_RANKS and self._peers.are_stages):
            return False
        if not all(each.layout is torch.strided for each in call.read()):
            return False
        members = dist.get_process_group_ranks(group)
        if call.kind == "broadcast" and not self._played:
            self._share_weights(call, members)
        if not (self._experts or self._has_failed) and _counts_tokens(call):
            self._summon(members)
        # Another stage of a pipeline may have no experts, and would not answer.
        if not {*members} <= (self._experts if self._has_messages else self._played):
            return False
        with torch.no_grad():
            return self._run(call, members)

    def _share_weights(self, call: Collective, members: list[int]) -> None:
        """DDP gives every rank the weights of rank 0, long before any is summoned."""
        if not (meeting := current_meeting()) or call.peer is None or members[call.peer]:
            return
        route = f"{call.group.group_name}.weights"
        for tensor in call.outputs:
            cost = max(tensor.nbytes, _MAX_WEIGHT_BYTES // _MAX_WEIGHTS)
            is_weight = tensor.is_floating_point() and tensor.is_contiguous() and tensor.numel()
            if not is_weight or self._weight_bytes[route] + cost > _MAX_WEIGHT_BYTES:
                continue
            self._weight_bytes[route] += cost
            own = tensor.detach().view(-1).view(torch.uint8)
            if meeting.rank == 0:
                meeting.send(own.numpy().tobytes, route, members)
            elif len(values := meeting.receive(0, route)) == len(own):
                own.copy_(torch.frombuffer(bytearray(values), dtype=torch.uint8))

    def _summon(self, members: list[int]) -> None:
        """In a small world all ranks are played, so that their weights also learn as real ones."""
        ranks = range(world) if (world := dist.get_world_size()) <= _MAX_RANKS else members
        try:
            self._peers.summon(ranks)
        except InspectorError:  # as for lack of RAM. Twins still give an answer
            self._has_failed = True
        else:
            self._experts, self._played = {*members}, {*ranks}

    def _run(self, call: Collective, members: list[int]) -> bool:
        if call.kind == "all_to_all":
            self._exchange(call, members, call.sent_shares(), call.received_shares())
            return True
        is_reduction = call.kind in ("all_reduce", "reduce_scatter")
        if not (call.reduction in _REDUCTIONS if is_reduction else call.kind == "all_gather"):
            return False
        for output, source in zip(call.outputs, call.inputs, strict=True):
            is_scattered = call.kind == "reduce_scatter"
            sent = _by_rank(source, len(members)) if is_scattered else [source] * len(members)
            if not is_reduction:
                self._exchange(call, members, sent, _by_rank(output, len(members)))
                continue
            self._exchange(call, members, sent, parts := [_uncounted(output) for _ in members])
            output.copy_(parts[0])
            for part in parts[1:]:
                _REDUCTIONS[call.reduction](output, part, out=output)
            if call.reduction == "AVG":
                output.div_(len(members))
        return True

    def _exchange(
        self, call: Collective, ranks: list[int], sent: Sequence[Tensor], received: Sequence[Tensor]
    ) -> None:
        sides = [dict(zip(ranks, side, strict=True)) for side in (sent, received)]
        source, target = (side.pop(dist.get_rank()) for side in sides)
        self._peers.exchange(call.group, *sides)
        target.copy_(source.reshape(target.shape))


def _counts_tokens(call: Collective) -> bool:
    """Outside a model, integers that are gathered are objects' sizes or an evaluation's results."""
    if not is_count_exchange(call):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = (frame.f_globals.get("__name__") for frame in frames)
    return call.kind == "all_to_all" or torch.nn.Module.__module__ in callers


def _by_rank(operand: Tensor | list[Tensor], ranks: int) -> Sequence[Tensor]:
    return operand if isinstance(operand, list) else operand.view(ranks, -1).unbind()


def _uncounted(like: Tensor) -> Tensor:
    """Memory that is not from torch's allocator, as gloo's own buffers are not."""
    flat = torch.frombuffer(bytearray(like.nbytes + like.itemsize), dtype=like.dtype)
    return flat[: like.numel()].view(like.shape)
