"""A remedy in words, and as lines to paste. It is what sets its job apart from the user's."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from inspector.jobs.job import Job
from inspector.results.errors import listed
from inspector.runtime.workloads.optimizers import find_optimizer
from inspector.runtime.workloads.workload import parse_dtype
from inspector.studies.fit.job import ModelStructure

# The comments that say where each part goes.
AT_THE_TOP = "# Before torch is imported:"
IN_LOADING = "# Load the model with these keywords of from_pretrained:"
AFTER_LOADING = "# Once `model` is loaded:"
FOR_THE_OPTIMIZER = "# In place of your optimizer, with your `lr`:"
AROUND_FORWARD = "# Around forward and the loss:"
IN_THE_LOOP = "# In place of backward and the update, with `number` counting batches from 1:"

_TRAINERS_OPTIMIZERS = {
    "adamw": "adamw_torch",
    "adamw-foreach": "adamw_torch",
    "adamw-fused": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "sgd": "sgd",
}


class Remedy:
    def __init__(self, base: Job, job: Job, anatomy: ModelStructure | None) -> None:
        """`anatomy` is of the remedy's model."""
        self._base, self._job, self._anatomy = base, job, anatomy
        before, after = ({**vars(each), **each.keywords, **each.remedies} for each in (base, job))
        self.settings = {
            name: value
            for name, value in after.items()
            if value != before.get(name) and not isinstance(value, Mapping)
        }
        self._is_sharded = bool(self.settings.keys() & {"ranks", "shard"})

    @property
    def changes_results(self) -> bool:
        changed = self.settings.keys()
        mixes = self._anatomy is not None and self._anatomy.mixes_examples
        is_8bit = "optimizer" in changed and self._job.optimizer.endswith("8bit")
        return (
            bool(changed & {"dtype", "autocast", "lora", "quantize"})
            or is_8bit
            or (mixes and "batch" in changed)
        )

    @property
    def needs_other_hardware(self) -> bool:
        return self._is_sharded or "gpu" in self.settings

    def words(self) -> str:
        return listed(self._phrases(), "and")

    def _phrases(self) -> Iterator[str]:
        job, changed = self._job, self.settings
        batch = job.keywords.get("batch")
        if "gpu" in changed:
            yield f"a larger GPU: {job.gpu}"
        if self._is_sharded:
            growth = _examples(job) // _examples(self._base)
            each = f", each at batch {batch}" * ("batch" in changed)
            yield (
                f"sharding with FSDP over {job.ranks} GPUs{each}"
                + f" ({growth} times the whole batch)" * (growth > 1)
            )
        elif "batch" in changed:
            yield f"batch {batch}" + (
                " at a time" if job.generate else f" with accumulation over {job.accumulate}"
            )
        if "dtype" in changed:
            yield f"weights in {job.dtype}"
        if changed.get("autocast"):
            yield f"autocast to {job.autocast}"
        if "quantize" in changed:
            yield f"weights quantized to {changed['quantize']}"
        if "lora" in changed:
            yield f"LoRA of rank {changed['lora']}"
        if "optimizer" in changed:
            yield "an 8-bit optimizer" if job.optimizer.endswith("8bit") else "a fused optimizer"
        if "expandable" in job.remedies:
            yield "expandable segments"
        if "chunk_loss" in job.remedies:
            yield "a chunked loss"
        if job.remedies.get("checkpointed", 0) and self._anatomy:
            count = len(self._anatomy.blocks)
            whole = "both" if count == 2 else f"all {count}"
            some = (
                whole
                if job.remedies.get("checkpointed", 0) == count
                else f"{job.remedies['checkpointed']} of {count}"
            )
            yield f"checkpointing {some} blocks" + " with offloading" * ("offload" in job.remedies)
        if "chunk_tokens" in job.remedies:
            yield "chunked MLPs and norms"

    def code(self) -> str:
        sections = {
            AT_THE_TOP: self._environment(),
            IN_LOADING: self._loading(),
            AFTER_LOADING: [*self._converting(), *self._remedies(), *self._sharding()],
            FOR_THE_OPTIMIZER: self._optimizer(),
            AROUND_FORWARD: self._autocast(),
            IN_THE_LOOP: self._loop(),
        }
        parts = ["\n".join([comment, *lines]) for comment, lines in sections.items() if lines]
        if "batch" in self.settings:
            parts.insert(0, f"batch_size = {self.settings['batch']}")
        if "gpu" in self.settings:
            parts.append(f"# Run it as it is, on {self._job.gpu}.")
        return "\n".join(parts)

    def _environment(self) -> list[str]:
        setting = 'os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"'
        return ["import os", setting] * ("expandable" in self._job.remedies)

    def _loading(self) -> list[str]:
        if "quantize" not in self.settings:
            return []
        dtype = f"torch.{_dtype(self._job.dtype)}"
        return [
            "import transformers",
            "four_bits = transformers.BitsAndBytesConfig(",
            f'    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={dtype}',
            ")",
            f"keywords = dict(quantization_config=four_bits, dtype={dtype}, device_map=0)",
        ]

    def _converting(self) -> list[str]:
        lines = []
        if "dtype" in self.settings and "quantize" not in self.settings:
            lines.append(f"model.to(torch.{self._job.dtype})  # and float inputs too")
        if rank := self.settings.get("lora"):
            config = f'peft.LoraConfig(r={rank}, target_modules="all-linear")'
            lines += ["import peft", f"model = peft.get_peft_model(model, {config})"]
        return lines

    def _remedies(self) -> list[str]:
        job, anatomy, lines = self._job, self._anatomy, []
        if anatomy is None:
            return []
        if job.remedies.get("checkpointed", 0):
            if anatomy.checkpointing_switch:
                lines.append(f"model.{anatomy.checkpointing_switch}()")
            call = f"remedies.checkpoint({{}}{', offload=True' * ('offload' in job.remedies)})"
            lines += _for_each(anatomy.blocks[: job.remedies.get("checkpointed", 0)], call)
        if "chunk_tokens" in job.remedies:
            lines += _for_each(
                anatomy.tokenwise, f"remedies.chunk_tokens({{}}, {anatomy.tokenwise_tokens})"
            )
        if "chunk_loss" in job.remedies:
            lines.append(f"remedies.chunk_loss(model, {anatomy.head!r}, {anatomy.loss_tokens})")
        return ["from inspector import remedies", *lines] if lines else []

    def _sharding(self) -> list[str]:
        if not self._is_sharded:
            return []
        if self._base.shard == "fsdp":
            return [f"# Start it on {self._job.ranks} GPUs."]
        blocks = _for_each(self._anatomy.blocks, "fully_shard({})") if self._anatomy else []
        return [
            "from torch.distributed.fsdp import fully_shard",
            f"# On {self._job.ranks} GPUs with torchrun. Until here, keep the model off the GPU.",
            *blocks,
            "fully_shard(model)",
        ]

    def _optimizer(self) -> list[str]:
        job = self._job
        is_new = self._is_sharded or self.settings.keys() & {"optimizer", "lora"}
        choice = find_optimizer(job.optimizer, dict(job.optimizer_keywords))
        return [choice.code()] if is_new and choice.cls else []

    def _autocast(self) -> list[str]:
        if not (dtype := self.settings.get("autocast")):
            return []
        scaler = "  # with a torch.amp.GradScaler" * (dtype == "float16")
        return [f'with torch.autocast("cuda", torch.{dtype}):{scaler}', "    ..."]

    def _loop(self) -> list[str]:
        if "accumulate" not in self.settings:
            return []
        count = self._job.accumulate
        return [
            f"(loss / {count}).backward()",
            f"if number % {count} == 0:",
            "    optimizer.step()",
            "    optimizer.zero_grad()",
        ]

    def training_arguments(self) -> str | None:
        """They stand for the lines that they cover, and the others are pasted as they are."""
        job, anatomy = self._job, self._anatomy
        if not (anatomy and anatomy.checkpointing_argument) or job.generate:
            return None
        is_plain = (
            job.remedies.get("checkpointed", 0) == len(anatomy.blocks)
            and "offload" not in job.remedies
        )
        is_plain = (
            is_plain if job.remedies.get("checkpointed", 0) else bool(anatomy.checkpointing_switch)
        )
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": job.keywords.get("batch"),
            "gradient_accumulation_steps": job.accumulate if job.accumulate > 1 else None,
            "optim": _TRAINERS_OPTIMIZERS.get(find_optimizer(job.optimizer).name),
            "bf16": _dtype(job.autocast) == "bfloat16" or None,
            "fp16": _dtype(job.autocast) == "float16" or None,
            "torch_compile": job.compile or None,
            "fsdp": "full_shard auto_wrap" if job.shard == "fsdp" else None,
            anatomy.checkpointing_argument: is_plain or None,
        }
        given = (f"{name}={value!r}" for name, value in arguments.items() if value is not None)
        return f"TrainingArguments({', '.join(given)})"


