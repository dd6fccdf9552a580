"""Leaks by a variable, by a graph and by a cycle. The records have these line numbers."""

import gc

import models
import torch

gc.disable()  # so that the cycles last, however many objects Python makes
model, (batch,) = models.mlp()
model, batch = model.cuda(), batch.cuda()
optimizer = torch.optim.Adam(model.parameters())
outputs, scores = [], []
for _ in range(10):
    output = model(batch)
    output.square().mean().backward()
    outputs.append(output.detach())
    scores.append(model[0](batch).tanh().mean())
    cycle = {"tensor": torch.zeros(4096, device="cuda")}
    cycle["self"] = cycle
    optimizer.step()
    optimizer.zero_grad()
