"""Turning a job's target into a step."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import inspect
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from inspector.emulation import caveats, emulated_at
from inspector.emulation.pretrained import construction
from inspector.emulation.values.contents import is_weight
from inspector.emulation.values.uploads import uploads_unfollowed
from inspector.jobs.importing import exit_error, load_function
from inspector.jobs.job import Job, dtype_name
from inspector.results.errors import InspectorError, describe, suggestion
from inspector.runtime.devices import input_devices, parse_device
from inspector.runtime.headroom import available_bytes, failing_allocations, is_out_of_memory
from inspector.runtime.workloads import zoo
from inspector.runtime.workloads.step import Step, step_from
from inspector.runtime.workloads.zoo.common import OWN_FACTORY
from inspector.runtime.workloads.zoo.hf.adapters import ADAPTER_OPTIONS, Adapters
from inspector.runtime.workloads.zoo.hf.pretrained import kept_in_float32, stored_dtype
from inspector.torch_compat.compiler import compile_in_place
from inspector.torch_compat.source_lines import line_of
from inspector.torch_compat.tensors import convert_module

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
_META = torch.device("meta")
_KEYWORDS = "--batch, --seq and --set KEY=VALUE, or a sweep's grid"
_PURPOSE = "Name one that returns (model, args) or (model, args, kwargs)."
# The rest is for the recording forward and the largest node.
_LARGEST_SHARE_FOR_WEIGHTS = 0.6


def build(
    job: Job, function: Callable[..., Any] | None = None, is_blank: bool = False
) -> tuple[Step, torch.device | None]:
    """The job's step, and the device to measure it on if the model does not say.

    Args:
        function: From `load_factory`, if it has been imported.
        is_blank: A library's model needs no values, and its weights need not fit.
    """
    dtype, autocast = weights_dtype(job), parse_autocast(job.autocast)
    device = parse_device(job.device) if job.device else None
    factory, adapters, is_users = _factory_of(job, function)
    meta, step = job.meta, None
    if not (is_users or meta):
        step = _call(factory, job, _META)
        if device and (is_blank or (adapters and emulated_at(device))):
            # A model may make its buffers where its weights are, and those need their values.
            is_whole = not any(each.is_meta for each in step.model.buffers())
            step = _with_blank_weights(step, dtype) if is_whole else None
        else:
            meta, step = not _weights_fit(step.model, dtype, device), None
    if meta and (job.compile or adapters.quantize):
        raise InspectorError(
            f"--{'compile' if job.compile else 'quantize'} needs real weights, and these "
            "would be on 'meta', by --meta or because they do not fit. Use --gpu NAME, where "
            "weights take no memory, or fewer layers."
        )
    if step is None and device and emulated_at(device) and not meta:
        step = _build_without_values(factory, job, dtype, device)
    elif step is None:
        step = _call(factory, job, _META if meta else None)
    if device is None and any(weight.is_meta for weight in step.model.parameters()):
        inputs = [t.device for t in (*step.args, *step.kwargs.values()) if isinstance(t, Tensor)]
        device = next((d for d in inputs if d.type == "cuda"), torch.device("cpu"))
    adapters.quantize_layers(step.model, dtype)
    kept = set() if is_users else kept_in_float32(step.model, dtype)
    home = device or (torch.device("cpu") if adapters.quantize else None)
    step = _convert(step, dtype, home, kept)
    if is_blank and not (is_users or meta or emulated_at(device)):
        fill_randomly(step.model.parameters())
    step = dataclasses.replace(step, model=adapters.add_lora(step.model), autocast=autocast)
    if job.compile:
        compile_in_place(step.model)  # so that its modules keep their names
    return step, device


def _factory_of(
    job: Job, function: Callable[..., Any] | None
) -> tuple[Callable[[], Any], Adapters, bool]:
    """What builds the model, what is added to it, and whether the factory is the user's own."""
    source, _, name = job.target.partition(":")
    if function := function or load_factory(job.target):
        return _user_factory(function, job), Adapters(), True
    options = dict(job.keywords)
    adapters = Adapters(**{key: options.pop(key) for key in ADAPTER_OPTIONS if key in options})
    if adapters and source != "hf":
        raise InspectorError(f"--lora and --quantize are for hf: targets. {OWN_FACTORY}")
    return zoo.SOURCES[source](name, options), adapters, False


