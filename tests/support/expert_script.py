"""An ordinary script with experts across ranks: `expert_script.py KIND [STEPS]`.

`KIND` is like "experts+gathered+checkpoint", and says how the tokens reach their experts.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

WIDTH, HIDDEN, EXPERTS, CHOICES, LAYERS, TOKENS = 64, 256, 16, 2, 2, 1536
CAPACITY = 1.25


class Layer(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.kinds, self.ranks = kinds, dist.get_world_size()
        self.own = EXPERTS // self.ranks
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.router.bias.data = torch.linspace(-0.2, 0.2, EXPERTS)  # the last rank is the busiest
        self.up = nn.Parameter(torch.randn(self.own, WIDTH, HIDDEN) / 8)
        self.down = nn.Parameter(torch.randn(self.own, HIDDEN, WIDTH) / 16)

    def forward(self, x):
        if "checkpoint" in self.kinds:
            return checkpoint(self.route, x, use_reentrant=False)
        return self.route(x)

    def route(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(CHOICES)
        if "turns" in self.kinds:  # expert 1 is on rank 1
            chosen = chosen % self.ranks * self.own + chosen // self.ranks
        experts, order = chosen.flatten().sort(stable=True)
        counts = torch.bincount(experts, minlength=EXPERTS)
        places = torch.arange(len(order), device=x.device) - (counts.cumsum(0) - counts)[experts]
        capacity = int(CAPACITY * len(order) / EXPERTS)
        if self.kinds & {"dropping", "fixed"}:
            experts, order, places = (each[places < capacity] for each in (experts, order, places))
            counts = counts.clamp(max=capacity)
        rows = x[order // CHOICES]
        if "padded" in self.kinds:
            dist.all_reduce(most := counts.max(), dist.ReduceOp.MAX)
            capacity = int(most)
        if self.kinds & {"padded", "fixed"}:
            slots = experts * capacity + places
            rows = self.padded(x.new_zeros(EXPERTS * capacity, WIDTH).index_put((slots,), rows))[
                slots
            ]
        else:
            rows = self.counted(rows, counts)
        return x.index_add(0, order // CHOICES, rows * weights.flatten()[order, None])

    def padded(self, rows):
        rows = exchange(rows).view(self.ranks, self.own, -1, WIDTH).transpose(0, 1)
        rows = F.gelu(rows.flatten(1, 2) @ self.up) @ self.down
        return exchange(rows.unflatten(1, (self.ranks, -1)).transpose(0, 1).flatten(0, 2))

    def counted(self, rows, counts):
        if "gathered" in self.kinds:
            everyones = counts.new_empty(self.ranks * EXPERTS)
            dist.all_gather_into_tensor(everyones, counts)
            arriving = everyones.view(self.ranks, self.ranks, -1)[:, dist.get_rank()]
        else:
            arriving = counts.new_empty(self.ranks, self.own)
            dist.all_to_all_single(arriving, counts.view(self.ranks, -1))
        sent, received = counts.view(self.ranks, -1).sum(1).tolist(), arriving.sum(1).tolist()
        rows = exchange(rows, received, sent)
        experts = torch.arange(EXPERTS, device=rows.device).repeat_interleave(arriving.flatten())
        order = (experts % self.own).argsort(stable=True)
        groups = rows[order].split(arriving.sum(0).tolist())
        results = [F.gelu(each @ self.up[n]) @ self.down[n] for n, each in enumerate(groups)]
        return exchange(torch.cat(results)[order.argsort()], sent, received)


def exchange(rows, received=None, sent=None):
    arriving = functional.all_to_all_single_autograd(rows, received, sent, dist.group.WORLD)
    return functional.wait_tensor(arriving)


def build(kind, device):
    kinds = set(kind.split("+"))
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(*(Layer(kinds) for _ in range(LAYERS))).to(device)
    experts = {name: w for name, w in model.named_parameters() if "router" not in name}
    if "fsdp" in kinds:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh, ignored_params={*experts.values()})
    else:
        DDP._set_params_and_buffers_to_ignore_for_model(model, [*experts])
        model = DDP(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, foreach=False)
    tokens = torch.randn(TOKENS, WIDTH, device=device)

    def step():
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def main(kind, steps=3):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    step = build(kind, device)[2]
    for _ in range(int(steps)):
        step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
