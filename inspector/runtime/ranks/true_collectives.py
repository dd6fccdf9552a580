"""Collectives that really pass between played ranks, for a script with experts on the CPU.

Its values are real, so its router is uneven in a way that no twin can tell. A model that names
experts, or else the first exchange of token counts, summons the other ranks, if they are few.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from inspector.emulation import emulated_gpu
from inspector.results.errors import InspectorError
from inspector.runtime.ranks.peers import PlayedPeers
from inspector.runtime.ranks.routing import is_count_exchange
from inspector.torch_compat.autograd import next_sequence_number
from inspector.torch_compat.distributed import Collective

_MAX_RANKS = 8
_EXPERTS = re.compile("expert|moe|router", re.IGNORECASE)
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
}


class TrueCollectives:
    def __init__(self, peers: PlayedPeers, ranks: int) -> None:
        self._peers, self._ranks = peers, ranks
        self._experts: set[int] = set()  # the ranks that share them with this one
        self._played: set[int] = set()
        self._has_messages = self._has_failed = False
        self._first_node = next_sequence_number()  # of autograd's
        self._searched: set[int] = set()  # ids of models

    @property
    def has_no_twins(self) -> bool:
        return bool(self._experts) and len(self._answering()) == self._ranks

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
        if not (self._experts or self._has_failed):
            self._summon_if_needed(call, members)
        if not {*members} <= self._answering():
            return False
        with torch.no_grad():
            return self._run(call, members)

    def _answering(self) -> set[int]:
        """The ranks that surely take part. A pipeline's other stages may have no experts."""
        if self._has_messages:
            return self._experts
        return (
            self._played
            if self._experts or (self._played and _calling_model()[0] is not None)
            else set()
        )

    def _summon_if_needed(self, call: Collective, members: list[int]) -> None:
        (model, is_in_forward), world = _calling_model(), self._ranks
        is_training = call.kind == "all_to_all" and next_sequence_number() > self._first_node
        # Outside a model, integers that are gathered are objects' sizes or an evaluation's results.
        is_count = is_count_exchange(call) and (is_in_forward or is_training)
        # DDP and FSDP send weights before any count, and those decide the routing.
        is_early = not self._played and world <= _MAX_RANKS and self._names_experts(model)
        if not (is_count or is_early):
            return
        # In a small world all ranks are played, so that their weights also learn as real ones do.
        ranks = range(world) if world <= _MAX_RANKS else members
        try:
            self._peers.summon(ranks)
        except InspectorError:  # as for lack of RAM. Twins still give an answer
            self._has_failed = True
        else:
            self._played = {*ranks}
            self._experts = {*members} if is_count else set()

    def _names_experts(self, model: Module | None) -> bool:
        if model is None or id(model) in self._searched:
            return False
        self._searched.add(id(model))
        names = [name for name, _ in model.named_parameters()]
        names += (type(each).__name__ for each in model.modules())
        return any(map(_EXPERTS.search, names))

    def _run(self, call: Collective, members: list[int]) -> bool:
        if call.kind == "all_to_all":
            self._exchange(call, members, call.sent_shares(), call.received_shares())
            return True
        if call.kind == "broadcast":
            return self._broadcast(call, members)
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

    def _broadcast(self, call: Collective, members: list[int]) -> bool:
        """Only of floats. Objects go another way, in which the receivers call no collective."""
        if call.peer is None or not all(each.is_floating_point() for each in call.outputs):
            return False
        source = members[call.peer]
        for tensor in call.outputs:
            if source == dist.get_rank():
                self._peers.exchange(call.group, {r: tensor for r in members if r != source}, {})
            else:
                self._peers.exchange(call.group, {}, {source: tensor})
        return True

    def _exchange(
        self, call: Collective, ranks: list[int], sent: Sequence[Tensor], received: Sequence[Tensor]
    ) -> None:
        sides = [dict(zip(ranks, side, strict=True)) for side in (sent, received)]
        source, target = (side.pop(dist.get_rank()) for side in sides)
        self._peers.exchange(call.group, *sides)
        target.copy_(source.reshape(target.shape))


def _calling_model() -> tuple[Module | None, bool]:
    """The outermost module that is running or that DDP is wrapping, and whether it is running."""
    # With this frame among them, `frame` would make a cycle that keeps the callers' tensors.
    for frame, _ in reversed([*traceback.walk_stack(sys._getframe(1))]):
        owner = frame.f_globals.get("__name__")
        is_ours = owner in (Module.__module__, DistributedDataParallel.__module__)
        if is_ours and isinstance(model := frame.f_locals.get("self"), Module):
            return model, owner == Module.__module__
    return None, False


def _by_rank(operand: Tensor | list[Tensor], ranks: int) -> Sequence[Tensor]:
    return operand if isinstance(operand, list) else operand.view(ranks, -1).unbind()


def _uncounted(like: Tensor) -> Tensor:
    """Memory that is not from torch's allocator, as gloo's own buffers are not."""
    flat = torch.frombuffer(bytearray(like.nbytes + like.itemsize), dtype=like.dtype)
    return flat[: like.numel()].view(like.shape)
