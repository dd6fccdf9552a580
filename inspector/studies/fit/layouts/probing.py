"""Measuring what a model's parts cost on one rank, in a process of its own.

Most blocks repeat an earlier one, so they are taken out of the model before it is split and run.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import statistics
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from inspector import emulation
from inspector.emulation import caveats
from inspector.emulation.timing.stopwatch import Stopwatch
from inspector.emulation.workspaces import cudnn_search_skipped
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError, describe
from inspector.runtime.devices import parse_device
from inspector.runtime.ranks.context_parallel import sequence_length
from inspector.runtime.ranks.expert_parallel import expert_count, expert_parameters
from inspector.runtime.ranks.sharding import repeated_blocks
from inspector.runtime.ranks.targets import step_of
from inspector.runtime.ranks.tensor_parallel import undivided_heads
from inspector.runtime.tensors import find_tensors
from inspector.runtime.workloads.losses import AssumedLoss
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import load_factory, parse_dtype
from inspector.studies.fit.layouts.costs import ModelCosts, ModelFacts, PartCosts, Probe
from inspector.torch_compat import distributed
from inspector.torch_compat.source_lines import line_of

_FIRST, _LAST = "<first>", "<last>"  # no module's path
_LINEAR = 1.7  # once twice the batch takes so much longer, the host no longer sets the pace
_MAX_TP = 64
_TRIES = 2  # batch norm needs two examples


def probe(job: Job, least_batch: int, most_batch: int) -> Probe:
    """Double the batch, until the costs of a larger one follow from the last two."""
    function, costs, errors = load_factory(job.target), {}, []
    batch, before = least_batch, 0.0
    while True:
        sized = job.with_keywords(batch=batch) if "batch" in job.keywords else job
        try:
            facts, costs[batch] = _measured(sized, function)
        except InspectorError as error:
            errors.append(error)
            if costs or len(errors) == _TRIES:
                break
        else:
            seconds = _seconds(costs[batch], len(facts.blocks))
            if before and seconds > _LINEAR * before:
                break
            before = seconds
        if batch >= most_batch:
            break
        batch = min(2 * batch, most_batch)
    if not costs:
        raise InspectorError(str(errors[0]))
    return Probe(facts, costs)


def _seconds(costs: ModelCosts, blocks: int) -> float:
    part = costs.block if blocks else costs.first
    return part.forward_seconds + part.backward_seconds


def _measured(
    job: Job, function: Callable[..., Any] | None, shortens: bool = True
) -> tuple[ModelFacts, ModelCosts]:
    gc.collect()
    survey = _Survey(job, shortens)
    with (
        emulation.unlimited(),
        caveats.ignored(),
        step_of(job, function, is_blank=True, adjust=survey.take) as (step, _),
        cudnn_search_skipped(),
    ):
        facts = survey.facts._replace(length=sequence_length(step))
        try:
            return facts, _costs_of(step, survey.stand_ins, facts.computed_size / facts.stored_size)
        except InspectorError:
            raise
        except Exception as error:
            if not survey.has_shortened:
                where = f"{describe(error)}, at {line_of(error)}"
                raise InspectorError(
                    f"The step raised {where}. Check that the model trains on these inputs."
                ) from error
    return _measured(job, function, shortens=False)  # its forward may count on all of its blocks


class _Survey:
    """Looks at the whole model, and then takes out the blocks at each list's end that repeat."""

    def __init__(self, job: Job, shortens: bool) -> None:
        self._computed = parse_dtype(job.shard_keywords.get("param_dtype"))
        self._shortens, self.has_shortened = shortens, False
        self.stand_ins: list[str] = []  # for each block, the path of itself or of one like it

    def take(self, model: nn.Module) -> None:
        paths = {module: path for path, module in model.named_modules()}
        blocks = [paths[each] for each in repeated_blocks(model)]
        weights = [w for w in model.parameters() if not nn.parameter.is_lazy(w)]
        trained = [each for each in weights if each.requires_grad]
        stored = max(trained, key=Tensor.numel).element_size() if trained else 4
        self.facts = ModelFacts(
            name=type(getattr(model, "get_base_model", lambda: model)()).__name__,
            model_type=getattr(getattr(model, "config", None), "model_type", None),
            blocks=blocks,
            experts=expert_count(model),
            tensor_ranks=[n for n in range(1, _MAX_TP + 1) if not undivided_heads(model, n)],
            length=0,
            stored_size=stored,
            computed_size=self._computed.itemsize if self._computed else stored,
        )
        self.stand_ins = []
        for _, siblings in itertools.groupby(blocks, lambda path: path.rpartition(".")[0]):
            self.stand_ins += self._shorten(model, list(siblings))

    def _shorten(self, model: nn.Module, paths: list[str]) -> list[str]:
        kinds = [_kind_of(model.get_submodule(path)) for path in paths]
        kept = max(2, 1 + max(map(kinds.index, kinds))) if self._shortens else len(paths)
        like = dict(zip(kinds[:kept], paths[:kept], strict=True))
        for path in paths[kept:]:
            parent, _, name = path.rpartition(".")
            delattr(model.get_submodule(parent), name)
            self.has_shortened = True
        return [*paths[:kept], *(like[kind] for kind in kinds[kept:])]


def _kind_of(block: nn.Module) -> Hashable:
    weights = (w for w in block.parameters() if not nn.parameter.is_lazy(w))
    return type(block), *((each.shape, each.requires_grad) for each in weights)


