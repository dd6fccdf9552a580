"""From a whole model to the parts that one rank of a pipeline keeps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from inspector.runtime.ranks.stages.parts import ModelPart
from inspector.runtime.ranks.stages.plan import StagePlan
from inspector.runtime.ranks.stages.probing import ForwardMap, Spec
from inspector.runtime.workloads.step import Step
from inspector.torch_compat.tensors import mapped


def with_inputs_in(step: Step, dtype: torch.dtype | None) -> Step:
    """FSDP would convert them, but a stage is not called with them."""

    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    args, kwargs = mapped(Tensor, converted, (step.args, step.kwargs))
    return dataclasses.replace(step, args=args, kwargs=kwargs)


def split_tokens_in(forward: ForwardMap, modules: Sequence[nn.Module], old: int, new: int) -> None:
    """These modules' outputs will have `new` tokens where the probe saw `old` ones."""

    def split(spec: Spec) -> Spec:
        if spec.shape[1:2] != (old,):
            return spec
        return Spec(torch.Size([spec.shape[0], new, *spec.shape[2:]]), spec.dtype)

    for module in modules:
        forward.outputs[module] = mapped(Spec, split, forward.outputs[module])


def keep_parts(
    step: Step, forward: ForwardMap, plan: StagePlan, device: torch.device
) -> list[ModelPart]:
    """The other ranks' weights give up their memory."""
    taken: set[Tensor] = set()
    parts = [ModelPart(step, forward, span, device, taken) for span in plan.spans_on(plan.place)]
    kept = {weight for part in parts for weight in part.model.parameters()}
    for weight in step.model.parameters():
        if weight not in kept and not weight.is_meta:
            weight.data = weight.new_empty(0)
    return parts


def model_of(parts: Sequence[ModelPart], plan: StagePlan, name: str) -> nn.Module:
    """One module for a rank's parts, which goes by the model's `name`."""
    if len(parts) == 1:
        return parts[0].model
    stages = zip(plan.own_stages, parts, strict=True)
    return type(name, (nn.ModuleDict,), {})({f"stage{at}": part.model for at, part in stages})
