"""Making a job small enough for the CPU: a narrow configuration, few blocks and short inputs."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from inspector import emulation
from inspector.emulation import caveats
from inspector.jobs.job import Job
from inspector.results.errors import InspectorError
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.workload import build, load_factory
from inspector.runtime.workloads.zoo.hf import small_configs
from inspector.runtime.workloads.zoo.hf.configuration import configured, has_field
from inspector.studies.fit.gradients.batches import BATCH, cropped, mapped, with_noise
from inspector.studies.fit.gradients.passes import (
    MAX_COPIED_ELEMENTS,
    Operators,
    SmallCopy,
    TooLargeError,
)

_LENGTHS = 16, 256, 4096  # of `seq`. Raw audio needs the last
_MAX_FLOPS = 2e11  # of one forward
_MAX_WEIGHT_ELEMENTS = 6 * 10**8  # of the largest weight, which is the RAM that all large ones take
_OFFSETS = 1009  # where in that RAM a weight may start


def small_copy(job: Job) -> SmallCopy:
    """The smallest copy that runs. Raises what the first attempt did, if none does."""
    function, errors = load_factory(job.target), []
    for smaller in _smaller_jobs(job):
        try:
            with emulation.unlimited(), caveats.ignored():
                step, _ = build(smaller, function, is_blank=True)
                return copy_of(step)
        except TooLargeError:
            raise  # the later ones are larger
        except Exception as error:
            errors.append(error.with_traceback(None))  # which would keep the model
    raise errors[0]


def _smaller_jobs(job: Job) -> Iterator[Job]:
    keywords = dict(job.keywords)
    if type(keywords.get("batch")) is int:
        keywords["batch"] = BATCH
    source, _, name = job.target.partition(":")
    shrunk: list[dict[str, Any]] = [{}]
    lengths: list[dict[str, Any]] = [{}]
    if type(seq := keywords.get("seq")) is int:
        lengths = [{"seq": each} for each in (*(n for n in _LENGTHS if n < seq), seq)]
    if source == "hf":
        # A hybrid model's cache needs more layers than the copy has.
        dropped = "quantize", "use_cache"
        keywords = {k: v for k, v in keywords.items() if k.rpartition(".")[2] not in dropped}
        shrunk = _small_settings(name, keywords)
        lengths = lengths if seq else [*({"seq": each} for each in _LENGTHS), {}]
    for settings, length in itertools.product(shrunk, lengths):
        dtype = "float32" if source == "hf" else None
        yield Job(job.target, keywords | settings | length, dtype, device=job.device)


def _small_settings(name: str, keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    whole = configured(name, {})
    fields = {key: value for key, value in keywords.items() if has_field(whole, key)}
    config = configured(name, fields) if fields else whole
    # It is dropout by another name, but NumPy draws it.
    plain = {key: False for key in ["apply_spec_augment"] if has_field(config, key)}
    distinct = {repr(each): each | plain for each in small_configs.attempts(config)}
    return list(distinct.values())


def copy_of(step: Step) -> SmallCopy:
    """Take a step to the CPU, in float32 and with random weights. Its model is used up."""
    if any(map(nn.parameter.is_lazy, step.model.parameters())):
        with torch.no_grad():
            step.model(*step.args, **step.kwargs)
    shared = _fill_weights(step.model)
    for module in step.model.modules():
        for name, value in (*module.named_buffers("", False, False), *vars(module).items()):
            if isinstance(value, Tensor):
                setattr(module, name, _on_cpu((), value))
    inputs = with_noise(mapped((step.args, step.kwargs), _on_cpu))
    whole = SmallCopy(Step(step.model, *inputs), shared)
    models = [step.model]
    if shared:
        models.insert(0, _without_repeats(whole.fresh().model))
    *smaller, _ = itertools.product(models, filter(None, [cropped(inputs), inputs]))
    for model, (args, kwargs) in smaller:
        small = SmallCopy(Step(model, args, kwargs), shared)
        with contextlib.suppress(Exception):  # its forward may count on all blocks, or on a size
            small.loss(small.inputs, Operators(_MAX_FLOPS))
            return small
    whole.loss(inputs, Operators(_MAX_FLOPS))
    return whole


def _on_cpu(key: object, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_half = value.is_floating_point() and value.itemsize < 4
    return value.detach().to("cpu", torch.float32 if is_half else None)


def _fill_weights(model: nn.Module) -> list[nn.Parameter]:
    """Give all weights values, and return the large ones, which are frozen views of one tensor.

    An emulated GPU has no values to copy, and a weight that starts at zero would hide the gradients
    of all before it. The small weights' gradients depend on all of backward.
    """
    names = {weight: name for name, weight in model.named_parameters()}
    if any(type(each) is not nn.Parameter or not each.is_floating_point() for each in names):
        raise InspectorError("It has weights that are quantized or sharded.")
    weights = sorted(names, key=lambda weight: (not weight.requires_grad, weight.numel()))
    totals = itertools.accumulate(weight.numel() for weight in weights)
    count = max(sum(total <= MAX_COPIED_ELEMENTS for total in totals), 1)
    shared = [weight for weight in weights[count:] if weight.dim() > 1]
    if max(map(torch.numel, weights)) > _MAX_WEIGHT_ELEMENTS:
        raise TooLargeError
    pool = torch.empty(max(map(torch.numel, shared), default=0) + _OFFSETS).normal_(std=0.02)
    for place, weight in enumerate(shared):
        weight.requires_grad_(False)
        weight.data = pool[place % _OFFSETS :][: weight.numel()].view(weight.shape)
    pooled = set(shared)
    for weight in (each for each in weights if each not in pooled):
        noise = torch.randn(weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32))
        if weight.dim() > 1:
            weight.data = noise * max(weight.shape[1:].numel(), 1) ** -0.5
        else:
            weight.data = 0.1 * noise + (0 if "bias" in names[weight] else 1)
    return shared


def _without_repeats(model: nn.Module) -> nn.Module:
    """Of the blocks in a list that are made alike, keep the first and the last."""
    for blocks in list(model.modules()):
        if isinstance(blocks, nn.ModuleList | nn.Sequential):
            alike = collections.defaultdict(list)
            for place, block in enumerate(blocks):
                if shapes := tuple(weight.shape for weight in block.parameters()):
                    parts = tuple(map(type, block.modules()))
                    buffers = tuple(name for name, _ in block.named_buffers())
                    alike[parts, shapes, buffers].append(place)
            for place in sorted((n for each in alike.values() for n in each[1:-1]), reverse=True):
                del blocks[place]
    return model