def _costs_of(step: Step, stand_ins: list[str], narrowing: float) -> ModelCosts:
    device, model, loss_of = parse_device("cuda"), step.model, AssumedLoss(step)
    blocks = {path: model.get_submodule(path) for path in stand_ins}
    weights = _weights_by_part(model, blocks, narrowing)
    outputs: list[Any] = []

    def keep(output: Any) -> Any:
        outputs.append(output)
        return loss_of(output)

    step = dataclasses.replace(step, loss=keep)
    with _without_data_parallelism(step):
        step.forward(device).backward()  # which leaves the gradients and the workspaces
        with_outputs = torch.cuda.memory_allocated(device)
        outputs.clear()
        output_bytes = with_outputs - torch.cuda.memory_allocated(device)
        (passes := _Passes(device)).run(step, blocks)
    parts = {name: passes.costs_of(name, weights[name]) for name in (_FIRST, _LAST, *blocks)}
    mean = PartCosts(*map(statistics.fmean, zip(*map(parts.get, stand_ins), strict=True)))
    hidden = sum(passes.output_bytes.get(path, 0) for path in stand_ins) / max(len(stand_ins), 1)
    return ModelCosts(parts[_FIRST], mean, parts[_LAST], hidden, output_bytes)


def _without_data_parallelism(step: Step) -> contextlib.AbstractContextManager[object]:
    """Its costs depend on the rest of the layout, so the formulas add them."""
    for module in step.model.modules():
        if isinstance(module, FSDPModule):
            module.set_requires_gradient_sync(False)
            module.set_reshard_after_forward(False)
            module.set_reshard_after_backward(False)
    return step.wrapper.no_sync() if step.wrapper else contextlib.nullcontext()


def _weights_by_part(
    model: nn.Module, blocks: dict[str, nn.Module], narrowing: float
) -> dict[str, PartCosts]:
    owners = {id(w): path for path, block in blocks.items() for w in block.parameters()}
    experts = set(map(id, expert_parameters(model)))
    parts: dict[str, PartCosts] = collections.defaultdict(PartCosts)
    outside = _FIRST
    for weight in model.parameters():
        outside = _LAST if id(weight) in owners else outside
        if not nn.parameter.is_lazy(weight):
            name, nbytes = owners.get(id(weight), outside), _local_bytes(weight) * narrowing
            whole, trained, expert, *_ = parts[name]
            parts[name] = PartCosts(
                whole + nbytes,
                trained + (nbytes if weight.requires_grad else 0),
                expert + (nbytes if id(weight) in experts else 0),
            )
    return parts


def _local_bytes(tensor: Tensor) -> int:
    local = distributed.local_part(tensor) if distributed.is_dtensor(tensor) else tensor
    return local.numel() * local.element_size()


class _Stretch(NamedTuple):
    """The start of some work of one part. It lasts until the next one starts."""

    part: str
    is_backward: bool
    allocated_bytes: int
    peak_bytes: int  # of the one before


class _Passes:
    """A forward and a backward, divided among the parts."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stopwatch = device, Stopwatch(emulation.clock())
        self._stretches: list[_Stretch] = []
        self._is_backward = False
        self.output_bytes: dict[str, int] = {}  # by block

    def run(self, step: Step, blocks: dict[str, nn.Module]) -> None:
        with contextlib.ExitStack() as stack:
            for path, block in blocks.items():
                before, after = (functools.partial(f, path) for f in (self._before, self._after))
                stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(after))
            stack.enter_context(self._stopwatch.running())
            self._start(_FIRST)
            loss = step.forward(self._device)
            self._is_backward = True
            self._start(self._stretches[-1].part)
            loss.backward()
            self._start("")
        self._readings = self._stopwatch.readings_on(emulation.clock().gpu)

    def _start(self, part: str) -> None:
        self._stopwatch.mark()
        now, peak = (f(self._device) for f in _COUNTERS)
        self._stretches.append(_Stretch(part, self._is_backward, now, peak))
        torch.cuda.reset_peak_memory_stats(self._device)

    def _before(self, path: str, _: nn.Module, *inputs: Any) -> None:
        if self._is_backward:  # the model checkpoints its blocks itself
            return
        if len(self._stretches) == 1:
            self._start_in_backward(_FIRST, inputs)
        self._start(path)

    def _after(self, path: str, _: nn.Module, args: Any, output: Any) -> None:
        if not self._is_backward:
            self._start(_LAST)
            self._start_in_backward(path, output)
            self.output_bytes[path] = max(map(_local_bytes, find_tensors(output)), default=0)

    def _start_in_backward(self, part: str, tensors: Any) -> None:
        if flowing := [each for each in find_tensors(tensors) if each.requires_grad]:
            flowing[0].register_hook(lambda _: self._start(part))

    def costs_of(self, part: str, weights: PartCosts) -> PartCosts:
        saved, scratch, seconds = 0, 0, {False: 0.0, True: 0.0}
        for at, (start, end) in enumerate(itertools.pairwise(self._stretches)):
            if start.part == part:
                seconds[start.is_backward] += self._readings[at + 1].since(self._readings[at])[0]
                scratch = max(
                    scratch, end.peak_bytes - max(start.allocated_bytes, end.allocated_bytes)
                )
                saved += 0 if start.is_backward else end.allocated_bytes - start.allocated_bytes
        return weights._replace(
            saved_bytes=max(saved, 0),
            scratch_bytes=scratch,
            forward_seconds=seconds[False],
            backward_seconds=seconds[True],
        )


_COUNTERS = torch.cuda.memory_allocated, torch.cuda.max_memory_allocated
