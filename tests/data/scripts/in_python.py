"""Saves what `inspect` and `track` find on a device. The records have these line numbers."""

import sys

import inspector

device = sys.argv[1]
if device == "cuda":
    inspector.emulate("a100-80gb")

import models  # noqa: E402
import torch  # noqa: E402

torch.backends.mkldnn.enabled = False  # its workspaces depend on the processor


def built(factory, **keywords):
    torch.manual_seed(0)
    model, (batch,) = factory(**keywords)
    return model.to(device), batch.to(device)


def track(name, model, batch, optimizer, warmup=1, micro_batches=1, steps=1, autocast=False):
    def step():
        for _ in range(micro_batches):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = model(batch).sum()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    optimizer = optimizer(model.parameters())
    for _ in range(warmup):
        step()
    with inspector.track(model, optimizer) as run:
        for _ in range(steps):
            step()
    run.save(f"out/track {name}.json")


JOBS = {
    "mlp": built(models.mlp),
    "convnet": built(models.convnet),
    "transformer": built(models.transformer),
    "checkpointing": built(models.transformer, checkpointing=True),
}
for name, (model, batch) in JOBS.items():
    inspector.inspect(model, batch, timing=False).save(f"out/inspect {name}.json")
    track(name, model, batch, torch.optim.AdamW)
track("first step", *built(models.mlp), torch.optim.Adam, warmup=0)
track("accumulation", *built(models.mlp), torch.optim.RMSprop, micro_batches=3)
track("two steps", *built(models.convnet), torch.optim.SGD, steps=2)
track("autocast", *built(models.mlp), torch.optim.SGD, autocast=True)
