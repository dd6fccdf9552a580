"""`hf:` targets: a configuration of transformers becomes a model with its inputs."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from inspector.results.errors import InspectorError, describe
from inspector.runtime.workloads.zoo.common import BATCH, OWN_FACTORY, Factory, library
from inspector.runtime.workloads.zoo.hf.adapters import ADAPTER_OPTIONS
from inspector.runtime.workloads.zoo.hf.audio import audio_input
from inspector.runtime.workloads.zoo.hf.configuration import (
    configured,
    field_names,
    has_field,
    refuse_quantization,
)
from inspector.runtime.workloads.zoo.hf.images import pixel_input
from inspector.runtime.workloads.zoo.hf.inputs import (
    InputSizes,
    UnknownInputsError,
    find_recipe,
    make_inputs,
    media_of,
)
from inspector.runtime.workloads.zoo.hf.spec import ModelSpec
from inspector.runtime.workloads.zoo.hf.text import check_length
from inspector.torch_compat.source_lines import line_of

_SIZE_OPTIONS = {"image_size": pixel_input, "audio_length": audio_input}


def hf_factory(name: str, options: dict[str, Any]) -> Factory:
    checkpointing = options.pop("gradient_checkpointing", False)
    if options.keys() & {"dtype", "torch_dtype"}:
        raise InspectorError("A configuration's dtype does not convert the model. Use --dtype.")
    asked = {key: options.pop(key) for key in _SIZE_OPTIONS if key in options}
    batch, seq = options.pop("batch", BATCH), options.pop("seq", None)
    sizes = InputSizes(batch, seq, text_only=options.pop("text_only", False), **asked)
    config = configured(name, options)
    spec = ModelSpec(_model_class(name, config), config)
    for option, value in asked.items():
        _check_size(spec, option, value)
    if sizes.text_only and not spec.takes("input_ids"):
        raise InspectorError(f"{spec.name} takes no text. Leave text_only out.")
    if sizes.image_size:  # a tower's table of positions may have to match the image
        keys = [key for key in ("image_size", "vision_config.image_size") if has_field(config, key)]
        sides = {key: _like(sizes.image_size, operator.attrgetter(key)(config)) for key in keys}
        spec = ModelSpec(spec.cls, configured(name, sides | options))
    refuse_quantization(name, spec.config)
    try:
        recipe = find_recipe(spec, sizes)
    except UnknownInputsError as error:
        raise _needs_factory(name, spec, sizes, str(error)) from error
    except Exception as error:
        raise InspectorError(
            f"Building hf:{name} raised {describe(error)}, at {line_of(error)}. Check its "
            "configuration, and the fields that you set."
        ) from error

    def factory() -> Any:
        model = spec.build(spec.config).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        if sizes.seq and spec.takes("input_ids"):
            check_length(model, sizes.seq)
        return model, (), make_inputs(spec, recipe, sizes)

    return factory


def option_names(name: str, tried: Mapping[str, Any]) -> list[str]:
    config = configured(name, {})
    names = ["batch", "seq", *ADAPTER_OPTIONS, *field_names(config)]
    names += (key for key in tried if has_field(config, key))
    if tried.keys() & {*_SIZE_OPTIONS, "text_only"} and config.architectures:
        spec = ModelSpec(_model_class(name, config), config)
        names += [option for option, input_of in _SIZE_OPTIONS.items() if input_of(spec)]
        if _mixes_media(spec):
            names.append("text_only")
    return names


def _model_class(name: str, config: Any) -> Any:
    transformers = library("transformers", "hf: targets")
    if not config.architectures:
        raise InspectorError(
            f"The configuration of {name} names no architecture. Name one, for example with "
            "--set architectures=GPT2LMHeadModel."
        )
    cls = getattr(transformers, config.architectures[0], None)
    if not hasattr(cls, "forward"):
        raise InspectorError(
            f"transformers {transformers.__version__} has no architecture "
            f"{config.architectures[0]!r}. Upgrade it, or build the model yourself. {OWN_FACTORY}"
        )
    return cls


def _check_size(spec: ModelSpec, option: str, value: Any) -> None:
    if not _SIZE_OPTIONS[option](spec):
        raise InspectorError(f"{spec.name} has no input with an {option}. Leave it out.")
    is_pair = option == "image_size" and isinstance(value, list | tuple) and len(value) == 2
    if not all(type(side) is int and side > 0 for side in (value if is_pair else [value])):
        raise InspectorError(f"{option} cannot be {value!r}. Give a whole number from 1 up.")


def _like(size: Any, field: Any) -> Any:
    """An image size in the form of `field`. Some configurations take only a height and a width."""
    return [size, size] if isinstance(size, int) and isinstance(field, list | tuple) else size


def _mixes_media(spec: ModelSpec) -> bool:
    return bool(spec.takes("input_ids") and media_of(spec))


def _needs_factory(name: str, spec: ModelSpec, sizes: InputSizes, reason: str) -> InspectorError:
    if _mixes_media(spec) and not sizes.text_only:
        reason += " To measure it on text alone, add --set text_only=true."
    return InspectorError(
        f"The inputs of {spec.name} cannot be guessed. {reason} Inspect file.py:build, where this "
        "factory returns a batch from the model's processor, with labels: def build(): import "
        f"transformers; config = transformers.AutoConfig.from_pretrained({name!r}); "
        f"return transformers.{spec.name}(config).train(), (), dict(...)"
    )
