"""Wrapping a target's model as `--shard` asks, in the way that scripts usually do."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import Module

from inspector.emulation import emulated_at
from inspector.jobs.placement import check_sharding
from inspector.results.errors import InspectorError, describe
from inspector.results.notices import Notice
from inspector.runtime.devices import is_sharded
from inspector.runtime.headroom import is_out_of_memory
from inspector.runtime.ranks.tensor_parallel import split_layers
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import fill_randomly, parse_dtype
from inspector.torch_compat import distributed
from inspector.torch_compat.compiler import compile_in_place
from inspector.torch_compat.tensors import convert_module

# By kind, the keywords of --shard-set.


@dataclasses.dataclass(frozen=True)
class Sharding:
    kind: str
    options: Mapping[str, Any]
    compiles: bool = False

    def __post_init__(self) -> None:
        check_sharding(self.kind, self.options)

    def apply(self, step: Step, device: torch.device) -> tuple[Step, list[Notice]]:
        """Wrap the model. Weights on 'meta' get memory once split, so only a share has to fit."""
        model, notices = step.model, []
        if is_sharded(model) or isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise InspectorError("The target's model is wrapped already. Leave --shard out.")
        try:
            if self.kind == "fsdp":
                _fully_shard(model, device, **self.options)
            elif self.kind == "tp":
                notices = split_layers(
                    model, init_device_mesh(device.type, (dist.get_world_size(),))
                )
            _materialize(model, torch.device("cpu") if self.options.get("offload") else device)
            # FSDP's hooks break the graph around each block, and equal blocks can share one.
            parts = (self.kind == "fsdp" and repeated_blocks(model)) or [model]
            for part in parts if self.compiles else ():
                compile_in_place(part)
            if self.kind == "ddp":
                wrapper = torch.nn.parallel.DistributedDataParallel(model, **self.options)
                step = dataclasses.replace(step, wrapper=wrapper)
        except InspectorError:
            raise
        except Exception as error:
            remedy = "Check --shard-set, or wrap it in a script and use `inspector watch`."
            if is_out_of_memory(error):
                remedy = "One rank's weights alone do not fit. Use --shard fsdp with more --ranks."
            raise InspectorError(
                f"Wrapping the model for --shard {self.kind} raised {describe(error)}. {remedy}"
            ) from error
        if device.type == "cuda":
            torch.cuda.empty_cache()  # the whole weights were there only because we built them
        return step, notices


def _fully_shard(
    model: Module,
    device: torch.device,
    replicas: int = 1,
    offload: bool = False,
    param_dtype: str | None = None,
    reduce_dtype: str | None = None,
    **options: Any,
) -> None:
    from torch.distributed import fsdp

    ranks = dist.get_world_size()
    if type(replicas) is not int or replicas < 1 or ranks % replicas:
        raise InspectorError(f"{ranks} ranks cannot form {replicas} replicas. Give a divisor.")
    if replicas == 1:
        options["mesh"] = init_device_mesh(device.type, (ranks,))
    else:
        shape, names = (replicas, ranks // replicas), ("replicate", "shard")
        options["mesh"] = init_device_mesh(device.type, shape, mesh_dim_names=names)
    options["mp_policy"] = fsdp.MixedPrecisionPolicy(
        parse_dtype(param_dtype), parse_dtype(reduce_dtype)
    )
    if offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
    for unit in (*repeated_blocks(model), model):
        fsdp.fully_shard(unit, **options)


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
