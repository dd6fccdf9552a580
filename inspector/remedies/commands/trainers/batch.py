"""A smaller batch on each GPU, with or without the accumulation that keeps the total."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable

from inspector.jobs.job import Job
from inspector.remedies.commands.options import CannotChange, CommandOption, PythonSource
from inspector.remedies.commands.remedy import TRAINING
from inspector.remedies.commands.trainers import splitting
from inspector.remedies.commands.trainers.remedy import TrainerRemedy
from inspector.remedies.commands.trainers.script import TrainingScript
from inspector.results.schema import RunDocument, TraceStorage

# A script that has one of these may work out its accumulation from one of `_TOTALS`.
_MICRO_BATCHES = (
    "micro_batch_size", "micro_train_batch_size", "train_micro_batch_size_per_gpu", "micro_batch",
    "device_batch_size", "per_device_train_batch_size", "per_device_batch_size",
    "per_gpu_train_batch_size", "batch_size_per_gpu",
)  # fmt: skip
_BATCHES = ("train_batch_size", "batch_size", "train_bs", "batchsize", "batch", "bs")
_TOTALS = ("global_batch_size", "total_batch_size", "effective_batch_size", *_BATCHES)
_ACCUMULATIONS = (
    "gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum_steps", "grad_accum",
    "gradient_accumulation", "grad_accumulation_steps", "grad_accumulation", "grad_acc_steps",
    "grad_acc", "accumulation_steps", "accumulate_steps", "accum_steps", "accum_iter",
    "accum_freq", "update_freq", "accumulate", "accum",
)  # fmt: skip
# These count micro-batches, where they are whole numbers.
_LIGHTNINGS_COUNTS = ("limit_train_batches", "val_check_interval")
_MAX_SIZES = 6


class BatchOptions:
    """The options that decide how many examples go into a micro-batch, and into an update."""

    def __init__(self, script: TrainingScript) -> None:
        self._script = script
        if script.has_trainer:
            is_axolotl = script.frontend == "axolotl"
            self.name = "micro_batch_size" if is_axolotl else "per_device_train_batch_size"
            self.accumulation_name: str | None = "gradient_accumulation_steps"
        else:
            self.name = script.first_of(*_MICRO_BATCHES, *_BATCHES) or "batch_size"
            self.accumulation_name = next(filter(self._accumulates, _ACCUMULATIONS), None)
        # A DataLoader's own keyword has to be that of the training's loader.
        found = script.find(self.name)
        is_loaders = self.name == "batch_size" and found and found.place == "code"
        self._loader = script.options.training_loader if is_loaders else None
        option = self._option(script.job)
        size = option.value if option and self._loader else script.count(self.name)
        self.size = size if option and type(size) is int else 0
        self.accumulation = script.count(self.accumulation_name) or 1

    def _accumulates(self, name: str) -> bool:
        """Accelerator has such a keyword, which is of no use unless the loop was written for it."""
        option = self._script.find(name)
        if option and option.place == "code" and not option.is_given:
            return self._script.has_lightning and name == "accumulate_grad_batches"
        return option is not None

    def _option(self, job: Job) -> CommandOption | None:
        options = self._script.options.of(job)
        return (
            options.in_call(self._loader, "batch_size") if self._loader else options.find(self.name)
        )

    @property
    def total_name(self) -> str | None:
        """The option from which the script works out its accumulation, if it has no other."""
        script, own = self._script, self._option(self._script.job)
        given = script.find(self.accumulation_name) if self.accumulation_name else None
        is_computed = given is None or (given.place == "code" and given.is_given)
        if script.frontend == "axolotl":
            is_computed = not (given and given.is_given)
        if not (own and is_computed and self.name in _MICRO_BATCHES):
            return None
        for name in _TOTALS:
            option = script.find(name)
            is_own = option and (option.is_given or option.place == "line")
            if option and is_own and option != own and type(option.value) is int:
                return name if option.value >= self.size * self.accumulation else None
        return None

    def smaller_sizes(self) -> list[int]:
        """Largest first. They divide the batch, and are spread from its half down to the least."""
        least = splitting.least_batch(self._script)
        sizes = [size for size in range(self.size // 2, least - 1, -1) if self.size % size == 0]
        if len(sizes) <= _MAX_SIZES:
            return sizes
        halved: list[int] = []
        for size in sizes:
            if not halved or 1.9 * size <= halved[-1]:
                halved.append(size)
        return halved

    def with_size(self, job: Job, size: int) -> Job:
        if (option := self._option(job)) is None:
            raise CannotChange(f"The command has no option {self.name}.")
        return self._in_deepspeeds_files(option.set(size), "train_micro_batch_size_per_gpu", size)

    def with_accumulation(self, job: Job, factor: float) -> Job:
        """The job with its accumulation, which another remedy may have changed, times `factor`."""
        assert self.accumulation_name
        script, options = self._script, self._script.options.of(job)
        now, before = options.find(self.accumulation_name), script.find(self.accumulation_name)
        is_changed = now and before and now.value != before.value and type(now.value) is int
        steps = round((now.value if now and is_changed else self.accumulation) * factor)
        values = {self.accumulation_name: steps}
        counted = ("steps_per_generation",) if script.has_trainer else ()
        for name in _LIGHTNINGS_COUNTS if script.has_lightning else counted:
            if (option := options.find(name)) and option.is_given and type(option.value) is int:
                values[name] = max(round(option.value * factor), 1)
        job = options.changed(values, adds=True)
        launchers = script.options.of(job).launcher("gradient_accumulation_steps")
        if launchers and launchers.is_given and type(launchers.value) is int:
            job = launchers.set(steps)
        return self._in_deepspeeds_files(job, "gradient_accumulation_steps", steps)

    def _in_deepspeeds_files(self, job: Job, key: str, value: int) -> Job:
        """DeepSpeed refuses a file whose number is not the trainer's."""
        for path in self._script.options.files_with("zero_optimization"):
            option = self._script.options.of(job).in_file(path, key)
            if option.is_given and type(option.value) is int:
                job = option.set(value)
        return job


