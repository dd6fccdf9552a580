"""Wrapping a target's model as `--shard` asks, in the way that scripts usually do."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from inspector.emulation import emulated_at
from inspector.jobs.job import Job
from inspector.jobs.layout import (
    Layout,
    check_options,
    options_of,
    parse_layout,
    schedule_of,
    sizes_in,
)
from inspector.results.errors import InspectorError, describe
from inspector.results.notices import Notice, notice
from inspector.runtime.devices import is_sharded
from inspector.runtime.headroom import is_out_of_memory
from inspector.runtime.ranks.context_parallel import sequence_length, sequence_split
from inspector.runtime.ranks.expert_parallel import expert_layers, split_experts
from inspector.runtime.ranks.fsdp import fsdp_mesh, shard_units, unsynced
from inspector.runtime.ranks.mesh import Mesh
from inspector.runtime.ranks.sequence_parallel import check_tokens
from inspector.runtime.ranks.stages import cutting
from inspector.runtime.ranks.stages.plan import plan_stages
from inspector.runtime.ranks.stages.probing import forget_probe, probe_forward
from inspector.runtime.ranks.stages.schedule import Pipeline
from inspector.runtime.ranks.tensor_parallel import split_layers
from inspector.runtime.recompute import preserving_buffers, recompute, small_buffers
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import fill_randomly, parse_dtype
from inspector.torch_compat import distributed
from inspector.torch_compat.compiler import compile_in_place
from inspector.torch_compat.tensors import convert_module


@dataclasses.dataclass(frozen=True)
class Sharding:
    job: Job

    def __post_init__(self) -> None:
        check_options(self._shard, self.job.shard_keywords)
        for name in ("loss_parallel", "no_sync", "sequence_parallel"):
            if (value := self.job.shard_keywords.get(name, False)) not in (True, False):
                raise InspectorError(f"Cannot read --shard-set {name}={value}. Give true or false.")

    @property
    def _shard(self) -> str:
        return str(self.job.shard)

    @property
    def splits_weights(self) -> bool:
        return bool(sizes_in(self._shard).keys() - {"ddp", "cp"})

    def apply(
        self, step: Step, device: torch.device, lasting: ExitStack
    ) -> tuple[Step, list[Notice]]:
        """Wrap the model. Weights on 'meta' get memory once split, so only a share has to fit."""
        model = step.model
        if is_sharded(model) or isinstance(model, DistributedDataParallel):
            raise InspectorError("The target's model is wrapped already. Leave --shard out.")
        try:
            step, notices = self._spread(step, device, lasting)
        except InspectorError:
            raise
        except Exception as error:
            remedy = "Check --shard-set, or wrap it in a script and use `inspector watch`."
            if is_out_of_memory(error):
                remedy = "One rank's weights alone do not fit. Use --shard fsdp with more --ranks."
            raise InspectorError(
                f"Wrapping the model for --shard {self._shard} raised {describe(error)}. {remedy}"
            ) from error
        if device.type == "cuda":
            torch.cuda.empty_cache()  # the whole weights were there only because we built them
        return step, notices

    def _spread(
        self, step: Step, device: torch.device, lasting: ExitStack
    ) -> tuple[Step, list[Notice]]:
        keys, options = sizes_in(self._shard), self.job.shard_keywords
        layout = _with_replicas(parse_layout(self._shard, dist.get_world_size()), options)
        mesh = Mesh(layout, device, {*keys, "fsdp"} if self._uses_fsdp(layout) else keys)
        if options.get("loss_parallel"):
            from torch.distributed.tensor.parallel import loss_parallel

            lasting.enter_context(loss_parallel())
        if layout.pp > 1:
            return self._staged(step, mesh, device, lasting)
        if layout.cp > 1:
            step = lasting.enter_context(sequence_split(step, mesh.of("cp")))
        wrapper, notices = self._wrap(step.model, repeated_blocks(step.model), mesh, device)
        no_sync = wrapper.no_sync if wrapper else None
        # Replicas have nothing to gain from reducing each micro-batch.
        if self._uses_fsdp(layout) and options.get("no_sync", "fsdp" not in keys):
            no_sync = functools.partial(unsynced, step.model)
        return dataclasses.replace(step, wrapper=wrapper, no_sync=no_sync), notices

    def _staged(
        self, step: Step, mesh: Mesh, device: torch.device, lasting: ExitStack
    ) -> tuple[Step, list[Notice]]:
        job, layout, name = self.job, mesh.layout, type(step.model).__name__
        dtype = parse_dtype(job.shard_keywords.get("param_dtype"))
        step = cutting.with_inputs_in(step, dtype)
        switch_caches_off(step.model)  # a stage's would keep its keys and values for nothing
        forward = probe_forward(step, repeated_blocks(step.model), device, dtype)
        schedule, place = schedule_of(job, layout), layout.stage_of(dist.get_rank())
        plan = plan_stages(forward, schedule, job.accumulate, layout.pp, place)
        if layout.cp > 1:
            length = sequence_length(step)
            step = lasting.enter_context(sequence_split(step, mesh.of("cp")))
            cutting.split_tokens_in(forward, [*forward.outputs], length, length // layout.cp)
        if job.shard_keywords.get("sequence_parallel"):
            shape = forward.sent_at(1)[0].shape
            check_tokens(shape, layout.tp)
            cutting.split_tokens_in(forward, forward.blocks, shape[1], shape[1] // layout.tp)
        parts = cutting.keep_parts(step, forward, plan, device)
        forget_probe(device)
        modules, notices = [], []
        for part in parts:
            ends = part.is_first, part.is_last
            wrapper, own = self._wrap(part.model, part.blocks, mesh, device, ends)
            modules.append((part, wrapper or part.model))
            notices += own
        pipeline = Pipeline(plan, modules, step, mesh.of("pp").get_group(), device)
        notices[1:] = [notice("skipped_micro_batches")] if pipeline.skips else []
        model = cutting.model_of(parts, plan, name)
        return dataclasses.replace(step, model=model, pipeline=pipeline), notices

    def _is_replicated(self, layout: Layout) -> bool:
        return layout.batches * layout.cp > 1 or [*sizes_in(self._shard)] == ["ddp"]

    def _uses_fsdp(self, layout: Layout) -> bool:
        """DDP cannot take weights that are split, and FSDP over one rank replicates those too."""
        is_split = layout.tp * layout.ep > 1
        return "fsdp" in sizes_in(self._shard) or (self._is_replicated(layout) and is_split)

    def _wrap(
        self,
        model: Module,
        blocks: list[Module],
        mesh: Mesh,
        device: torch.device,
        ends: tuple[bool, bool] = (True, True),
    ) -> tuple[DistributedDataParallel | None, list[Notice]]:
        """Spread a model, or a pipeline's stage, over the other dimensions of the mesh."""
        layout, options, notices = mesh.layout, self.job.shard_keywords, []
        uses_fsdp, for_fsdp = self._uses_fsdp(layout), self._options_of("fsdp")
        if for_fsdp.pop("no_sync", False) or layout.pp > 1:  # gather the weights once in a step
            for_fsdp.setdefault("reshard_after_forward", False)
        _checkpoint(model, blocks, options.get("checkpoint", 0))
        if layout.tp > 1 or [*sizes_in(self._shard)] == ["tp"]:
            notices += split_layers(model, mesh.of("tp"), blocks, ends, **self._options_of("tp"))
        if layout.ep > 1 and (layout.pp == 1 or expert_layers(model)):
            experts = split_experts(model, mesh.of("ep").get_group())
            shard_units(experts, fsdp_mesh(mesh, ("cp",)), device, **for_fsdp)
        if uses_fsdp:
            shard_units([*blocks, model], fsdp_mesh(mesh, ("ep", "cp")), device, **for_fsdp)
        _materialize(model, torch.device("cpu") if options.get("offload") else device)
        # FSDP's hooks break the graph around each block, and equal blocks can share one.
        by_block = uses_fsdp or layout.pp > 1
        for part in ((by_block and blocks) or [model]) if self.job.compile else ():
            compile_in_place(part)
        if self._is_replicated(layout) and not uses_fsdp:
            group = mesh.of(("ddp", "cp")).get_group()
            for_ddp = self._options_of("ddp")
            return DistributedDataParallel(model, process_group=group, **for_ddp), notices
        if names := self._options_of("ddp"):
            raise InspectorError(
                f"With --shard {self._shard}, FSDP keeps the replicas and takes no --shard-set "
                f"{next(iter(names))}. Leave it out."
            )
        return None, notices

    def _options_of(self, key: str) -> dict[str, Any]:
        options = self.job.shard_keywords
        return {name: options[name] for name in options_of(key, options) if name != "replicas"}


