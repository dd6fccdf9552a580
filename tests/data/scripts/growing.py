"""Runs out of memory in its second step. The records have these line numbers."""

import models
import torch

model = models.mlp()[0].cuda()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
for rows in (1000, 10_000_000):
    model(torch.ones(rows, 64, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
