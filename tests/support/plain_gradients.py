"""The gradients that an `hf:` job's plain script gets from one padded batch, on the CPU.

Run as a module, it prints how far those of several remedies' scripts are from the job's own.
"""

import functools
import json
import os
import sys
import tempfile
import types

import torch
import transformers

from tests.support.plain_script import PastedCode, Script, forked

TOKENS = 24


def _padded_batch(script, size):
    torch.manual_seed(0)
    batch = script.batch(size)
    if "input_ids" in batch:
        is_used = torch.arange(TOKENS) < torch.randint(3, TOKENS + 1, (size, 1))
        batch["attention_mask"] = is_used.long()
        if "labels" in batch:
            batch["labels"] = batch["labels"].masked_fill(~is_used, -100)
    return batch


def _gradient(job, code, arguments, rank=None, folder=None):
    if ranks := PastedCode(code).ranks:
        store = torch.distributed.FileStore(f"{folder}/store", ranks)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    torch.manual_seed(0)
    script, found = Script(job, code, arguments, "cpu", dtype=torch.float32), []
    for module in script.model.modules():  # no two ways to cut a batch draw the same masks
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and isinstance(module, torch.nn.Dropout))
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)

    def before_update():
        gradients = (each.grad for each in script.model.parameters() if each.grad is not None)
        found.append(torch.cat([(g.full_tensor() if ranks else g).flatten() for g in gradients]))

    whole = _padded_batch(script, job.batch)
    if arguments:
        script.trainer(whole, 1, before_update, use_cpu=True, max_grad_norm=0)
    else:
        starts = range(0, job.batch, script.batch_size)[rank :: ranks or 1]
        script.loop(
            ({name: x[n : n + script.batch_size] for name, x in whole.items()} for n in starts),
            before_update,
        )
    (gradient,) = found
    return gradient.numpy()


def gradient(job, code="", arguments=None):
    """In a fork, or with sharding in one for each rank."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(PastedCode(code).ranks or 1)
        results = [forked(_gradient, job, code, arguments, rank, folder) for rank in ranks]
        return torch.from_numpy([result() for result in results][0])  # noqa: RUF015


def main():
    job, scripts = types.SimpleNamespace(**json.loads(sys.argv[1])), json.loads(sys.argv[2])
    job.seq = job.seq and TOKENS
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    assert transformers.Trainer  # imported once, for all forks
    # Trainer is compared with Trainer. For GPT-2 it counts one token too many in each row.
    whole = f"TrainingArguments(per_device_train_batch_size={job.batch})"
    own = functools.cache(lambda arguments: gradient(job, "", arguments))
    pairs = ((gradient(job, code, given), own(given and whole)) for code, given in scripts)
    print(json.dumps([float((found - plain).norm() / plain.norm()) for found, plain in pairs]))


if __name__ == "__main__":
    main()