def _with_replicas(layout: Layout, options: Mapping[str, Any]) -> Layout:
    replicas = options.get("replicas", 1)
    if type(replicas) is not int or replicas < 1 or layout.fsdp % replicas:
        raise InspectorError(
            f"{layout.fsdp} ranks cannot form {replicas} replicas. Give a divisor."
        )
    return layout._replace(ddp=layout.ddp * replicas, fsdp=layout.fsdp // replicas)


def _checkpoint(model: Module, blocks: list[Module], count: Any) -> None:
    """Checkpoint the first so many blocks, or with True all."""
    if not (isinstance(count, int) and count >= 0):
        raise InspectorError(
            f"Cannot checkpoint {count!r} blocks. Give --shard-set checkpoint a number, or true."
        )
    if count and not blocks:
        raise InspectorError("The model has no repeated blocks. Leave --shard-set checkpoint out.")
    for block in blocks if count is True else blocks[:count]:
        recompute(block, preserving_buffers if small_buffers(block) else None)
    if count:  # a recomputation would add its keys and values a second time
        switch_caches_off(model)


def switch_caches_off(model: Module) -> None:
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]


def repeated_blocks(model: Module) -> list[Module]:
    """The outermost modules that a list or a `Sequential` has several of, each with weights of
    its own. Where they are lists again, as a ResNet's stages are, it is their members."""
    uses = collections.Counter(id(w) for _, w in model.named_parameters(remove_duplicate=False))

    def is_unit(module: Module) -> bool:
        own = collections.Counter(id(w) for _, w in module.named_parameters(remove_duplicate=False))
        is_called = not isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
        return is_called and bool(own) and all(uses[key] == count for key, count in own.items())

    def within(module: Module) -> Iterator[Module]:
        is_list = isinstance(
            module, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential
        )
        kinds = collections.Counter(map(type, module.children()))
        for child in module.children():
            if is_list and kinds[type(child)] > 1 and is_unit(child):
                yield child
            else:
                yield from within(child)

    return list(within(model))


def _materialize(model: Module, device: torch.device) -> None:
    def with_memory(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        twin = torch.empty_like(tensor, device=device)
        own = distributed.local_part(twin) if distributed.is_dtensor(twin) else twin
        if not emulated_at(device):
            fill_randomly([own.zero_()])
        return twin

    if any(weight.is_meta for weight in model.parameters()):
        owners = {id(weight): path for path, weight in model.named_parameters()}
        places = {path: owners[id(w)] for path, w in model.named_parameters(remove_duplicate=False)}
        convert_module(model, with_memory)
        for path, owner in places.items():
            if path != owner:  # converting from 'meta' gives each place of a tied weight its own
                parent, _, name = path.rpartition(".")
                setattr(model.get_submodule(parent), name, model.get_parameter(owner))
