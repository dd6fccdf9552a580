"""FSDP2 for a target, over its part of the mesh."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from inspector.runtime.ranks.mesh import Mesh
from inspector.runtime.workloads.workload import parse_dtype
from inspector.torch_compat import distributed


@contextlib.contextmanager
def unsynced(model: Any) -> Iterator[None]:
    """FSDP keeps the weights gathered and the gradients whole, as a pipeline's schedule has it."""
    switches = model.set_requires_gradient_sync, model.set_reshard_after_backward
    try:
        for switch in switches:
            switch(False)
        yield
    finally:
        for switch in switches:
            switch(True)


def fsdp_mesh(mesh: Mesh, others: tuple[str, ...]) -> DeviceMesh:
    """The ranks of the `others` share the weights too, or without `fsdp` replicate them."""
    layout = mesh.layout
    if layout.fsdp == 1 and any(getattr(layout, key) > 1 for key in ("ddp", *others)):
        return mesh.of(("ddp", *others), "fsdp")
    return mesh.of("ddp", ("fsdp", *others)) if layout.ddp > 1 else mesh.of(("fsdp", *others))


def shard_units(
    units: list[Module],
    mesh: DeviceMesh,
    device: torch.device,
    offload: bool = False,
    param_dtype: str | None = None,
    reduce_dtype: str | None = None,
    **options: Any,
) -> None:
    from torch.distributed import fsdp

    options["mp_policy"] = fsdp.MixedPrecisionPolicy(
        parse_dtype(param_dtype), parse_dtype(reduce_dtype)
    )
    if offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
    for unit in units:
        for each in (*_in_other_dtypes(unit), unit):
            fsdp.fully_shard(each, mesh=mesh, **options)


def _in_other_dtypes(unit: Module) -> list[Module]:
    """FSDP trains one dtype in a unit, so a router that stays in float32 needs its own."""
    trained = {
        module: [weight for weight in module.parameters(recurse=False) if weight.requires_grad]
        for module in unit.modules()
        if not distributed.is_inside_fsdp(module)
    }
    weights = [weight for each in trained.values() for weight in each]
    usual = max(weights, key=Tensor.numel).dtype if weights else None
    others = (module for module, each in trained.items() if each and each[0].dtype != usual)
    return [module for module in others if module is not unit][::-1]
