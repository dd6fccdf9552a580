"""The remedies that set a job apart from the user's: in words, as edits and as lines to paste."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inspector.jobs.job import Job, dtype_name
from inspector.remedies.edits import ModelEdit, printed
from inspector.remedies.kinds import all_kinds
from inspector.remedies.remedy import Code, ModelStructure, Section
from inspector.results.errors import listed
from inspector.results.optimizers import find_optimizer

_TRAINERS_OPTIMIZERS = {
    "adamw": "adamw_torch",
    "adamw-foreach": "adamw_torch",
    "adamw-fused": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "sgd": "sgd",
}


class Combination:
    def __init__(self, base: Job, job: Job, structure: ModelStructure) -> None:
        """`structure` is of the model of `job`, whose paths LoRA may have changed."""
        self._job, self._structure = job, structure
        kinds = sorted(all_kinds(), key=lambda kind: kind.order)
        self.remedies = [each for kind in kinds if (each := kind(base, structure)).is_in(job)]
        self.changes_results = any(each.changes_results(job) for each in self.remedies)
        self.needs_other_hardware = any(each.needs_other_hardware for each in self.remedies)
        before, after = ({**vars(each), **each.keywords, **each.remedies} for each in (base, job))
        self.settings = {
            name: value
            for name, value in after.items()
            if value != before.get(name) and not isinstance(value, Mapping)
        }

    def words(self) -> str:
        return listed((each.words(self._job) for each in self.remedies), "and")

    def edits(self) -> list[ModelEdit]:
        return [edit for each in self.remedies for edit in each.edits(self._job)]

    def code(self) -> str:
        job = self._job
        code: Code = {section: [] for section in Section}
        for remedy in self.remedies:
            for section, lines in remedy.code(job).items():
                code[section] += lines
        code[Section.AFTER_LOADING] += printed(self.edits()) + code.pop(Section.WRAPPING)
        optimizer = find_optimizer(job.optimizer, dict(job.optimizer_keywords))
        if optimizer.cls and any(each.needs_new_optimizer for each in self.remedies):
            code[Section.FOR_THE_OPTIMIZER].append(optimizer.code())
        parts = ([section.value, *lines] for section, lines in code.items() if lines)
        return "\n".join(line for part in parts for line in part if line)

    def training_arguments(self) -> str | None:
        """The `TrainingArguments` that stand for some of the lines. The others are still pasted."""
        job, structure = self._job, self._structure
        if not structure.checkpointing_argument or job.generate:
            return None
        autocast = job.autocast and dtype_name(job.autocast)
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": job.keywords.get("batch"),
            "gradient_accumulation_steps": job.accumulate if job.accumulate > 1 else None,
            "optim": _TRAINERS_OPTIMIZERS.get(find_optimizer(job.optimizer).name),
            "bf16": autocast == "bfloat16" or None,
            "fp16": autocast == "float16" or None,
            "torch_compile": job.compile or None,
            "fsdp": "full_shard auto_wrap" if job.shard == "fsdp" else None,
            structure.checkpointing_argument: bool(structure.checkpointing_switch) or None,
        }
        for remedy in self.remedies:
            arguments |= remedy.training_arguments(job)
        given = (f"{name}={value!r}" for name, value in arguments.items() if value is not None)
        return f"TrainingArguments({', '.join(given)})"