def fill_randomly(weights: Iterable[Tensor]) -> None:
    """Give weights random values. With zeros, a router would send every token to one expert."""
    for weight in weights:
        if weight.is_floating_point():
            weight.detach().normal_(std=0.02)


def _with_blank_weights(step: Step, dtype: torch.dtype | None) -> Step:
    """Replace the weights on 'meta' by host memory that is never written to, and takes no RAM."""
    blank: dict[Tensor, Tensor] = {}
    for module in step.model.modules():
        for name, weight in list(module.named_parameters("", False, remove_duplicate=False)):
            if weight.is_meta and weight not in blank:
                kind = dtype if weight.is_floating_point() else None
                empty = torch.empty_like(weight, device="cpu", dtype=kind)
                blank[weight] = torch.nn.Parameter(empty, weight.requires_grad)
                vars(blank[weight]).update(vars(weight))
            setattr(module, name, blank.get(weight, weight))
    return step


def weights_dtype(job: Job) -> torch.dtype | None:
    """The dtype that the job's model is converted to. None leaves it as it is built."""
    source, _, name = job.target.partition(":")
    if job.dtype is None and source == "hf" and name:
        return stored if (stored := stored_dtype(name)) is not torch.float32 else None
    return parse_dtype(job.dtype)


def parse_autocast(name: str | None) -> torch.dtype | None:
    if name is None or dtype_name(name) in ("bfloat16", "float16"):
        return parse_dtype(name)
    raise InspectorError(f"Autocast cannot use {name}. Use bfloat16 or float16.")


def parse_dtype(name: str | None) -> torch.dtype | None:
    if name is None:
        return None
    if dtype := _DTYPES.get(dtype_name(name)):
        return dtype
    raise InspectorError(
        f"Unknown dtype {name!r}.{suggestion(name, _DTYPES)} "
        "Use float32, bfloat16, float16 or float64."
    )


def load_factory(target: str) -> Callable[..., Any] | None:
    """Import a user's factory, which may work only once. None for a library's model."""
    source, _, name = target.partition(":")
    return None if source in zoo.SOURCES and name else load_function(target, _PURPOSE, zoo.SOURCES)


def _user_factory(function: Callable[..., Any], job: Job) -> Callable[[], Any]:
    name, options = job.target.rpartition(":")[2], job.keywords
    try:
        inspect.signature(function).bind(**options)
    except TypeError as error:
        raise InspectorError(
            f"Cannot call {name}{inspect.signature(function)}: {error}. Its arguments come from "
            f"{_KEYWORDS}."
        ) from error
    except ValueError:
        pass  # a built-in has no signature to check
    return lambda: function(**options)


def _build_without_values(
    factory: Callable[[], Any], job: Job, dtype: torch.dtype | None, gpu: torch.device
) -> Step:
    """The weights are initialised on the emulated GPU, which takes neither RAM nor time.

    They then go back to host memory that is never written to. Moving the model from there lays it
    out in the allocator as a script's `model.to(device)` would.
    """
    step = None
    try:
        with caveats.ignored():
            step = _call(factory, job, gpu, dtype)
    except InspectorError as error:
        if error.__cause__ and is_out_of_memory(error.__cause__):
            raise
    if step is None:  # it may run its model on the host, as for lazy layers
        gc.collect()
        torch.cuda.empty_cache()
        return _call(factory, job, None)
    for weight in step.model.parameters():
        if type(weight) is torch.nn.Parameter and weight.device == gpu and is_weight(weight):
            weight.data = torch.empty_like(weight, device="cpu")
    torch.cuda.empty_cache()
    return step


