"""A job as an ordinary training script, with a remedy's lines pasted in.

It shares no code with `fit`, and trains in a plain loop or with transformers' `Trainer`. Run as a
module on an emulated GPU, it prints what each of several such scripts takes. Torch is imported
late, since a remedy may have lines that come first.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import types
import warnings

STEPS = 5


class PastedCode:
    """A remedy's lines, cut at the comments that say where each part goes."""

    def __init__(self, code, **names):
        self.code, self.names = code, {"lr": 1e-4, **names}
        self._sections = re.split(r"^(?=# [A-Z].*:$)", code, flags=re.MULTILINE)

    def section(self, words):
        return "".join(each for each in self._sections if words in each.partition("\n")[0])

    def paste(self, words, **names):
        """Run the part with these words in its first line, and say whether there is one."""
        self.names.update(names)
        exec(self.section(words), self.names)
        return bool(self.section(words))

    def number(self, pattern, default=None):
        return int(found[1]) if (found := re.search(pattern, self.code)) else default

    @property
    def ranks(self):
        return self.number(r"# On (\d+) GPUs")


class Script:
    """The lines that `arguments` covers are left out. It is the text of a `TrainingArguments`."""

    def __init__(self, job, code, arguments=None, device="cuda", **loading):
        import torch

        self.job, self.device, self._arguments = job, device, arguments
        self.pasted = pasted = PastedCode(code, torch=torch, batch_size=job.batch, keywords={})
        pasted.paste("batch_size")
        pasted.paste("from_pretrained")
        self.batch_size = pasted.names["batch_size"]
        self.parts = pasted.number(r"number % (\d+)", job.accumulate)
        model, self._make_batch = _built(job, loading | pasted.names["keywords"])
        pasted.paste("before LoRA", model=model.train())
        if job.lora:
            pasted.names["model"] = _with_lora(pasted.names["model"], job)
        if arguments and "_checkpointing=True" in arguments:
            loop = r"^for .*\n( {8}.*\n)* {4}remedies\.checkpoint\(.*\n?"
            code = re.sub(loop, "", code, flags=re.MULTILINE)
            self.pasted = pasted = PastedCode(code, **pasted.names)
        pasted.paste("is loaded:")
        self.model = pasted.names["model"]

    def batch(self, size):
        """The model's inputs on the host: a tuple, or a dict of keywords."""
        return self._make_batch(size)

    def loop(self, batches, before_update=lambda: None):
        """The loop of transformers' tutorial, which keeps `outputs` until the next forward."""
        import torch

        pasted, model, job = self.pasted, self.model, self.job
        if not pasted.ranks:
            model.to(self.device)
        if not pasted.paste("your optimizer"):
            weights = [each for each in model.parameters() if each.requires_grad]
            pasted.names["optimizer"] = _optimizer(job, model, weights)
        optimizer = pasted.names["optimizer"]
        optimizer.register_step_pre_hook(lambda *_: before_update())
        low = re.search(r'autocast\("cuda", torch\.(\w+)', pasted.code)
        low = getattr(torch, low[1] if low else job.autocast or "", None)
        for number, batch in enumerate(batches, 1):
            with torch.autocast(self.device, low) if low else contextlib.nullcontext():
                outputs = model(**batch) if isinstance(batch, dict) else model(*batch)
                loss = _loss_of(outputs)
            pasted.names.update(loss=loss, number=number, batch=batch)
            if pasted.paste("before backward", outputs=outputs):
                outputs = pasted.names["outputs"]
            if not pasted.paste("backward and the update"):
                loss.backward()
                if number % job.accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()

    def trainer(self, batch, steps, before_update=lambda: None, **more):
        """Train on the examples of this batch, over and over."""
        import transformers

        class Callback(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                before_update()

        def arguments(**given):
            quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
            with warnings.catch_warnings(action="error"):  # as a deprecated form gives
                return transformers.TrainingArguments(
                    folder, max_steps=steps, remove_unused_columns=False, **given, **quiet, **more
                )

        def collated(examples):
            inputs = transformers.default_data_collator(examples)
            return inputs | ({"return_loss": True} if "return_loss" in inputs else {})

        rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        with tempfile.TemporaryDirectory() as folder:
            settings = eval(self._arguments, {"TrainingArguments": arguments})
            trainer = transformers.Trainer(
                self.model, settings, collated, train_dataset=rows, callbacks=[Callback()]
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()


def _built(job, loading):
    """The model on the host, unless it is quantized, and a function that makes a batch."""
    import torch

    source, _, name = job.target.partition(":")
    dtype = job.dtype and getattr(torch, job.dtype)
    if source == "hf":
        return _pretrained(job, name, ({"dtype": dtype} if dtype else {}) | loading)
    library = importlib.import_module(source)
    if source in ("timm", "torchvision"):
        model = library.create_model(name) if source == "timm" else library.models.get_model(name)
        return model.to(dtype), lambda size: (torch.empty(size, 3, 224, 224),)

    def built(size):
        model, args, *kwargs = getattr(library, name)(size, *([job.seq] if job.seq else []))
        return model.to(dtype), args or kwargs[0]

    return built(1)[0], lambda size: built(size)[1]


def _pretrained(job, folder, options):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    if job.quantize and "quantization_config" not in options:
        options["device_map"] = 0
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options.get("dtype", config.dtype),
        )
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, **options)

    def batch(size):
        inputs, vision = {}, getattr(config, "vision_config", config)
        if job.seq:
            tokens = torch.randint(3, config.get_text_config().vocab_size, (size, job.seq))
            inputs = {"input_ids": tokens, "labels": tokens}
        if side := getattr(vision, "image_size", None):
            inputs["pixel_values"] = torch.randn(size, 3, side, side)
            inputs["labels"] = torch.randint(config.num_labels, (size,))
        if config.model_type == "clip":
            del inputs["labels"]
            inputs["return_loss"] = [True] * size
        return inputs

    return model, batch


