"""More GPUs, or a larger one."""

from __future__ import annotations

import os
from collections.abc import Iterable

from inspector.emulation.catalogue import GpuSpec, upgrades
from inspector.jobs.job import Job
from inspector.remedies.commands.options import CannotChange, CommandOption
from inspector.remedies.commands.remedy import EVERY_MOMENT, PER_WEIGHT
from inspector.remedies.commands.trainers import splitting
from inspector.remedies.commands.trainers.batch import BatchOptions
from inspector.remedies.commands.trainers.fsdp import fsdp_values, is_sharded, share_when_sharded
from inspector.remedies.commands.trainers.remedy import TrainerRemedy
from inspector.remedies.commands.trainers.script import TrainingScript
from inspector.remedies.kinds.larger_gpu import LargerGpu
from inspector.results.schema import RunDocument, TraceStorage

_PER_NODE = 8
_FACTORS = (2, 4, 8)
_LAUNCHERS_COUNTS = ("nproc_per_node", "num_gpus", "num_processes")


class _RanksRemedy(TrainerRemedy):
    """Its strength is the factor by which the ranks grow."""

    needs_other_hardware = True
    helps = EVERY_MOMENT - {"other_ranks"}

    def __init__(self, script: TrainingScript, strength: int) -> None:
        super().__init__(script, strength)
        self.ranks, self._batch = script.ranks * strength, BatchOptions(script)
        self._divides_accumulation = self._batch.accumulation % strength == 0
        self._divides_batch = not self._divides_accumulation and self._batch.size % strength == 0
        self._divides_batch &= self._batch.size > 0 and not self._batch.total_name
        keeps_total = self._batch.total_name or self._divides_accumulation or self._divides_batch
        self.changes_results = not keeps_total or (
            self._divides_batch and bool(splitting.difference(script, self._batch.size, strength))
        )
        self.drawback = 40 * strength
        if self._divides_batch:
            self.excludes = self.excludes | {"micro_batches"}
        self._keeps_total = bool(keeps_total)

    @classmethod
    def strengths(cls, script: TrainingScript) -> Iterable[int]:
        return _FACTORS

    def caveat(self) -> str | None:
        if self._keeps_total:
            return None
        return f"Each update has {self.strength} times as many examples."

    def with_same_total(self, job: Job) -> Job:
        if job.ranks:
            job = job.changed(ranks=self.ranks)
        if job.gpu_count:
            job = job.changed(gpu_count=max(job.gpu_count, min(self.ranks, _PER_NODE)))
        if self._divides_batch:
            return self._batch.with_size(job, self._batch.size // self.strength)
        if self._divides_accumulation and not self._batch.total_name:
            return self._batch.with_accumulation(job, 1 / self.strength)
        return job

    def share_of_batch(self, storage: TraceStorage) -> float:
        is_smaller = self._divides_batch and self.script.grows_with_batch(storage)
        return 1 / self.strength if is_smaller else 1

    def took_effect(self, run: RunDocument) -> bool:
        script = TrainingScript(self.base, run)
        return script.ranks == self.ranks and is_sharded(script)


class MoreRanks(_RanksRemedy):
    name, phrase = "more_gpus", "more GPUs"
    suits_pipelines = False

    def _count(self, job: Job) -> CommandOption | None:
        options = self.script.options.of(job)
        nodes = options.launcher("nnodes")
        if self.ranks > _PER_NODE:  # one node's line has nothing by which others could find it
            return nodes if nodes and type(nodes.value) is int and nodes.value > 1 else None
        found = [
            *map(options.launcher, _LAUNCHERS_COUNTS),
            *map(options.find, ("devices", "nproc_per_node")),
        ]
        return next((each for each in found if each and type(each.value) is int), None)

    def applies(self) -> bool:
        can_grow = self._count(self.base) or self.base.ranks
        return self.script.ranks > 1 and is_sharded(self.script) and bool(can_grow)

    def words(self) -> str:
        return f"{self.ranks} GPUs in place of {self.script.ranks}"

    def change(self, job: Job) -> Job:
        if option := self._count(job):
            job = option.set(option.value * self.strength)
        return self.with_same_total(_with_visible(self.script, job, self.ranks))

    def share_left(self, storage: TraceStorage) -> float:
        stage = self.script.values_of("deepspeed").get("zero_optimization.stage", 3)
        sharded = PER_WEIGHT[::-1][: stage if isinstance(stage, int) else 3]
        return 1 / self.strength if storage["category"] in sharded else self.share_of_batch(storage)


class FsdpOnMoreGpus(_RanksRemedy):
    """For a Trainer script that Python runs on one GPU."""

    name, phrase = "more_gpus", "FSDP on more GPUs"
    excludes = frozenset({"sharding", "eight_bit_optimizer"})

    def _python_at(self, job: Job) -> int | None:
        names = [os.path.basename(word) for word in job.command]
        at = next((at for at, name in enumerate(names) if name in ("python", "python3")), None)
        has_own_flag = at is not None and names[at + 1].startswith("-") and names[at + 1] != "-m"
        return None if has_own_flag else at

    def applies(self) -> bool:
        script = self.script
        is_alone = script.ranks == 1 and not script.values_of("deepspeed")
        return is_alone and script.has_trainer and self._python_at(self.base) is not None

    def words(self) -> str:
        return f"FSDP on {self.ranks} GPUs"

    def change(self, job: Job) -> Job:
        job = self.script.options.of(job).changed(fsdp_values(self.script), adds=True)
        job = self.with_same_total(_with_visible(self.script, job, self.ranks))
        if (at := self._python_at(job)) is None:
            raise CannotChange("The line does not start Python itself.")
        python = job.command[at]
        torchrun = [python, "-m", "torch.distributed.run"] if os.sep in python else ["torchrun"]
        launcher = (*torchrun, "--nproc_per_node", str(self.ranks))
        return job.changed(command=(*job.command[:at], *launcher, *job.command[at + 1 :]))

    def share_left(self, storage: TraceStorage) -> float:
        return share_when_sharded(storage, self.ranks) * self.share_of_batch(storage)


def _with_visible(script: TrainingScript, job: Job, ranks: int) -> Job:
    option = script.options.of(job).find("CUDA_VISIBLE_DEVICES")
    return option.set(",".join(map(str, range(min(ranks, _PER_NODE))))) if option else job


class GpuUpgrade(TrainerRemedy):
    """Its strength is the GPU."""

    name, phrase = "gpu", LargerGpu.phrase
    needs_other_hardware = True
    helps = EVERY_MOMENT
    excludes = frozenset({"more_gpus"})

    def __init__(self, script: TrainingScript, strength: GpuSpec) -> None:
        super().__init__(script, strength)
        self._ratio = strength.usable_bytes / _usable_bytes(script)
        # The same job on the largest goes before a changed one on the smallest.
        self.drawback = 4 - 4 / self._ratio

    @classmethod
    def strengths(cls, script: TrainingScript) -> Iterable[GpuSpec]:
        specs = upgrades(script.run["environment"].get("gpu_name"))
        return [spec for spec in specs if spec.usable_bytes > 1.05 * _usable_bytes(script)]

    def applies(self) -> bool:
        return True

    def words(self) -> str:
        if self.strength.device_name == self.run["environment"].get("gpu_name"):
            return f"{self.strength.name} with all of its memory"
        return f"{self.phrase}: {self.strength.name}"

    def change(self, job: Job) -> Job:
        return job.changed(gpu=self.strength.name, gpu_memory=None)

    def share_left(self, storage: TraceStorage) -> float:
        """Twice the room is as good as half of each tensor."""
        return 1 / self._ratio


def _usable_bytes(script: TrainingScript) -> int:
    environment = script.run["environment"]
    total, context = (
        int(environment.get(f"gpu_{part}_bytes") or 0) for part in ("total", "context")
    )
    return max(total - context, 1)
