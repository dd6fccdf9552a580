"""Estimates for the candidates of one job, with the probes that they take."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from inspector import emulation
from inspector.jobs.job import Job, dtype_name
from inspector.jobs.layout import Layout, options_of
from inspector.jobs.placement import ranks_per_node
from inspector.jobs.runner import Runner
from inspector.jobs.tasks import Task
from inspector.results.errors import InspectorError
from inspector.results.optimizers import Weight, find_optimizer
from inspector.studies.fit.layouts.candidate import (
    LayoutCandidate,
    inner_layout,
    uses_ddp,
    uses_fsdp,
)
from inspector.studies.fit.layouts.costs import ModelCosts, Probe
from inspector.studies.fit.layouts.formulas import (
    LayoutEstimate,
    Training,
    blocks_by_stage,
    estimate,
)
from inspector.studies.fit.trials import Trials

_WHOLE = Layout()
_WITH_TP = ("sequence_parallel", "loss_parallel")
_ONLY_WITH_FSDP = ("param_dtype", "reduce_dtype", "offload")  # without them it is another job
_SIDE = 4096  # of a typical weight
_ITEM_SIZES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


class LayoutEstimator:
    """Ranks candidates without running them. `job_of` gives the job whose trial is the answer.

    >>> estimator = LayoutEstimator(runner, trials, job)
    >>> quickest = min(estimator.usable(candidates), key=lambda c: estimator.estimate(c).seconds)
    >>> trials.measure(estimator.job_of(quickest))
    """

    def __init__(self, runner: Runner, trials: Trials, home: Job, most_batch: int = 2) -> None:
        """`home` is the job that `trials` was made with. `most_batch` limits the first probe."""
        self._runner, self._home, self._job = runner, home, trials.job
        gpu = emulation.choose_gpu(home.gpu, home.gpu_memory) if home.gpu else None
        if not (gpu := gpu or emulation.emulated_gpu()):
            raise InspectorError(
                "--shard auto compares the times of collectives, which only an emulated GPU "
                "estimates. Name one, as in --gpu h100."
            )
        self.gpu, self._threads = gpu, runner.threads(runner.workers)
        self._given = dict(home.shard_keywords)
        self._needs_fsdp = any(map(self._given.get, _ONLY_WITH_FSDP))
        self._batches = (home.keywords["batch"],) * 2 if "batch" in home.keywords else None
        self._probes: dict[Layout, Probe] = {}
        self._added_options: dict[Layout, dict[str, bool]] = {}
        self._estimates: dict[LayoutCandidate, LayoutEstimate] = {}
        self._trainings: dict[int, Training] = {}
        self.obstacles: dict[Layout, str] = {}  # why the model cannot be split so
        self.fsdp_obstacle: str | None = None
        self._probes[_WHOLE] = self._first_probe(trials, most_batch)
        self.facts = self._probes[_WHOLE].facts

    def usable(self, candidates: Iterable[LayoutCandidate]) -> list[LayoutCandidate]:
        """Probe what these need, on all cores, and return those that the model can be run with."""
        candidates, most = list(candidates), dict[Layout, int]()
        for each in candidates:
            inner = inner_layout(each.layout)
            if inner not in self._probes and inner not in self.obstacles:
                most[inner] = max(most.get(inner, 1), each.batch)
        list(self._threads.map(self._probe_split, most, most.values()))
        return [each for each in candidates if self._is_usable(each)]

    def _is_usable(self, candidate: LayoutCandidate) -> bool:
        layout = candidate.layout
        probe = self._probes.get(inner_layout(layout))
        if self.fsdp_obstacle and uses_fsdp(layout):
            return False
        return probe is not None and candidate.batch >= min(probe.costs)

    def estimate(self, candidate: LayoutCandidate) -> LayoutEstimate:
        if candidate not in self._estimates:
            training = self._training(candidate.layout.ranks)
            self._estimates[candidate] = estimate(candidate, self._costs(candidate), training)
        return self._estimates[candidate]

    def most_checkpointed(self, candidate: LayoutCandidate) -> int:
        """The count that stands for all blocks of every stage."""
        return max(
            blocks_by_stage(len(self.facts.blocks), candidate.stages, self._costs(candidate))
        )

    def _costs(self, candidate: LayoutCandidate) -> ModelCosts:
        return self._probes[inner_layout(candidate.layout)].at(candidate.batch)

    def job_of(self, candidate: LayoutCandidate) -> Job:
        layout, options = candidate.layout, self._options_for(candidate.layout)
        options |= self._added_options.get(inner_layout(layout), {})
        is_named = self._needs_fsdp and layout.fsdp == 1
        if candidate.no_sync or (is_named and layout.pp == 1 and candidate.accumulate > 1):
            options.setdefault("no_sync", True)
        elif not candidate.reshards:
            options.setdefault("reshard_after_forward", False)
        if count := candidate.checkpointed:
            count = True if count >= self.most_checkpointed(candidate) else count
            options["checkpoint"] = self._given.get("checkpoint", count)
        job = self._job
        return (job.with_keywords(batch=candidate.batch) if self.has_batch else job).changed(
            ranks=layout.ranks,
            rank=0,
            shard=f"fsdp=1,{layout}" if is_named else str(layout),
            shard_keywords=options,
            accumulate=candidate.accumulate,
            schedule=candidate.schedule if layout.pp > 1 else None,
        )

    @property
    def has_batch(self) -> bool:
        return "batch" in self._job.keywords

    def _options_for(self, layout: Layout) -> dict[str, Any]:
        """Those of the user's --shard-set that this layout takes."""
        keys = [key for key, size in layout._asdict().items() if size > 1]
        keys = [key for key in keys if key != "ddp" or (uses_ddp(layout) and not self._needs_fsdp)]
        keys += ["fsdp"] if self._needs_fsdp else []
        return {name: self._given[name] for key in keys for name in options_of(key, self._given)}

    def _first_probe(self, trials: Trials, most_batch: int) -> Probe:
        try:
            return self._probe("fsdp=1", 1, self._precision, most_batch)
        except InspectorError as error:
            failure = error
        try:
            probe = self._probe("ddp=1", 1, {}, most_batch)
        except InspectorError:
            # As in `Trials.measure_users_job`: some models cannot train with their cache.
            ours = [key for key in trials.target.settings if key not in self._home.keywords]
            if not any(self._job.keywords.get(key) for key in ours):
                raise
            self._job = self._job.with_keywords(**dict.fromkeys(ours, False))
            return self._first_probe(trials, most_batch)
        if self._needs_fsdp:
            raise failure
        self.fsdp_obstacle = str(failure)
        return probe

    @property
    def _precision(self) -> dict[str, Any]:
        return {name: value for name, value in self._given.items() if name == "param_dtype"}

    def _probe_split(self, inner: Layout, most_batch: int) -> None:
        """Splitting the tokens and the logits too saves memory, so it is done if it works."""
        shard = f"fsdp=1,{inner}" if self._precision else str(inner)
        given = options_of("tp", self._given) if inner.tp > 1 else []
        options = self._precision | {name: self._given[name] for name in given}
        names = [name for name in _WITH_TP if inner.tp > 1 and name not in options]
        for chosen in itertools.product((True, False), repeat=len(names)):
            added = dict.fromkeys(itertools.compress(names, chosen), True)
            try:
                self._probes[inner] = self._probe(shard, inner.ranks, options | added, most_batch)
            except InspectorError as error:
                failure = str(error)
            else:
                self._added_options[inner] = added
                return
        self.obstacles[inner] = failure

    def _probe(self, shard: str, ranks: int, options: dict[str, Any], most_batch: int) -> Probe:
        """Hooks would break a compiled graph. The trials correct for what compiling changes."""
        home = self._home
        job = self._job.changed(ranks=ranks, rank=0, shard=shard, shard_keywords=options)
        job = job.changed(schedule=None, accumulate=1, compile=False, device="cuda")
        job = job.changed(gpu=home.gpu, gpu_memory=home.gpu_memory, writable=home.writable)
        batches = self._batches or (1, most_batch if self.has_batch else 1)
        task = Task("inspector.studies.fit.layouts.probing:probe", job, batches)
        probe: Probe = self._runner.run(task).result()
        return probe

    def _training(self, ranks: int) -> Training:
        if ranks in self._trainings:
            return self._trainings[ranks]
        stored, computed = self.facts.stored_size, self.facts.computed_size
        reduced = _ITEM_SIZES.get(dtype_name(str(self._given.get("reduce_dtype"))), computed)
        choice, nbytes = find_optimizer(self._job.optimizer), stored * _SIDE**2
        state = scratch = passes = 0.0
        if choice.cls:
            memory = choice.memory([Weight(nbytes, (_SIDE, _SIDE))], True, int)
            is_fused = self._job.optimizer_keywords.get("fused")
            state = memory.state_copies + memory.state_bytes / nbytes
            scratch = 0 if is_fused else memory.scratch_copies
            passes = 3 + (8 if scratch else 2) * state
        widening = stored / computed
        self._trainings[ranks] = Training(
            gpu=self.gpu,
            per_node=ranks_per_node(ranks),
            blocks=len(self.facts.blocks),
            stored_copies=widening,
            reduced_copies=reduced / computed,
            state_copies=widening * state,
            scratch_copies=widening * scratch,
            update_passes=widening * passes,
            imbalance=self._job.imbalance,
            needs_fsdp=self._needs_fsdp,
            is_offloaded=bool(self._given.get("offload")),
        )
        return self._trainings[ranks]
