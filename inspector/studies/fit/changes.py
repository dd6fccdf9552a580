"""The remedies that apply to a job. Each is a function from a job to a changed one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from inspector.jobs.job import Job
from inspector.runtime.workloads.optimizers import find_optimizer
from inspector.studies.fit.job import ModelStructure
from inspector.torch_compat.allocator import cuda_allocator_settings

LORA_RANK = 16

Change = Callable[[Job], Job]


def with_all(job: Job, changes: Iterable[Change]) -> Job:
    return functools.reduce(lambda changed, change: change(changed), changes, job)


def _setting(**fields: object) -> Change:
    return lambda job: job.changed(**fields)


def _remedy(**remedies: object) -> Change:
    return lambda job: job.with_remedies(**remedies)


class ApplicableChanges:
    """Each list has the cheapest first. Without an `anatomy`, the model itself is left alone."""

    def __init__(self, job: Job, anatomy: ModelStructure | None) -> None:
        self._job, self._anatomy = job, anatomy
        self._optimizer = find_optimizer(job.optimizer, dict(job.optimizer_keywords))
        self._trains = job.generate is None
        self._mixes_examples = anatomy is not None and anatomy.mixes_examples
        batch = job.keywords.get("batch")
        divisors = _divisors(batch) if type(batch) is int else []
        self.micro_batches = divisors[self._mixes_examples : -1]  # batch norm needs two examples

    def alone(self) -> list[Change]:
        return [*self._free(), *self._splitting(), *self._in_the_model()]

    def at_the_same_batch(self) -> list[Change]:
        return [*self._free(), *self._in_the_model(), *self._in_the_blocks()]

    def at_any_batch(self) -> list[Change]:
        splitting = [] if self._mixes_examples else self._splitting()
        return [*self._free(), *splitting, *self._in_the_model(), *self._in_the_blocks()]

    def beside_sharding(self) -> list[Change]:
        return [_remedy(expandable=True), *self._in_the_model(offloads=False)]

    def autocast(self) -> list[Change]:
        anatomy = self._anatomy
        if not (anatomy and anatomy.is_float32) or self._job.autocast:
            return []
        return [_setting(autocast="bfloat16" if anatomy.has_bfloat16 else "float16")]

    def shrinking_weights(self) -> list[Change]:
        """These change the results, and each adds to the last."""
        job, anatomy, changes = self._job, self._anatomy, []
        if (anatomy.is_float32 and anatomy.has_bfloat16) if anatomy else job.dtype is None:
            changes.append(_setting(dtype="bfloat16", autocast=None))
        if self._trains and self._optimizer.takes("8bit"):
            changes.append(
                _setting(optimizer=f"{self._optimizer.family}-8bit", optimizer_keywords={})
            )
        if job.target.startswith("hf:"):
            lora = {"lora": LORA_RANK} if self._trains and "lora" not in job.keywords else {}
            if lora:
                changes.append(lambda each: each.with_keywords(**lora))
            if job.keywords.get("quantize") != "nf4":
                changes.append(lambda each: each.with_keywords(quantize="nf4", **lora))
        return changes

    def with_batch(self, job: Job, batch: int) -> Job:
        parts = self._job.keywords["batch"] // batch if self._trains else 1
        return job.with_keywords(batch=batch).changed(accumulate=self._job.accumulate * parts)

    def _free(self) -> list[Change]:
        changes, optimizer = [], self._optimizer
        if not cuda_allocator_settings()["expandable_segments"]:
            changes.append(_remedy(expandable=True))
        is_chosen = optimizer.keywords.keys() & {"fused", "foreach"}
        if self._trains and optimizer.takes("fused") and not is_chosen:
            changes.append(self._fused)
        return changes

    def _fused(self, job: Job) -> Job:
        is_8bit = job.optimizer.endswith("8bit")
        return job if is_8bit else job.changed(optimizer=f"{self._optimizer.family}-fused")

    def _splitting(self) -> list[Change]:
        return [functools.partial(self.with_batch, batch=size) for size in self.micro_batches[:1]]

    def _in_the_model(self, offloads: bool = True) -> list[Change]:
        if (anatomy := self._anatomy) is None or not self._trains:
            return []
        count = len(anatomy.blocks)
        wanted = [
            (anatomy.head is not None, _remedy(chunk_loss=True)),
            (count and not anatomy.checkpointing_switch, _remedy(checkpointed=count)),
            (count and offloads, _remedy(checkpointed=count, offload=True)),
        ]
        return [change for applies, change in wanted if applies]

    def _in_the_blocks(self) -> list[Change]:
        applies = self._trains and self._anatomy and self._anatomy.tokenwise
        return [_remedy(chunk_tokens=True)] if applies else []


def sharded(job: Job, ranks: int) -> Job:
    """As far as they divide, the new ranks share the batch and the micro-batches among them."""
    factor = ranks // (job.ranks or 1)
    if type(batch := job.keywords.get("batch")) is int:
        parts = math.gcd(batch, factor)
        job, factor = job.with_keywords(batch=batch // parts), factor // parts
    options = job.shard_keywords if job.shard == "fsdp" else {}
    accumulate = job.accumulate // math.gcd(job.accumulate, factor)
    return job.changed(ranks=ranks, shard="fsdp", shard_keywords=options, accumulate=accumulate)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
