"""A job as an ordinary training script, with a remedy's lines pasted in.

It shares no code with `fit`. It runs in a new process on an emulated GPU.
"""

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
from typing import NamedTuple

from tests.support import script_oracle

STEPS = 5


class PlainJob(NamedTuple):
    target: str  # hf:FOLDER of a language model, timm:NAME, torchvision:NAME or module:function
    gpu: str
    batch: int
    seq: int | None = None
    largest: str = "batch"
    dtype: str | None = None
    autocast: str | None = None
    optimizer: str = "adamw"
    accumulate: int = 1
    lora: int | None = None
    quantize: str | None = None
    gpu_memory: str | None = None

    def fit(self, folder, *more):
        """What `inspector fit --json` prints."""
        given = {k: v for k, v in self._asdict().items() if k != "target" and v is not None}
        flags = (text for k, v in given.items() for text in (f"--{k.replace('_', '-')}", v))
        done = _inspector(folder, "fit", self.target, *flags, *more, "--json")
        assert done.stdout, done.stderr
        answer = json.loads(done.stdout)
        assert done.returncode == (not answer["fits"]), done.stderr
        return answer

    def reserved_bytes(self, folder, code=""):
        """None if it runs out of memory."""
        gpu = ["--gpu", self.gpu, *(["--gpu-memory", self.gpu_memory] if self.gpu_memory else [])]
        script = sys.executable, "-m", __name__, json.dumps(self), code
        done = _inspector(folder, "emulate", *gpu, "--", *script)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])


def _inspector(folder, *arguments):
    command = [sys.executable, "-m", "inspector", *map(str, arguments)]
    variables = script_oracle.environment("any") | {"USE_HUB_KERNELS": "0"}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def _language_model(job, torch):
    import transformers

    from inspector.emulation.pretrained import load_shapes_only

    load_shapes_only()
    options = {"dtype": getattr(torch, job.dtype or "float32"), "use_cache": False}
    if job.quantize:
        options["device_map"] = 0
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=options["dtype"]
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(job.target[3:], **options)
    tokens = torch.randint(1, model.config.vocab_size, (job.batch, job.seq))
    return model, (), {"input_ids": tokens, "labels": tokens}


def _built(job, torch):
    source, _, name = job.target.partition(":")
    if source == "hf":
        return _language_model(job, torch)
    library = importlib.import_module(source)
    if source in ("timm", "torchvision"):
        model = library.create_model(name) if source == "timm" else library.models.get_model(name)
        return model, (torch.empty(job.batch, 3, 224, 224),), {}
    return (*getattr(library, name)(batch=job.batch, **({"seq": job.seq} if job.seq else {})), {})[
        :3
    ]


def _optimizer(job, model, weights, torch):
    if job.optimizer == "adamw-8bit":
        optim = importlib.import_module("bitsandbytes").optim
        manager = optim.GlobalOptimManager.get_instance()
        for module in model.modules():  # as transformers' Trainer does
            if isinstance(module, torch.nn.Embedding):
                manager.register_module_override(module, "weight", {"optim_bits": 32})
        return optim.AdamW8bit(weights)
    return {
        "adamw": lambda: torch.optim.AdamW(weights),
        "adamw-fused": lambda: torch.optim.AdamW(weights, fused=True),
        "sgd": lambda: torch.optim.SGD(weights),
        "sgd-momentum": lambda: torch.optim.SGD(weights, momentum=0.9),
        "adafactor": lambda: torch.optim.Adafactor(weights),
    }[job.optimizer]()


def _loss_of(output):
    return output.loss if hasattr(output, "loss") else output.sum()


def _train(job, code):
    names = {"lr": 1e-4}
    sections = re.split(r"^(?=# [A-Z].*:$)", code, flags=re.MULTILINE)

    def paste(words):
        found = [each for each in sections if words in each.partition("\n")[0]]
        for each in found:
            exec(each, names)
        return bool(found)

    paste("batch_size")
    paste("Before torch")
    import torch

    job = job._replace(batch=names.get("batch_size", job.batch))
    model, args, kwargs = _built(job, torch)
    dtype, moved = job.dtype and getattr(torch, job.dtype), {}
    if not job.quantize:
        model.to("cuda", dtype)
    for tensor in (*args, *kwargs.values()):
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor.to("cuda", dtype if tensor.is_floating_point() else None)
    args, kwargs = [moved[id(x)] for x in args], {k: moved[id(x)] for k, x in kwargs.items()}
    if job.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules="all-linear"))
    names["model"] = model.train()
    paste("is loaded")
    model = names["model"]
    if not paste("your optimizer"):
        names["optimizer"] = _optimizer(
            job, model, [w for w in model.parameters() if w.requires_grad], torch
        )
    pasted = re.search(r"number % (\d+)", code)
    for number in range(1, (3 * int(pasted[1]) if pasted else STEPS * job.accumulate) + 1):
        low = job.autocast and getattr(torch, job.autocast)
        with torch.autocast("cuda", low) if low else contextlib.nullcontext():
            loss = _loss_of(model(*args, **kwargs))
        names.update(loss=loss, number=number)
        if not paste("backward and the update"):
            loss.backward()
            if number % job.accumulate == 0:
                names["optimizer"].step()
                names["optimizer"].zero_grad()
    return torch.cuda.max_memory_reserved()


if __name__ == "__main__":
    try:
        print(_train(PlainJob(*json.loads(sys.argv[1])), sys.argv[2]))
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        print("null")
    sys.stdout.flush()
    os._exit(0)  # after a failed backward, autograd's thread may still be at work
