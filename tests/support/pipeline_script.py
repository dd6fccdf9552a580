"""An ordinary script for a pipeline: `pipeline_script.py KIND`, as in "1F1B+fsdp" or "by_hand"."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh

from tests.support.rank_script import ROWS, SEQ, WIDTH, WORDS, Block

MICRO_BATCHES = 4


def layers_of(stage, stages):
    first = [nn.Embedding(WORDS, WIDTH)] * (stage == 0)
    last = [nn.Linear(WIDTH, WORDS, bias=False)] * (stage == stages - 1)
    return nn.Sequential(*first, Block(), *last)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def by_hand(device):
    """1F1B with blocking calls and batches of two, on the group of all ranks."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    model, waiting = layers_of(rank, last + 1).to(device), []

    def swap(peer, sent=None, receives=True):
        if not 0 <= peer <= last:
            return None
        got = torch.empty(ROWS, SEQ, WIDTH, device=device) if receives else None
        calls = [(dist.isend, sent), (dist.irecv, got)]
        calls = [dist.P2POp(call, tensor, peer) for call, tensor in calls if tensor is not None]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        return got

    def forward(received, tokens):
        source = tokens if rank == 0 else received.requires_grad_()
        output = loss_of(model(source), tokens) if rank == last else model(source)
        waiting.append((source, output))
        return output.detach()

    def backward(gradient):
        source, output = waiting.pop(0)
        output.backward(gradient)
        return source.grad

    def run(tokens):
        parts, warmup = tokens.chunk(MICRO_BATCHES), last - rank
        for part in parts[:warmup]:
            dist.send(forward(swap(rank - 1), part), rank + 1)
        received = swap(rank - 1)
        for number, part in enumerate(parts[warmup:], warmup + 1):
            gradient = backward(swap(rank + 1, forward(received, part)))
            received = swap(rank - 1, gradient, receives=number < MICRO_BATCHES)
        for _ in range(warmup):
            swap(rank - 1, backward(swap(rank + 1)), receives=False)

    return [model], run


def by_torch(name, extras, device):
    ranks = dist.get_world_size()
    shape = (ranks // 2, 2) if "fsdp" in extras else (ranks, 1)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp"))
    group, own, size = mesh.get_group("pp"), mesh.get_local_rank("pp"), shape[0]
    is_single = name in ("GPipe", "1F1B")
    second = 2 * size - 1 - own if name.startswith("ZBV") else own + size
    indices, count = ([own], size) if is_single else ([own, second], 2 * size)
    if "traced" in extras:
        whole = nn.Sequential(*(layers_of(index, count) for index in range(count))).to(device)
        cuts = {str(index): pipelining.SplitPoint.BEGINNING for index in range(1, count)}
        example = torch.zeros(ROWS, SEQ, dtype=torch.long, device=device)
        stages = [
            pipelining.pipeline(whole, (example,), split_spec=cuts).build_stage(own, device, group)
        ]
        models = [stages[0].submod]
    else:
        models = [layers_of(index, count).to(device) for index in indices]
        for model in models if "fsdp" in extras else ():
            for unit in (*(each for each in model if isinstance(each, Block)), model):
                fsdp.fully_shard(unit, mesh=mesh["dp"])
        stages = [
            pipelining.PipelineStage(model, index, count, device, group=group)
            for model, index in zip(models, indices, strict=True)
        ]
    kind = getattr(pipelining, f"Schedule{name}")
    schedule = kind(stages[0] if is_single else stages, MICRO_BATCHES, loss_fn=loss_of)

    def run(tokens):
        schedule.step(*[tokens] * (0 in indices), target=tokens if count - 1 in indices else None)

    return models, run


def build(kind, device):
    torch.manual_seed(0)
    name, *extras = kind.split("+")
    models, run = by_hand(device) if name == "by_hand" else by_torch(name, extras, device)
    model = nn.ModuleList(models)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    tokens = torch.randint(WORDS, (MICRO_BATCHES * ROWS, SEQ), device=device)

    def step():
        run(tokens)
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def main(kind):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    step = build(kind, device)[2]
    for _ in range(3):
        step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
