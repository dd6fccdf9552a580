"""The remedies that set a job apart from the user's: in words, as edits and as lines to paste."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inspector.jobs.job import Job, dtype_name
from inspector.remedies.edits import ModelEdit, printed
from inspector.remedies.kinds import all_kinds
from inspector.remedies.remedy import Code, ModelStructure, Section
from inspector.results.errors import listed
from inspector.results.notices import Notice, notice
from inspector.results.optimizers import find_optimizer


class Combination:
    def __init__(self, base: Job, job: Job, structure: ModelStructure) -> None:
        """`structure` is of the model of `job`, whose paths LoRA may have changed."""
        self._base, self._job, self._structure = base, job, structure
        kinds = sorted(all_kinds(), key=lambda kind: kind.order)
        self.remedies = [each for kind in kinds if (each := kind(base, structure)).is_in(job)]
        # What could not be checked is not promised.
        self.changes_results = any(
            each.changes_results(job) or each.is_unchecked(job) for each in self.remedies
        )
        self.needs_other_hardware = any(each.needs_other_hardware for each in self.remedies)
        before, after = ({**vars(each), **each.keywords, **each.remedies} for each in (base, job))
        self.settings = {
            name: value
            for name, value in after.items()
            if value != before.get(name) and not isinstance(value, Mapping)
        }

    @property
    def complexity(self) -> int:
        return sum(each.complexity(self._job) for each in self.remedies)

    def words(self) -> str:
        return listed((each.words(self._job) for each in self.remedies), "and")

    def notices(self) -> list[Notice]:
        """Why remedies that usually keep the results are not said to."""
        job, found = self._job, []
        for each in self.remedies:
            if difference := each.difference(job):
                found.append(notice("results_differ", remedy=each.phrase, difference=difference))
            elif each.is_unchecked(job):
                reason = self._structure.comparison.obstacle or "The remedy does not apply to it."
                found.append(notice("results_unchecked", reason=reason))
        return found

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
        """The `TrainingArguments` that stand for some of the lines. The others are still pasted.

        None if they stand for none, or if Trainer would not keep the results as the lines do.
        """
        job, structure = self._job, self._structure
        if not structure.checkpointing_argument or job.generate:
            return None
        if job.shard not in (None, "ddp", "fsdp") or job.shard_keywords:
            return None  # Trainer would shard it in another way
        if not (self.changes_results or all(each.suits_trainer(job) for each in self.remedies)):
            return None
        arguments = _arguments_of(job, structure)
        for remedy in self.remedies:
            arguments |= remedy.training_arguments(job)
        given, before = (
            {name: value for name, value in each.items() if value is not None}
            for each in (arguments, _arguments_of(self._base, structure))
        )
        if given.items() <= before.items():
            return None
        call = f"TrainingArguments({', '.join(f'{k}={value!r}' for k, value in given.items())})"
        if "optim" not in given:  # its default is a fused AdamW
            call += "  # and give Trainer your own `optimizers`"
        if job.shard != self._base.shard:
            # Accelerate leaves a sharded model alone. Its own units would undo a chunked loss.
            call += "\n# Make these arguments first, and keep the lines with fully_shard."
        return call


def _arguments_of(job: Job, structure: ModelStructure) -> dict[str, Any]:
    """The keywords of `TrainingArguments` for a job's fields. None stands for the default."""
    autocast = job.autocast and dtype_name(job.autocast)
    optimizer = find_optimizer(job.optimizer, dict(job.optimizer_keywords))
    optim, optim_args = optimizer.trainer_name, None
    if optimizer.name == "sgd-momentum":
        optim, optim_args = "sgd", f"momentum={optimizer.options['momentum']}"
    if optimizer.keywords:  # some change the optimizer's state, and Trainer cannot take them all
        optim = optim_args = None
    return {
        "per_device_train_batch_size": job.keywords.get("batch"),
        "gradient_accumulation_steps": job.accumulate if job.accumulate > 1 else None,
        "optim": optim,
        "optim_args": optim_args,
        "bf16": autocast == "bfloat16" or None,
        "fp16": autocast == "float16" or None,
        "torch_compile": job.compile or None,
        "fsdp": job.shard == "fsdp" or None,
        str(structure.checkpointing_argument): bool(structure.checkpointing_switch) or None,
    }