def _dtype(name: str | None) -> str:
    return str(parse_dtype(name or "float32")).removeprefix("torch.")


def _examples(job: Job) -> int:
    return job.keywords.get("batch", 1) * job.accumulate * (job.ranks or 1)


def _for_each(paths: list[str], call: str) -> list[str]:
    """Paths that differ only in their last number share a loop."""
    numbers = collections.defaultdict(list)
    for path in paths:
        parts = path.split(".")
        at = max((at for at, part in enumerate(parts) if part.isdecimal()), default=None)
        escaped = [part.replace("{", "{{").replace("}", "}}") for part in parts]
        if at is not None:
            escaped[at] = "{index}"
        numbers[".".join(escaped)].append(0 if at is None else int(parts[at]))
    lines: list[str] = []
    open_loop = None
    for pattern, found in numbers.items():
        if len(found) == 1:
            lines.append(call.format(f"model.get_submodule({pattern.format(index=found[0])!r})"))
            open_loop = None
            continue
        is_range = found == list(range(found[0], found[-1] + 1))
        start = f"{found[0]}, " * bool(found[0])
        values = f"range({start}{found[-1] + 1})" if is_range else repr(found)
        module = f"model.get_submodule(f{pattern!r})"
        loop = f"for index in {values}:"
        lines += [loop] * (loop != open_loop) + [f"    {call.format(module)}"]
        open_loop = loop
    return lines