def _call(
    factory: Callable[[], Any],
    job: Job,
    home: torch.device | None,
    dtype: torch.dtype | None = None,
) -> Step:
    """Build the step. With a `home`, each weight goes there, valueless, as soon as it is made."""
    meta = home == _META
    try:
        # A weight on its way there is reserved but never written, so it need not fit.
        with _weights_on(home, dtype) if home else failing_allocations(torch.device("cpu")):
            built = factory()
    except InspectorError:
        raise
    except SystemExit as error:
        raise exit_error(f"Building {job.target}", error) from error
    except Exception as error:
        remedy = f"Check it, and the values from {_KEYWORDS}."
        if is_out_of_memory(error) and not meta:
            remedy = "Use --meta to measure it without its weights."
        elif not torch.cuda.is_available() and re.search("CUDA|NVIDIA", str(error)):
            remedy = "This machine has no GPU. Emulate one with --gpu NAME."
        elif meta and "meta" in str(error).lower():
            remedy = "With --meta it must not move or use its weights; choose a device by --device."
        raise InspectorError(
            f"Building {job.target} raised {describe(error)}, at {line_of(error)}. {remedy}"
        ) from error
    return step_from(built, job.target)


@contextlib.contextmanager
def _weights_on(home: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Move each new weight to `home`. Buffers and inputs stay real: their values may matter."""
    moved: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # a shared weight stays shared

    def move(module: torch.nn.Module, name: str, weight: Tensor) -> Any:
        if weight.device in (home, _META) or type(weight) is not torch.nn.Parameter:
            return None
        if home != _META and not is_weight(weight):  # its values are followed
            return None
        if id(weight) not in moved or moved[id(weight)][0]() is not weight:
            kind = dtype if weight.is_floating_point() else None
            empty = torch.empty_like(weight, device=home, dtype=kind)
            twin = torch.nn.Parameter(empty, weight.requires_grad)
            vars(twin).update(vars(weight))
            if home == _META:  # or transformers would draw its values, which is slow on 'meta'
                vars(twin)["_is_hf_initialized"] = True
            moved[id(weight)] = (weakref.ref(weight), twin)
        return moved[id(weight)][1]

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(move)
    with hook, construction.real_up_to(math.inf):  # none stays on the CPU
        yield


def _weights_fit(
    model: torch.nn.Module, dtype: torch.dtype | None, device: torch.device | None
) -> bool:
    """Whether the weights fit on the host as they are built, and on `device` once converted."""
    built = sum(weight.nbytes for weight in model.parameters())
    final = sum(w.numel() * dtype.itemsize for w in model.parameters()) if dtype else built
    needs = [(device or torch.device("cpu"), final)]
    if not emulated_at(device):
        needs.append((torch.device("cpu"), built))
    return all(size <= _LARGEST_SHARE_FOR_WEIGHTS * available_bytes(d) for d, size in needs)


def _convert(
    step: Step, dtype: torch.dtype | None, device: torch.device | None, in_float32: set[Tensor]
) -> Step:
    if dtype is None and device is None:
        return step
    converted: dict[int, Tensor] = {}
    # A factory that is written for a GPU may leave an input on the host on purpose, as lengths are.
    is_placed = emulated_at(device) is not None and device in input_devices(step)

    def tensor_to(tensor: Tensor, stays: bool = False) -> Tensor:
        kind = torch.float32 if tensor in in_float32 else dtype
        return tensor.to(
            device=None if tensor.is_meta or stays else device,
            dtype=kind if tensor.is_floating_point() else None,
        )

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in converted:
                twin = tensor_to(value.detach(), stays=is_placed)
                converted[id(value)] = twin.requires_grad_(value.requires_grad)
            return converted[id(value)]
        if isinstance(value, tuple | list):
            items = map(convert, value)
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, MutableMapping):
            for key in list(value):
                value[key] = convert(value[key])
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            for member in dataclasses.fields(value):
                object.__setattr__(value, member.name, convert(getattr(value, member.name)))
        return value

    try:
        is_quantized = any(type(w) is not torch.nn.Parameter for w in step.model.parameters())
        with uploads_unfollowed() if is_quantized else contextlib.nullcontext():
            convert_module(step.model, tensor_to)
        return dataclasses.replace(step, args=convert(step.args), kwargs=convert(step.kwargs))
    except Exception as error:
        remedy = "Use --meta." if is_out_of_memory(error) else "Convert it in its factory instead."
        raise InspectorError(f"Converting the model raised {describe(error)}. {remedy}") from error
