"""Running jobs on this process's GPU, each from an empty allocator, as a new script would."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from inspector import emulation
from inspector.emulation import caveats
from inspector.engines.observe.block import track
from inspector.jobs.job import Job
from inspector.remedies.live.process import needs_structure, remedied
from inspector.remedies.remedy import ModelStructure
from inspector.results.errors import InspectorError, describe
from inspector.results.files import without_stderr
from inspector.results.notices import notice
from inspector.results.optimizers import find_optimizer
from inspector.results.run import Run
from inspector.runtime.devices import parse_device
from inspector.runtime.headroom import is_out_of_memory
from inspector.runtime.meters.cuda import CudaAllocatorMeter, pinned_bytes
from inspector.runtime.ranks.placement import Placement
from inspector.runtime.ranks.playing import played_rank
from inspector.runtime.ranks.sharding import Sharding
from inspector.runtime.ranks.targets import rank_of_target
from inspector.runtime.tensors import find_tensors
from inspector.runtime.workloads.generation import check_generates
from inspector.runtime.workloads.optimizers import make_optimizer
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import Workload, build, load_factory
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.steady import MAX_STEPS, SteadyRun
from inspector.studies.fit.structure import structure_of
from inspector.torch_compat.allocator import empty_allocators
from inspector.torch_compat.autograd import wait_for_engine
from inspector.torch_compat.source_lines import line_of

_MAX_COLLECTIONS = 3
_SURVEYED = {"batch": 2, "seq": 64}  # at most; batch norm needs two examples


class _Conditions(NamedTuple):
    is_unlimited: bool
    steps: int = MAX_STEPS


class Bench:
    """An emulated GPU can go on past its capacity, and so tells how much a job would need."""

    def __init__(self, target: str) -> None:
        self.function = load_factory(target)
        self.device = parse_device("cuda")
        CudaAllocatorMeter(self.device).check_backend()
        self.gpu = emulation.emulated_gpu()
        gc.collect()
        empty_allocators()
        self._first_reserved_bytes = torch.cuda.memory_reserved(self.device)
        self.leftover_bytes = 0  # the most that one trial has left to the next
        free, total = torch.cuda.mem_get_info(self.device)
        self.capacity_bytes = total
        self._context_bytes = total - free - self._first_reserved_bytes
        self.on_trial: Callable[[], None] = lambda: None
        self.run: Run | None = None  # of the latest trial that was tracked
        self._trials: dict[tuple[str, _Conditions], JobOutcome] = {}
        self._anatomies: dict[str, ModelStructure] = {}
        self._is_warm = False

    def measure(self, job: Job, is_tracked: bool = False) -> JobOutcome:
        """Whether it fits, and what it needs."""
        if self.gpu is None:
            return self._trial(job, _Conditions(False), is_tracked)
        roomy = self._trial(job, _Conditions(True), is_tracked)
        assert roomy.needed_bytes and roomy.allocated_bytes is not None
        if roomy.needed_bytes <= self.capacity_bytes:
            return roomy
        # When it is short of memory, the allocator gives cached blocks back and tries again.
        if roomy.allocated_bytes + roomy.outside_bytes <= self.capacity_bytes:
            tight = self.attempt(job)
            if tight.fits:
                return tight
        return roomy._replace(fits=False)

    def attempt(self, job: Job, steps: int = MAX_STEPS) -> JobOutcome:
        """Only whether it fits. A job that does not ends early."""
        roomy = self._trials.get((job.key, _Conditions(True)))
        if roomy and (roomy.needed_bytes or 0) <= self.capacity_bytes:
            return roomy
        return self._trial(job, _Conditions(False, steps))

    def anatomy(self, job: Job) -> ModelStructure:
        """It is found at a small size, in a model that is not wrapped or compiled."""
        sizes = {
            name: min(job.keywords[name], most)
            for name, most in _SURVEYED.items()
            if name in job.keywords
        }
        small = Job(job.target, {**job.keywords, **sizes}, job.dtype, job.autocast)
        key = repr((job.keywords.get("lora"), job.keywords.get("quantize"), job.dtype))
        if key not in self._anatomies:
            for tried in (small, small.changed(keywords=job.keywords)):
                try:
                    with self._emptied(tried), emulation.unlimited(), caveats.ignored():
                        self._anatomies[key] = structure_of(self._built(tried)[0], self.device)
                    break
                except Exception as error:  # a model may need its full length
                    if tried is not small:
                        raise _explained(error) from error
        return self._anatomies[key]

    def _trial(self, job: Job, conditions: _Conditions, is_tracked: bool = False) -> JobOutcome:
        if (key := (job.key, conditions)) not in self._trials or is_tracked:
            anatomy = self.anatomy(job) if needs_structure(job) else None
            self.on_trial()
            with (
                self._emptied(job),
                emulation.unlimited() if conditions.is_unlimited else contextlib.nullcontext(),
            ):
                self._trials[key] = self._run(job, anatomy, is_tracked, conditions)
        return self._trials[key]

    def _run(
        self, job: Job, anatomy: ModelStructure | None, is_tracked: bool, conditions: _Conditions
    ) -> JobOutcome:
        is_unlimited, steps = conditions
        outside, steady = self._context_bytes, None
        try:
            with contextlib.ExitStack() as stack:
                emulated = stack.enter_context(caveats.collected())
                apply_remedies = stack.enter_context(remedied(job, anatomy))
                with caveats.ignored():
                    step, notices = stack.enter_context(self._rank_of(job))
                apply_remedies(step.model)
                choice = find_optimizer(job.optimizer, dict(job.optimizer_keywords))
                optimizer = None if job.generate else make_optimizer(choice, step.model)
                if job.generate:
                    check_generates(step)
                    step.model.eval()
                steady = SteadyRun(job, step, optimizer, self.device)
                steady.until_steady(steps, math.inf if is_tracked else 2 * self.capacity_bytes)
                if played := played_rank():
                    outside += played.nccl_bytes
                    notices += played.notices()
                notices += [*steady.notices, *emulated.notices()]
                if is_tracked:
                    with track(step.model, optimizer) as self.run:
                        steady.step()
                inputs = find_tensors((step.args, step.kwargs))
        except Exception as error:
            cause = error.__cause__ if isinstance(error, InspectorError) else error
            if is_unlimited or not (cause and is_out_of_memory(cause)):
                raise _explained(error) from None
            where = notice("ran_out", source=line_of(cause).rpartition("/")[2])
            # Without a first step, the weights alone may be what does not fit.
            lasting = steady.lasting_bytes if steady else self.capacity_bytes
            return JobOutcome(False, outside, lasting_bytes=lasting, notices=(where,))
        return JobOutcome(
            # A real GPU has not given NCCL its share.
            fits=is_unlimited or steady.reserved_bytes + outside <= self.capacity_bytes,
            outside_bytes=outside,
            allocated_bytes=steady.allocated_bytes,
            reserved_bytes=steady.reserved_bytes,
            lasting_bytes=steady.lasting_bytes,
            pass_bytes=steady.pass_bytes,
            input_bytes=sum(each.nbytes for each in inputs if each.layout is torch.strided),
            host_bytes=pinned_bytes() if "offload" in job.remedies else 0,
            is_tight=steady.is_tight,
            seconds=None if job.compile and self.gpu else steady.seconds,  # Triton has no estimate
            notices=tuple(notices),
        )

    def _rank_of(self, job: Job) -> contextlib.AbstractContextManager[tuple[Step, list]]:
        if job.ranks is None:
            return contextlib.nullcontext((self._built(job)[0], []))
        sharding = Sharding(job.shard, job.shard_keywords, job.compile) if job.shard else None
        whole = job.changed(compile=job.compile and not sharding)
        # A script builds a model that is to be split on 'meta', so that it need not fit.
        is_split = (
            job.shard in ("fsdp", "tp") and self.function is None and "quantize" not in job.keywords
        )

        def built(meta: bool) -> tuple[Step, torch.device | None]:
            return self._built(whole, meta or is_split)

        return rank_of_target(built, Placement(0, job.ranks), sharding)

    def _built(self, job: Job, meta: bool = False) -> tuple[Step, torch.device | None]:
        workload = Workload(job.target, job.keywords, job.dtype, job.autocast, "cuda", meta)
        return build(
            dataclasses.replace(
                workload, function=self.function, compile=job.compile, is_blank=True
            )
        )

    def _empty(self) -> int:
        """Gives the bytes that stay. What one collection frees can leave further cycles behind."""
        wait_for_engine(self.device)
        for _ in range(_MAX_COLLECTIONS):
            gc.collect()
            empty_allocators()
            if (left := torch.cuda.memory_reserved(self.device) - self._first_reserved_bytes) <= 0:
                break
        return left

    @contextlib.contextmanager
    def _emptied(self, job: Job) -> Iterator[None]:
        self.leftover_bytes = max(self.leftover_bytes, self._empty())
        torch.manual_seed(0)
        with contextlib.ExitStack() as stack:
            # Later trials would repeat the warnings of the first, and C++ logs each lack of memory.
            if self._is_warm or job.gpu:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                stack.enter_context(without_stderr())
            self._is_warm = True
            yield


def _explained(error: Exception) -> InspectorError:
    if isinstance(error, InspectorError):
        return InspectorError(str(error))  # without the traceback, which holds the model
    return InspectorError(
        f"The step raised {describe(error)}, at {line_of(error)}. Check that the model trains on "
        "these inputs, and with this --optimizer."
    )