class _BatchRemedy(TrainerRemedy):
    """Its strength is the new size."""

    def __init__(self, script: TrainingScript, strength: int) -> None:
        super().__init__(script, strength)
        self.batch = BatchOptions(script)
        self.batch_size, self.parts = strength, self.batch.size // strength
        self.extra_time_percent = 4 * math.log2(self.parts)
        self.difference = splitting.difference(script, self.batch.size, self.parts)
        self.changes_results = self.difference is not None
        self.drawback = self.difference.drawback if self.difference else 0
        evaluation = script.moment("evaluation")
        is_alike = evaluation and tuple(evaluation["shape"] or ())[:1] == script.step_shape[:1]
        if is_alike and (
            not script.has_trainer or script.frontend == "axolotl"
        ):  # it may be shared
            self.helps = TRAINING | {"evaluation"}

    @classmethod
    def strengths(cls, script: TrainingScript) -> Iterable[int]:
        return BatchOptions(script).smaller_sizes()

    def caveat(self) -> str | None:
        return self.difference.sentence if self.difference else None

    def share_left(self, storage: TraceStorage) -> float:
        is_generated = storage["category"] == "cache" and self.script.is_trainer_of("GRPO", "RLOO")
        return 1 / self.parts if self.script.grows_with_batch(storage) and not is_generated else 1

    def took_effect(self, run: RunDocument) -> bool:
        """The model has to get a smaller input, and not one that the script has divided again."""
        script = TrainingScript(self.base, run)
        if script.has_trainer:
            return script.value("per_device_train_batch_size") == self.strength
        before, after = self.script.step_shape, script.step_shape
        if not (before and after) or before[0] != self.batch.size:
            return True
        is_divided_twice = after[0] * self.parts == self.strength and not script.lengths
        return after[0] <= self.strength and not is_divided_twice


