"""For torchrun: split experts give the outputs and the gradients of whole ones."""

import copy

import torch
import torch.distributed as dist
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from inspector.runtime.ranks.expert_parallel import split_experts

WIDTH, EXPERTS, TOKENS = 16, 8, 12


def check(implementation, chosen_among):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    config = GptOssConfig(hidden_size=WIDTH, intermediate_size=WIDTH, num_local_experts=EXPERTS)
    config._experts_implementation = implementation
    whole = GptOssExperts(config)
    for weight in whole.parameters():
        weight.data.normal_(std=0.2)
    (split,) = split_experts(copy.deepcopy(whole), dist.group.WORLD)
    tokens = torch.randn(ranks * TOKENS, WIDTH, requires_grad=True)
    weights, chosen = torch.rand(ranks * TOKENS, chosen_among).topk(2)
    inputs, own = (tokens, weights.requires_grad_()), slice(rank * TOKENS, (rank + 1) * TOKENS)

    expected, output = whole(tokens, chosen, weights), split(tokens[own], chosen[own], weights[own])
    torch.testing.assert_close(output, expected[own])
    wanted = torch.autograd.grad(expected.square().sum(), [*inputs, *whole.parameters()])
    found = torch.autograd.grad(output.square().sum(), [*inputs, *split.parameters()])
    for position, (gradient, truth) in enumerate(zip(found, wanted, strict=True)):
        mine = gradient[own] if position < len(inputs) else gradient
        torch.testing.assert_close(mine, truth.chunk(ranks)[rank])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for implementation in ("eager", "grouped_mm"):
        check(implementation, EXPERTS)
        check(implementation, 3)  # the last rank gets no tokens
    dist.destroy_process_group()
