"""Splitting a target's experts among ranks, with all-to-alls that take each token to its experts.

A layer of experts is a module whose own weights are stacked, one for each expert, and which is
called with the tokens, each token's experts and their weights. Those of transformers are.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from inspector.results.errors import InspectorError, listed

_COUNTS = ("num_experts", "num_local_experts", "n_experts", "n_routed_experts")


def expert_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _experts_in(module)]


def expert_count(model: nn.Module) -> int:
    """The experts of a layer, or 0. If layers differ, the most ranks that divide them all."""
    return math.gcd(*map(_experts_in, expert_layers(model)))


def expert_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [weight for layer in expert_layers(model) for weight in layer.parameters(recurse=False)]


def split_experts(model: nn.Module, group: dist.ProcessGroup) -> list[nn.Module]:
    """Leave each layer with this rank's experts, and return the layers."""
    layers, ranks = expert_layers(model), group.size()
    if not layers:
        raise InspectorError(
            "--shard ep found no experts to split. It needs modules as transformers has them, with "
            "3-D weights and a forward(tokens, top_k_index, top_k_weights). Leave ep out, or use "
            "`inspector watch` on a script that sends the tokens itself."
        )
    if (count := expert_count(model)) % ranks:
        fitting = (str(n) for n in range(1, count + 1) if count % n == 0)
        raise InspectorError(
            f"ep={ranks} does not divide the model's {count} experts. Give ep "
            f"{listed(fitting, 'or')}."
        )
    if any(getattr(module, "base_layer", None) in layers for module in model.modules()):
        raise InspectorError(
            "--shard ep cannot split experts that have LoRA adapters. Use --shard fsdp, or leave "
            "--lora out."
        )
    for layer in layers:
        whole = _experts_in(layer)
        for name, weight in list(layer.named_parameters(recurse=False)):
            own = weight.detach().chunk(ranks)[group.rank()].clone()
            setattr(layer, name, nn.Parameter(own, weight.requires_grad))
        for name in _COUNTS:
            if vars(layer).get(name) == whole:
                setattr(layer, name, whole // ranks)
        layer.forward = _Dispatcher(layer.forward, whole, group)
    return layers


def _experts_in(module: nn.Module) -> int:
    weights = [w for w in module.parameters(recurse=False) if not nn.parameter.is_lazy(w)]
    if not any(weight.dim() == 3 for weight in weights):
        return 0
    is_named = "expert" in type(module).__name__.lower() or vars(module).keys() & set(_COUNTS)
    first, *others = {weight.shape[:1] for weight in weights}
    is_routed = len(inspect.signature(module.forward).parameters) == 3
    return first[0] if is_named and is_routed and not others else 0


class _Dispatcher:
    """In place of a layer's forward. The layer itself sees tokens that have chosen one expert."""

    def __init__(
        self, forward: Callable[..., Tensor], experts: int, group: dist.ProcessGroup
    ) -> None:
        self._forward, self._experts, self._group = forward, experts, group
        self._signature = inspect.signature(forward)

    @torch.compiler.disable  # each call has other sizes
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        tokens, chosen, weights = self._signature.bind(*args, **kwargs).args
        if chosen.is_floating_point() or chosen.shape != weights.shape:
            raise InspectorError(
                "--shard ep needs experts that are called with the tokens, the indices of each "
                "token's experts and a weight for each index. Leave ep out, or use "
                "`inspector watch` on a script that sends the tokens itself."
            )
        rows, group = tokens.flatten(0, -2), self._group
        experts, order = chosen.flatten().sort(stable=True)
        sources = order // chosen.shape[-1]

        counts = experts.new_zeros(self._experts).scatter_add_(0, experts, torch.ones_like(experts))
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = torch.stack([counts, arriving]).view(2, group.size(), -1).sum(2).tolist()

        own = torch.arange(self._experts, device=counts.device) % (self._experts // group.size())
        results = self._run(
            _AllToAll.apply(rows[sources], received, sent, group),
            own.repeat_interleave(arriving, output_size=sum(received)),
            _AllToAll.apply(weights.flatten()[order], received, sent, group),
        )
        results = _AllToAll.apply(results, sent, received, group)
        # Unlike `index_add`, this keeps only the indices for backward.
        summed = results.new_zeros(len(rows), results.shape[1])
        summed.index_put_((sources,), results, accumulate=True)
        return summed if tokens.dim() == 2 else summed.view(*tokens.shape[:-1], -1)

    def _run(self, rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if len(rows):
            return self._forward(rows, experts[:, None], weights[:, None])
        # A rank without tokens still takes part in backward's collectives.
        padded = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (rows, experts, weights))
        return self._run(*padded)[:0]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, received: list[int], sent: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = sent, received, group
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
