"""Finding the parts of a model that remedies act on, and applying the remedies to them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from inspector import remedies
from inspector.jobs.job import Job
from inspector.runtime.ranks.sharding import repeated_blocks
from inspector.runtime.workloads.step import Step
from inspector.studies.fit.job import ModelStructure

_SLICES_IN_A_GPU = 48
# Whether a model's own checkpointing is on, and how to switch it off. The last is diffusers'.
_SWITCHES = (
    ("is_activation_checkpointing", "activation_checkpointing_disable"),
    ("is_gradient_checkpointing", "gradient_checkpointing_disable"),
    ("is_gradient_checkpointing", "disable_gradient_checkpointing"),
)
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def anatomy_of(step: Step, device: torch.device) -> ModelStructure:
    model: Any = step.model
    paths = {module: path for path, module in model.named_modules()}
    blocks = [paths[each] for each in repeated_blocks(model) if any(each.children())]
    # The default loss has no logits to chunk, and wants gradients.
    forward = dataclasses.replace(step, loss=step.loss or (lambda output: output)).loss_of
    found = remedies.survey(model, lambda: forward(device))
    inside = tuple(f"{block}." for block in blocks)
    tokenwise = [
        path
        for path in found.tokenwise
        if path.startswith(inside) and _has_intermediates(model.get_submodule(path))
    ]
    argument = next(
        (
            name
            for name in ("activation_checkpointing", "gradient_checkpointing")
            if hasattr(model, f"{name}_enable")
        ),
        None,
    )
    return ModelStructure(
        blocks=blocks,
        head=found.head,
        tokenwise=tokenwise,
        loss_tokens=_tokens_in_a_slice(model, [found.head] if found.head else [], device),
        tokenwise_tokens=_tokens_in_a_slice(model, tokenwise, device),
        is_float32=max(model.parameters(), key=_float_bytes).dtype is torch.float32,
        has_bfloat16=torch.cuda.get_device_capability(device)[0] >= 8,
        mixes_examples=any(isinstance(m, _BATCH_NORMS) and m.training for m in model.modules()),
        checkpointing_switch=_checkpointing_switch(model),
        checkpointing_argument=argument
        if hasattr(model, "save_pretrained") and hasattr(model, "dummy_inputs")
        else None,
    )


def _checkpointing_switch(model: nn.Module) -> str | None:
    for state, switch in _SWITCHES:
        if hasattr(model, switch):
            return switch if getattr(model, state, False) else None
    return None


def _tokens_in_a_slice(model: nn.Module, paths: list[str], device: torch.device) -> int:
    """Few slices are quicker. The widest tensor of one gets a small share of the GPU."""
    layers = (layer for path in paths for layer in model.get_submodule(path).modules())
    room = torch.cuda.get_device_properties(device).total_memory // _SLICES_IN_A_GPU
    tokens = room // (4 * max(map(_width, layers), default=1))
    return 2 ** max(tokens.bit_length() - 1, 7)


def _width(layer: nn.Module) -> int:
    """A quantized weight has another shape than its layer."""
    weights = layer.parameters(recurse=False)
    return getattr(
        layer, "out_features", max((max(w.shape, default=1) for w in weights), default=1)
    )


def _has_intermediates(module: nn.Module) -> bool:
    """As an MLP has, and a norm that is written out. A single layer has none to spare."""
    weight = getattr(module, "weight", None)
    if weight is None:
        return True
    return weight.dim() == 1 and not type(module).__module__.startswith("torch.")


def _float_bytes(weight: torch.Tensor) -> int:
    return weight.nbytes * weight.is_floating_point()


@contextlib.contextmanager
def remedied(model: Any, job: Job, anatomy: ModelStructure) -> Iterator[None]:
    """As the pasted lines would. A factory may give the same model again, so it is undone."""
    with contextlib.ExitStack() as stack:
        if job.remedies.get("checkpointed", 0) and anatomy.checkpointing_switch:
            for module in model.modules():
                settings = {k: v for k, v in vars(module).items() if "checkpointing" in k}
                stack.callback(vars(module).update, settings)
            getattr(model, anatomy.checkpointing_switch)()
        for path in anatomy.blocks[: job.remedies.get("checkpointed", 0)]:
            stack.enter_context(
                remedies.checkpoint(model.get_submodule(path), "offload" in job.remedies)
            )
        for path in anatomy.tokenwise if "chunk_tokens" in job.remedies else ():
            stack.enter_context(
                remedies.chunk_tokens(model.get_submodule(path), anatomy.tokenwise_tokens)
            )
        if "chunk_loss" in job.remedies and anatomy.head is not None:
            stack.enter_context(remedies.chunk_loss(model, anatomy.head, anatomy.loss_tokens))
        yield
