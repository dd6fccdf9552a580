"""Collectives for a played rank. Each of the other ranks is its twin, and sends what it sends.

A sum is then the right count, a gathered object can be unpickled, and weights stay finite.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from inspector import emulation
from inspector.emulation.timing import work
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.distributed import Collective


def fill_outputs(call: Collective) -> None:
    """Write a collective's results. What only another rank knows, as in a broadcast, is left."""
    size, rank = call.group.size(), call.group.rank()
    is_sum = call.kind in ("all_reduce", "reduce_scatter") and call.is_sum
    for output, source in zip(call.outputs, call.inputs, strict=False):
        match call.kind:
            case "all_gather" | "gather" if call.peer in (None, rank):
                _repeat(source, output)
            case "reduce_scatter" | "scatter":
                own = source[rank] if isinstance(source, list) else source.reshape(size, -1)[rank]
                output.copy_(own.reshape(output.shape))
            case "all_to_all":
                # In a ring, it sends nothing to itself, and its neighbour sends what it does.
                shares = call.sent_shares()
                _repeat(
                    shares[rank] if shares[rank].numel() else max(shares, key=torch.numel), output
                )
        if is_sum and output.dtype is not torch.bool:
            output.mul_(size)
    if call.kind == "scatter" and call.peer != rank:
        for output in call.outputs:
            output.zero_()


def _repeat(source: Tensor, output: Any) -> None:
    """Fill `output` with `source`, as often as it fits and then in part."""
    if isinstance(output, list):
        for each in output:
            _repeat(source, each)
    elif output.shape == source.shape:
        output.copy_(source)
    elif not source.numel():
        output.zero_()
    else:
        flat, values = output.view(-1), source.reshape(-1)
        whole, rest = divmod(len(flat), len(values))
        flat[: len(flat) - rest].view(whole, len(values)).copy_(values.expand(whole, -1))
        if rest:
            flat[-rest:].copy_(values[:rest])


def take_time(call: Collective, per_node: int) -> None:
    """Give an emulated GPU's clock the call, as NCCL would run it."""
    group, written, read = call.group, call.written(), call.read()
    members = dist.get_process_group_ranks(group)
    if call.kind in ("send", "receive") and call.peer is not None:
        members = [members[group.rank()], members[call.peer]]
    nbytes = max(sum(each.nbytes for each in side) for side in (written, read))
    nodes, kind, ranks = len({rank // per_node for rank in members}), call.kind, len(members)
    if kind == "all_to_all" and _is_rotation(call):  # the slowest link holds the whole ring up
        kind, ranks, nodes = "send", 2, min(nodes, 2)
    emulation.clock().launch_collective(
        work.NcclCall(kind, nbytes, ranks, nodes),
        group.group_name,
        written or read,
        is_async=call.is_async,
    )


def _is_rotation(call: Collective) -> bool:
    """Whether an all-to-all sends everything to one other rank, as ring attention's does."""
    with unobserved(), emulation.untimed():
        targets = [rank for rank, share in enumerate(call.sent_shares()) if share.numel()]
    return len(targets) == 1 and targets != [call.group.rank()]


def backends_scratch(call: Collective, is_gloo: bool) -> list[Tensor]:
    """What the real backend takes from torch's allocator for the call."""
    if call.kind == "all_gather":
        sides = [each for each in call.outputs if is_gloo or isinstance(each, list)]
    elif call.kind == "reduce_scatter":
        sides = [each for each in call.inputs if is_gloo or isinstance(each, list)]
    else:
        return []
    lists = [each if isinstance(each, list) else [each] for each in sides]
    return [parts[0].new_empty(sum(part.numel() for part in parts)) for parts in lists]
