"""The fused kernels: the loss, rotation, softmax, the experts' shuffles and the optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class _OnePass(torch.autograd.Function):
    """A kernel that writes a new tensor of its operand's size both ways, and keeps nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone(memory_format=torch.contiguous_format)


def apply_rotary_pos_emb(x: Tensor, freqs: Tensor, **_: Any) -> Tensor:
    return _OnePass.apply(x)


def moe_sort_chunks_by_index(x: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    return _OnePass.apply(x)


def moe_sort_chunks_by_index_with_probs(x: Tensor, probs: Tensor, *_: Tensor) -> Any:
    return _OnePass.apply(x), _OnePass.apply(probs)


class _Shuffle(torch.autograd.Function):
    """Copies each token to its experts' rows, or adds those rows up. It keeps only their map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, tokens: int, spreads: bool) -> Tensor:
        ctx.reverse = token_of_row, tokens, not spreads
        if spreads:
            return x.index_select(0, token_of_row)
        return x.new_zeros(tokens, x.shape[1]).index_add_(0, token_of_row, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Shuffle.apply(grad, *ctx.reverse), None, None, None


def moe_permute(x: Tensor, routing_map: Tensor, num_out_tokens: int) -> tuple[Tensor, Tensor]:
    token_of_row = torch.arange(int(num_out_tokens), device=x.device) % len(x)
    return _Shuffle.apply(x, token_of_row, len(x), True), token_of_row


def moe_permute_with_probs(x: Tensor, probs: Tensor, *args: Any, **kwargs: Any) -> Any:
    rows, token_of_row = moe_permute(x, *args, **kwargs)
    return rows, probs.flatten().index_select(0, token_of_row), token_of_row


def moe_unpermute(x: Tensor, token_of_row: Tensor, restore_shape: torch.Size, **_: Any) -> Tensor:
    return _Shuffle.apply(x, token_of_row, restore_shape[0], False)


class _CrossEntropy(torch.autograd.Function):
    """One pass finds each row's sums. Two more turn the logits into their gradient, in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, group: Any) -> Tensor:
        ctx.logits = logits = logits.detach()
        largest = logits.amax(-1).float()
        if group.size() > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        logits.data.exp_()
        return largest

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits = vars(ctx).pop("logits")
        return logits.mul_(grad.unsqueeze(-1).to(logits.dtype)), None


def parallel_cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, reduces: bool, group: Any, *_: Any
) -> Tensor:
    return _CrossEntropy.apply(logits, group)


def softmax(scores: Tensor, *_: Any) -> Tensor:
    return scores.softmax(-1)


def softmax_backward(grad: Tensor, weights: Tensor, *_: Any) -> Tensor:
    """The kernel writes over the gradient that it is given."""
    return grad.contiguous().mul_(weights)


class FusedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        weights = softmax(scores)
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return softmax_backward(grad, *ctx.saved_tensors)


class ApexNorm:
    """Megatron reads the signature of `forward`, and calls `apply`."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, shape: torch.Size, eps: float) -> Tensor:
        return F.layer_norm(x, shape, weight, bias, eps)

    apply = forward


class FusedAdam(torch.optim.AdamW):
    def __init__(self, params: Any, adam_w_mode: bool = True, **options: Any) -> None:
        super().__init__(params, fused=True, **options)


def multi_tensor_applier(kernel: Callable[..., Any], overflow: Tensor, *args: Any) -> Any:
    return kernel(*args)


def multi_tensor_l2norm(lists: list[list[Tensor]], per_tensor: bool) -> tuple[Tensor, None]:
    return torch.nn.utils.get_total_norm(lists[0], foreach=True).float().reshape(1), None


def multi_tensor_scale(lists: list[list[Tensor]], scale: float) -> None:
    sources, targets = lists
    if sources is targets:
        torch._foreach_mul_(targets, scale)
    else:
        torch._foreach_copy_(targets, sources)
