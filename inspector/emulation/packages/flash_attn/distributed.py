"""`flash_attn.utils.distributed`: collectives along the first dimension, with gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["all_gather", "reduce_scatter"]

_Collective = Callable[[Tensor, Any], Tensor]


def _gathered(part: Tensor, group: Any) -> Tensor:
    whole = part.new_empty(len(part) * dist.get_world_size(group), *part.shape[1:])
    dist.all_gather_into_tensor(whole, part.contiguous(), group)
    return whole


def _scattered(whole: Tensor, group: Any) -> Tensor:
    part = whole.new_empty(len(whole) // dist.get_world_size(group), *whole.shape[1:])
    dist.reduce_scatter_tensor(part, whole.contiguous(), group=group)
    return part


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, there: _Collective, back: _Collective) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradient, ctx.group), None, None, None


def all_gather(x: Tensor, process_group: Any) -> Tensor:
    return _Exchange.apply(x, process_group, _gathered, _scattered)


def reduce_scatter(x: Tensor, process_group: Any) -> Tensor:
    return _Exchange.apply(x, process_group, _scattered, _gathered)