class SmallerMicroBatch(_BatchRemedy):
    name, phrase = "micro_batches", "a smaller batch with accumulation"

    def __init__(self, script: TrainingScript, strength: int) -> None:
        super().__init__(script, strength)
        self._total = self.batch.total_name
        if self._steps_in_backward:  # all gradients are then kept, as they were not before
            self.drawback += 10

    @property
    def _steps_in_backward(self) -> bool:
        return self.script.value("optimizer_in_bwd") is True

    def applies(self) -> bool:
        return bool(self._total or self.batch.accumulation_name)

    def words(self) -> str:
        if self._total:
            return f"micro-batches of {self.strength:,}"
        steps = self.batch.accumulation * self.parts
        return f"batch {self.strength:,} with accumulation over {steps:,}"

    def change(self, job: Job) -> Job:
        job = self.batch.with_size(job, self.strength)
        if self._steps_in_backward:
            job = self.script.options.of(job).changed({"optimizer_in_bwd": False})
        return job if self._total else self.batch.with_accumulation(job, self.parts)

    def took_effect(self, run: RunDocument) -> bool:
        return super().took_effect(run) and _accumulates_more(self.script, run)


class MicroBatchWithDividedLoss(SmallerMicroBatch):
    """For a model that takes Trainer's count of labels and drops it, so that nothing divides."""

    name = "micro_batches"
    suits_pipelines = False

    def __init__(self, script: TrainingScript, strength: int) -> None:
        super().__init__(script, strength)
        self.difference = splitting.difference(script, self.batch.size, self.parts, divides=True)
        self.changes_results = self.difference is not None
        self.drawback = self.difference.drawback if self.difference else 0

    def applies(self) -> bool:
        is_summed = self.script.facts.get("sums_losses") and self.batch.accumulation == 1
        return bool(is_summed and self.script.calls("trainer"))

    def change(self, job: Job) -> Job:
        job, call = super().change(job), self.script.calls("trainer")[-1]
        source = PythonSource(job, call["path"])
        node = source.call_at(call["line"], call["callee"], call["column"])
        statement = source.statement_at(call["line"])
        if not (isinstance(statement, ast.Assign) and statement.value is node):
            raise CannotChange("The Trainer has no name.")
        line = f"{source.code_of(statement.targets[0])}.model_accepts_loss_kwargs = False"
        source.insert_after(statement, [f"{line}  # or Trainer would not divide the loss"])
        return source.applied()


class MoreAccumulation(_BatchRemedy):
    """For a script whose batch option is the total, which it divides by its accumulation."""

    name, phrase = "micro_batches", "more accumulation"

    def __init__(self, script: TrainingScript, strength: int) -> None:
        super().__init__(script, strength)
        self.parts = max(self.parts // self.batch.accumulation, 1)
        self.batch_size = None
        self.drawback += 1  # with no accumulation yet, the other reading is the usual one

    def applies(self) -> bool:
        script, batch = self.script, self.batch
        if script.has_trainer or script.has_lightning or script.is_torchtune:
            return False
        is_divided = batch.size // batch.accumulation in script.step_shape[:1]
        return bool(batch.accumulation_name and is_divided and self.parts > 1)

    def words(self) -> str:
        return f"accumulation over {self.batch.accumulation * self.parts:,}"

    def change(self, job: Job) -> Job:
        return self.batch.with_accumulation(job, self.parts)

    def took_effect(self, run: RunDocument) -> bool:
        shape = TrainingScript(self.base, run).step_shape
        return self.strength in shape[:1] and _accumulates_more(self.script, run)


class SmallerBatch(_BatchRemedy):
    """For a command that cannot be told to accumulate."""

    name, phrase = "micro_batches", "a smaller batch"

    def __init__(self, script: TrainingScript, strength: int) -> None:
        super().__init__(script, strength)
        self.changes_results, self.drawback = True, 20 + 5 * math.log2(self.parts)

    def applies(self) -> bool:
        can_accumulate = self.batch.total_name or self.batch.accumulation_name
        return not can_accumulate or self.script.value("optimizer_in_bwd") is True

    def words(self) -> str:
        return f"batch {self.strength:,} in place of {self.batch.size:,}"

    def caveat(self) -> str:
        return "Each update then has fewer examples, and may need a lower learning rate."

    def steps_for_one(self) -> float:
        return self.batch.size / self.strength

    def change(self, job: Job) -> Job:
        return self.batch.with_size(job, self.strength)


def _accumulates_more(script: TrainingScript, run: RunDocument) -> bool:
    """False if a run is seen to have no more micro-batches in an update than the first had."""
    before, after = (each["script"].get("backwards_per_step") for each in (script.run, run))
    return not (before and after) or after > before