def _with_lora(model, job):
    import peft

    if job.quantize:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules="all-linear"))


def _optimizer(job, model, weights):
    import torch

    if job.optimizer == "adamw-8bit":  # as Trainer makes it
        optim = importlib.import_module("bitsandbytes").optim
        for table in (each for each in model.modules() if isinstance(each, torch.nn.Embedding)):
            manager = optim.GlobalOptimManager.get_instance()
            manager.register_module_override(table, "weight", {"optim_bits": 32})
        return optim.AdamW8bit(weights)
    return {
        "adamw": lambda: torch.optim.AdamW(weights),
        "adamw-fused": lambda: torch.optim.AdamW(weights, fused=True),
        "sgd": lambda: torch.optim.SGD(weights),
        "sgd-momentum": lambda: torch.optim.SGD(weights, momentum=0.9),
        "adafactor": lambda: torch.optim.Adafactor(weights),
    }[job.optimizer]()


def _loss_of(outputs):
    import torch

    if hasattr(outputs, "loss"):
        return outputs.loss
    if outputs.dim() == 0:
        return outputs
    classes = torch.zeros(len(outputs), dtype=torch.long, device=outputs.device)
    return torch.nn.functional.cross_entropy(outputs, classes)


def forked(function, *arguments):
    """Start a call in a fork. The function that is returned waits for its value."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            theirs.send((function(*arguments), None))
        except BaseException:
            theirs.send((None, traceback.format_exc()))
        finally:
            os._exit(0)  # after a failed backward, autograd's thread may still be at work
    theirs.close()

    def result():
        value, error = ours.recv()
        os.waitpid(child, 0)
        assert error is None, error
        return value

    return result


def _on_gpu(batch, dtype):
    import torch

    moved = {}  # labels may be the very tensor of the tokens
    for value in batch.values() if isinstance(batch, dict) else batch:
        if isinstance(value, torch.Tensor) and id(value) not in moved:
            moved[id(value)] = value.to("cuda", dtype if value.is_floating_point() else None)
    if isinstance(batch, dict):
        return {name: moved.get(id(value), value) for name, value in batch.items()}
    return tuple(moved[id(value)] for value in batch)


def _used_bytes(job, code, arguments):
    import torch

    from inspector.jobs.placement import Placement
    from inspector.runtime.ranks.playing import playing

    with contextlib.ExitStack() as stack:
        played = None
        if ranks := PastedCode(code).ranks:  # as torchrun would start the first of them
            os.environ.update(Placement(0, ranks).variables())
            played = stack.enter_context(playing(Placement(0, ranks)))
            torch.distributed.init_process_group("nccl")
        try:
            script = Script(job, code, arguments)
            if arguments:
                examples = script.batch_size * script.parts * (ranks or 1)
                script.trainer(script.batch(examples), STEPS)
            else:
                if not ranks:
                    script.model.to("cuda")
                is_half = "bfloat16" in code.partition("autocast")[0] or job.dtype
                dtype = getattr(torch, job.dtype or "bfloat16") if is_half else None
                batch = _on_gpu(script.batch(script.batch_size), dtype)
                script.loop([batch] * STEPS * script.parts)
        except torch.OutOfMemoryError:
            return None
        return {
            "reserved": torch.cuda.max_memory_reserved(),
            "allocated": torch.cuda.max_memory_allocated(),
            "nccl": played.nccl_bytes if played else 0,
        }


def main():
    job, scripts = types.SimpleNamespace(**json.loads(sys.argv[1])), json.loads(sys.argv[2])
    PastedCode(scripts[0][0]).paste("Before torch")
    if job.target.startswith("hf:") and len(scripts) > 1:  # so that the forks need not
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or looking for a GPU spoils a fork
        importlib.import_module("transformers.trainer")
        gc.freeze()
    print(json.dumps([forked(_used_bytes, job, *script)() for script in scripts]))


if __name__ == "__main__":
    main()
