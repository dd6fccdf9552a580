"""What a grid's keys mean for a target: its own keywords, or something that we do to its model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from inspector.jobs.job import Job
from inspector.results.errors import InspectorError, describe
from inspector.runtime.workloads import zoo
from inspector.runtime.workloads.workload import load_factory, parse_autocast, parse_dtype
from inspector.studies.sweep.tasks import KeyCheck

_ATTENTION, _CHECKPOINTING = "attn_implementation", "gradient_checkpointing"
_SHORT = {"attention": _ATTENTION, "checkpointing": _CHECKPOINTING}
_CONVERSIONS = ("dtype", "autocast")
_OURS = (*_CONVERSIONS, _ATTENTION, _CHECKPOINTING)


def check_keys(target: str, axes: Mapping[str, list[Any]]) -> KeyCheck:
    source, _, name = target.partition(":")
    named, takes_any = _parameters(load_factory(target))
    if source in zoo.SOURCES:
        others = {key: values[0] for key, values in axes.items() if _long(key, ()) not in _OURS}
        ours = _OURS if source == "hf" else _CONVERSIONS
        known = [*zoo.option_names(source, name, others), *ours]
    else:
        known = [*named, *_OURS, *(axes if takes_any else ())]
    known += [short for short, long in _SHORT.items() if long in known]
    taken = [key for key in axes if key in known]
    try:
        for short, long in _SHORT.items():
            if short in taken and _long(short, named) in taken and short not in named:
                raise InspectorError(f"{short} and {long} are the same key. Give only one of them.")
        for key in taken:
            for value in axes[key]:
                _sort(target, {key: value}, named)
    except InspectorError as error:
        return KeyCheck(taken, known, str(error))
    return KeyCheck(taken, known, None)


def job_of_point(
    job: Job, function: Callable[..., Any] | None, values: Mapping[str, Any]
) -> tuple[Job, Callable[[torch.nn.Module], None]]:
    """The point's job, and what to do to its model once it is built."""
    keywords, ours = _sort(job.target, values, _parameters(function)[0])
    fields = {key: ours.pop(key) for key in _CONVERSIONS if key in ours}
    if job.target.startswith("hf:"):
        keywords, ours = keywords | ours, {}

    def adjust(model: torch.nn.Module) -> None:
        for key, value in ours.items():
            _apply(model, key, value)

    return job.changed(keywords=keywords, **fields), adjust


def _parameters(function: Callable[..., Any] | None) -> tuple[list[str], bool]:
    """The keywords that a factory names, and whether it takes others as well."""
    if function is None:
        return [], False
    parameters = inspect.signature(function).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _long(key: str, named: Collection[str]) -> str:
    return key if key in named else _SHORT.get(key, key)


def _sort(
    target: str, values: Mapping[str, Any], named: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that go to the target as they are, and those that are ours to apply."""
    keywords, ours = {}, {}
    for written, value in values.items():
        if (key := _long(written, named)) in _OURS and key not in named:
            ours[key] = _checked(key, value)
            continue
        is_size = key in ("batch", "seq") and target.partition(":")[0] in zoo.SOURCES
        if is_size and not (type(value) is int and value > 0):
            raise InspectorError(f"{key} cannot be {value!r}. Give a whole number from 1 up.")
        keywords[key] = value
    return keywords, ours


def _checked(key: str, value: Any) -> Any:
    if key == "dtype":
        parse_dtype(str(value))
    elif key == "autocast":
        if str(value).lower() in ("false", "off", "none"):
            return None
        parse_autocast(str(value))
    elif key == _CHECKPOINTING and not isinstance(value, bool):
        raise InspectorError(f"{key} cannot be {value!r}. Write true or false, without quotes.")
    elif key == _ATTENTION and not isinstance(value, str):
        raise InspectorError(f'{key} cannot be {value!r}. Give a name, such as "eager" or "sdpa".')
    return value


def _apply(model: torch.nn.Module, key: str, value: Any) -> None:
    remedy = f"Give the factory a parameter {key}, and apply it there."
    parts = _transformers_in(model)
    if not parts and value is not False:
        raise InspectorError(
            f"{key} can be set only on a transformers model, and {type(model).__name__} has none. "
            f"{remedy}"
        )
    for part in parts:
        name = type(part).__name__
        try:
            if key == _ATTENTION:
                part.set_attn_implementation(value)
            elif value:
                part.gradient_checkpointing_enable()
            elif part.is_gradient_checkpointing:
                part.gradient_checkpointing_disable()
        except Exception as error:
            raise InspectorError(
                f"Cannot set {key} to {value!r} on {name} ({describe(error)}). Give another value."
            ) from error
        # In both cases transformers would go on as before.
        if key == _ATTENTION and part.config._attn_implementation != value:
            raise InspectorError(f"{name} cannot change its attention once it is built. {remedy}")
        if value is True and not part.training:
            raise InspectorError(
                f"{name} checkpoints only in train mode. Return it after .train()."
            )


def _transformers_in(module: torch.nn.Module) -> list[Any]:
    """The outermost transformers models, which pass a setting on to those inside them."""
    if hasattr(module, "set_attn_implementation"):
        return [module]
    return [found for child in module.children() for found in _transformers_in(child)]
