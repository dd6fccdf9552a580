"""Deciding which device a step is measured on."""

from __future__ import annotations

from typing import Any

import torch

from inspector.results.errors import InspectorError
from inspector.runtime.tensors import find_tensors
from inspector.runtime.workloads.step import Step
from inspector.torch_compat import distributed


def parse_device(device: Any) -> torch.device:
    """A device that exists here and that we have a meter for."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InspectorError(
            f"Unknown device {device!r}. Use 'cpu', 'cuda' or 'cuda:N'."
        ) from error
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type != "cuda":
        raise InspectorError(
            f"There is no meter for the device {parsed.type!r}. Measure on 'cpu' or 'cuda'."
        )
    if not torch.cuda.is_available():
        raise InspectorError(
            f"CUDA is not available to torch {torch.__version__} on this machine. Measure on "
            "'cpu', emulate a GPU with --gpu NAME, or use a machine with an NVIDIA GPU and a CUDA "
            "build of torch."
        )
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    if index >= torch.cuda.device_count():
        raise InspectorError(
            f"There is no device {parsed}. Use cuda:0 to cuda:{torch.cuda.device_count() - 1}."
        )
    return torch.device("cuda", index)


def place(step: Step, requested: Any) -> tuple[torch.device, bool]:
    """The device to measure on, and whether the model is on `meta`."""
    _refuse_sharded(step.model)
    weights = {t.device for t in (list(step.model.parameters()) or step.model.buffers())}
    inputs = input_devices(step)
    on_meta = is_on_meta(step.model)
    real = weights - {torch.device("meta")}
    if len(real) > 1:
        raise InspectorError(
            f"The model is spread over several devices ({_listed(real)}), so its calls cannot be "
            "run one at a time. `inspector.track` and `inspector watch` give figures for each "
            "device. Or move it to one device, or inspect it on 'meta' with device=."
        )
    device = parse_device(requested) if requested is not None else None
    if real:
        (home,) = real
        if device is not None and device != home:
            raise InspectorError(
                f"The model is on {home}, but device={requested!r} was asked for, and inspect "
                "never moves a model. Move it first, or leave device out."
            )
        device = parse_device(home)
    elif device is None:
        candidates = sorted(inputs - {torch.device("meta")}, key=lambda d: d.type == "cpu")
        if not candidates and (on_meta or inputs):
            raise InspectorError(
                "The model and its inputs are on 'meta', which has no memory. Say where to "
                "measure it, with device='cpu' or device='cuda'."
            )
        device = parse_device(candidates[0] if candidates else "cpu")
    on_meta = on_meta or (not weights and torch.device("meta") in inputs)
    # Host inputs are left to the model: it may move them itself, or want them there.
    allowed = {device, torch.device("cpu"), *([torch.device("meta")] if on_meta else [])}
    if inputs - allowed:
        raise InspectorError(misplaced_inputs(inputs - allowed, device))
    return device, on_meta


def is_on_meta(model: torch.nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def input_devices(step: Step) -> set[torch.device]:
    return {tensor.device for tensor in find_tensors((step.args, step.kwargs))}


def misplaced_inputs(found: set[torch.device], device: torch.device) -> str:
    return (
        f"The model runs on {device}, but it has inputs on {_listed(found)}. "
        f"Create them on {device}, or move them with .to('{device}')."
    )


def _listed(devices: set[torch.device]) -> str:
    return ", ".join(sorted(map(str, devices)))


def homes_of(model: torch.nn.Module) -> list[torch.device]:
    """The devices of a model's weights, and those that offloaded ones go to. GPUs come first."""
    devices = {each.device for each in (list(model.parameters()) or model.buffers())}
    for module in model.modules():
        if distributed.is_fsdp(module):
            devices |= {each.device for each in distributed.managed_weights(module)}
        if isinstance(module, torch.nn.DataParallel):
            devices |= {torch.device("cuda", index) for index in module.device_ids}
        for hook in accelerates_hooks(module):
            if getattr(hook, "execution_device", None) is not None:
                devices.add(torch.device(hook.execution_device))
    real = {parse_device(each) for each in devices - {torch.device("meta")}}
    return sorted(real or {torch.device("cpu")}, key=lambda d: (d.type == "cpu", d.index))


def accelerates_hooks(module: torch.nn.Module) -> list[Any]:
    """A module's hooks from accelerate, with which a `device_map` moves weights and inputs."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_offloaded(model: torch.nn.Module) -> bool:
    """Whether accelerate offloads the model's weights, which show as 'meta' between calls."""
    hooks = (hook for module in model.modules() for hook in accelerates_hooks(module))
    return any(getattr(hook, "offload", False) for hook in hooks)


def is_sharded(model: torch.nn.Module) -> bool:
    return any(map(_has_shards, model.modules()))


def _has_shards(module: torch.nn.Module) -> bool:
    weights = module.parameters(recurse=False)
    return distributed.is_fsdp(module) or any(map(distributed.is_dtensor, weights))


def _refuse_sharded(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        replicated = isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1
        if _has_shards(module) or replicated:
            raise InspectorError(
                f"{name or 'The model'} ({type(module).__name__}) is sharded or spread over "
                "several devices, so its calls cannot be run one at a time. Measure a real step "
                "with inspector.track(model), `inspector watch --ranks N SCRIPT.py` or `inspector "
                "track TARGET --ranks N --shard fsdp`. Or inspect the model before it is wrapped."
            )
