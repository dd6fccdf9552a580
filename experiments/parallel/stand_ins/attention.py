"""Transformer Engine's causal attention, after its backends.py and context_parallel.py.

Its operands are laid out as sequence, batch, head and channel.
"""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.parallel.stand_ins import kernels

aten = torch.ops.aten


class DotProductAttention(nn.Module):
    def __init__(
        self, attention_dropout: float, cp_group: Any = None, cp_comm_type: str = "p2p", **_: Any
    ) -> None:
        super().__init__()
        self.dropout, self.cp_group, self.cp_comm_type = attention_dropout, cp_group, cp_comm_type

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **_: Any) -> Tensor:
        group = self.cp_group
        if group and self.cp_comm_type == "a2a":
            q, k, v = (_Exchange.apply(each, group, 2, 0) for each in (q, k, v))
            out = _Exchange.apply(_fused(q, k, v, self.dropout), group, 0, 2)
        elif group:  # the listed runs ask for FlashAttention, which wants the batch first
            q, k, v = (each.transpose(0, 1).contiguous() for each in (q, k, v))
            out = _Ring.apply(q, k, v, self.dropout, group).transpose(0, 1)
        elif os.environ["NVTE_FUSED_ATTN"] == "1":  # Megatron sets it, from --attention-backend
            out = _fused(q, k, v, self.dropout)
        else:
            out = _unfused(q, k, v, self.dropout)
        return out.contiguous().flatten(2)


def _fused(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """cuDNN's attention, which Transformer Engine prefers from Hopper on."""
    q, k, v = (each.permute(1, 2, 0, 3) for each in (q, k, v))
    # By its operator, since torch would decline it in deterministic mode.
    out, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, dropout, True)
    return out.permute(2, 0, 1, 3)


def _unfused(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    length, batch, heads, _ = q.shape
    if k.shape[2] < heads:
        k, v = (each.repeat_interleave(heads // each.shape[2], 2) for each in (k, v))
    q, k, v = (each.flatten(1, 2).transpose(0, 1) for each in (q, k, v))
    scores = torch.baddbmm(q.new_empty(batch * heads, length, length), q, k.mT, beta=0)
    weights = F.dropout(kernels.FusedSoftmax.apply(scores), dropout)
    return (weights @ v).unflatten(0, (batch, heads)).permute(2, 0, 1, 3)


class _Exchange(torch.autograd.Function):
    """An all-to-all that splits one dimension among the ranks, and makes another whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, split: int, joined: int) -> Tensor:
        ctx.reverse = group, joined, split
        sent = x.unflatten(split, (group.size(), -1)).movedim(split, 0).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return (
            received.movedim(0, joined)
            .clone(memory_format=torch.contiguous_format)
            .flatten(joined, joined + 1)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Exchange.apply(grad, *ctx.reverse), None, None, None


def _pass_on(x: Tensor, group: Any) -> tuple[Tensor, list[Any]]:
    received, rank, size = torch.empty_like(x), group.rank(), group.size()
    sending = dist.P2POp(dist.isend, x, group=group, group_peer=(rank + 1) % size)
    receiving = dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % size)
    return received, dist.batch_isend_irecv([sending, receiving])


def _wait(works: list[Any]) -> None:
    for work in works:
        work.wait()


class _Ring(torch.autograd.Function):
    """Keys and values go round the ranks. A rank holds two chunks of the sequence, from both ends,
    so each turn after the first has half of the pairs, and needs no mask.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, group: Any) -> Tensor:
        buffers, results = [torch.stack([k, v])], []
        for turn in range(group.size()):
            operands, works = _operands(q, buffers[turn], turn), []
            if turn + 1 < group.size():
                following, works = _pass_on(buffers[turn], group)
                buffers.append(following)
            results.append(aten._scaled_dot_product_flash_attention(*operands, dropout, not turn))
            _wait(works)
        out = results[0][0].clone()
        for result in results[1:]:
            out += result[0]
        _, log_sums, _, _, _, _, seed, offset, _ = results[0]
        ctx.save_for_backward(q, buffers[-1], out, log_sums, seed, offset)
        ctx.dropout, ctx.group = dropout, group
        return out.transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, kv, out, log_sums, *random = ctx.saved_tensors
        grad, dq = grad.contiguous().transpose(1, 2), torch.zeros_like(q)
        travelling = torch.stack([kv, torch.zeros_like(kv)])  # with their gradients
        for turn in range(ctx.group.size()):
            following, works = _pass_on(travelling, ctx.group)
            operands = _operands(q, travelling[0], turn)
            lengths = None, None, operands[0].shape[2], operands[1].shape[2]
            parts = aten._scaled_dot_product_flash_attention_backward(
                grad, *operands, out, log_sums, *lengths, ctx.dropout, not turn, *random
            )
            _wait(works)
            travelling = following
            for total, part in zip(_operands(dq, travelling[1], turn), parts, strict=True):
                total += part
        return dq, *travelling[1], None, None


def _operands(q: Tensor, kv: Tensor, turn: int) -> list[Tensor]:
    k, v = kv[:, :, : kv.shape[2] // 2] if turn else kv
    return [each.transpose(1, 2) for each in (q, k, v)]
