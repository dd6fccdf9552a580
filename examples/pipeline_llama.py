"""Pre-trains a Llama with a pipeline over FSDP2.

torchrun --nproc-per-node 8 pipeline_llama.py CONFIG_FOLDER --stages 4
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--stages", type=int, default=4)
parser.add_argument("--schedule", choices=["1F1B", "GPipe"], default="1F1B")
parser.add_argument("--micro-batches", type=int, default=8)
parser.add_argument("--seq", type=int, default=4096)
parser.add_argument("--steps", type=int, default=1000)
arguments = parser.parse_args()


class Stage(nn.Module):
    def __init__(self, llama, index, count):
        super().__init__()
        self.body, self.is_first, self.is_last = llama.model, index == 0, index == count - 1
        layers = len(self.body.layers)
        self.body.layers = self.body.layers[index * layers // count : (index + 1) * layers // count]
        self.head = llama.lm_head if self.is_last else nn.Identity()
        if not self.is_first:
            self.body.embed_tokens = None
        if not self.is_last:
            self.body.norm = nn.Identity()

    def forward(self, x):
        given = {"input_ids" if self.is_first else "inputs_embeds": x}
        return self.head(self.body(**given).last_hidden_state)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl")
shape = arguments.stages, dist.get_world_size() // arguments.stages
mesh = init_device_mesh("cuda", shape, mesh_dim_names=("pp", "dp"))
index = mesh.get_local_rank("pp")

config = AutoConfig.from_pretrained(arguments.config, use_cache=False)
with torch.device("meta"):
    llama = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
model = Stage(llama, index, arguments.stages)
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for unit in (*model.body.layers, model):
    fully_shard(unit, mesh=mesh["dp"], mp_policy=policy)
model.to_empty(device=device)
model.apply(llama._init_weights)

stage = pipelining.PipelineStage(model, index, arguments.stages, device, group=mesh.get_group("pp"))
kind = getattr(pipelining, f"Schedule{arguments.schedule}")
schedule = kind(stage, arguments.micro_batches, loss_fn=loss_of)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
for _ in range(arguments.steps):
    tokens = torch.randint(config.vocab_size, (arguments.micro_batches, arguments.seq)).to(device)
    if model.is_first:
        schedule.step(tokens)
    else:
        schedule.step(target=tokens if model.is_last else None, return_outputs=False)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
