"""Trains with DDP, on a GPU if there is one. The records have these line numbers."""

import models
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
model, (batch,) = models.mlp(batch=32 * (1 + torch.distributed.get_rank()))
model = torch.nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(10):
    model(batch.to(device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
