"""An ordinary script that splits its sequence among ranks: `sequence_script.py KIND`."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import set_rotate_method

WIDTH, HIDDEN, HEAD, LAYERS, WORDS, TOKENS = 256, 1024, 32, 2, 512, 4096


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by):
        ctx.by, rank, ranks = by, dist.get_rank(), dist.get_world_size()
        arriving = torch.empty_like(x := x.contiguous())
        send = dist.P2POp(dist.isend, x, (rank + by) % ranks)
        receive = dist.P2POp(dist.irecv, arriving, (rank - by) % ranks)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return arriving

    @staticmethod
    def backward(ctx, gradient):
        return Rotate.apply(gradient, -ctx.by), None


def ring(q, k, v):
    pairs = [torch.stack([k, v])]
    for _ in range(dist.get_world_size() - 1):
        pairs.append(Rotate.apply(pairs[-1], 1))
    return F.scaled_dot_product_attention(q, *torch.cat(pairs, 3))


def ulysses(q, k, v):
    def swapped(x, split, joined):
        parts = torch.stack(x.chunk(dist.get_world_size(), split))
        arriving = differentiable.all_to_all_single(torch.empty_like(parts), parts)
        return torch.cat(arriving.unbind(), joined)

    return swapped(F.scaled_dot_product_attention(*(swapped(x, 1, 2) for x in (q, k, v))), 2, 1)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.attend = attend

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.o(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention(attend)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def split_layers(model, mesh):
    """Tensor parallelism, with the sequence split between its layers and the logits by word."""
    columns, rows, split = parallel.ColwiseParallel, parallel.RowwiseParallel, Shard(1)
    plan = {f"attention.{name}": columns() for name in "qkv"}
    plan["attention"] = parallel.PrepareModuleInput(
        input_layouts=split, desired_input_layouts=Replicate()
    )
    plan |= {name: parallel.SequenceParallel() for name in ("norm1", "norm2")}
    plan |= {name: rows(output_layouts=split) for name in ("attention.o", "mlp.2")}
    plan["mlp.0"] = columns(input_layouts=split)
    for block in model[1:-1]:
        parallel.parallelize_module(block, mesh, plan)
    first = rows(input_layouts=Replicate(), output_layouts=split)
    last = columns(input_layouts=split, use_local_output=False)
    parallel.parallelize_module(model, mesh, {"0": first, str(LAYERS + 1): last})


def main(kind):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    blocks = (Block({"ring": ring, "ulysses": ulysses}.get(kind, causal)) for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
    model.to("cuda", torch.bfloat16)
    if kind == "sequence":
        split_layers(model, mesh)
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    for _ in range(3):
        tokens, context = torch.randint(WORDS, (1, TOKENS), device="cuda"), contextlib.nullcontext()
        if kind in ("ring", "ulysses"):
            tokens = tokens.chunk(mesh.size(), 1)[dist.get_rank()]
        elif kind == "sequence":
            context = parallel.loss_parallel()
        elif kind != "whole":
            set_rotate_method(kind)
            context = context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[1])
        with context:
            F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
