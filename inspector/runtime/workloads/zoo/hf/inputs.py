"""Choosing a model's inputs: those that its signature allows are tried in a dry run."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from inspector.results.errors import describe
from inspector.runtime.workloads.zoo.hf import text
from inspector.runtime.workloads.zoo.hf.audio import audio_input, audio_layouts
from inspector.runtime.workloads.zoo.hf.dry_run import dry_model
from inspector.runtime.workloads.zoo.hf.images import image_layouts, image_size, pixel_input
from inspector.runtime.workloads.zoo.hf.labels import labels_for
from inspector.runtime.workloads.zoo.hf.spec import Inputs, ModelSpec

_TRIAL_TOKENS = 8
_NO_LOSS = re.compile(r"NotImplementedError|[Tt]raining is not (yet )?(implemented|supported)")
_FEATURES, _MAX_PLACEHOLDERS = re.compile(r"tokens:? \d+, features:? (\d+)"), 2**15
# A model that takes only these needs no dry run.
_PLAIN = re.compile(
    r"input_ids|labels|(start|end)_positions|(token_type|position)_ids|logits_to_keep|return_dict"
    r"|.*attention_mask|inputs_embeds|encoder_hidden_states|past_key_values|.*cache.*|output_.*"
)


@dataclass(frozen=True)
class InputSizes:
    batch: int
    seq: int | None = None
    image_size: Any = None
    audio_length: int | None = None
    text_only: bool = False


@dataclass(frozen=True)
class Recipe:
    """All about a model's inputs that does not depend on the batch or on the text's length."""

    media: Inputs = field(default_factory=dict)  # for one example
    placeholders: dict[str, int] = field(default_factory=dict)  # by medium
    has_loss: bool = True
    annotated: bool = False  # with the boxes or languages of the tokens, where it takes them


class UnknownInputsError(Exception):
    """No inputs were found. The message says how the likeliest ones failed."""


def make_inputs(spec: ModelSpec, recipe: Recipe, sizes: InputSizes) -> Inputs:
    batch, length = sizes.batch, sizes.seq or text.default_length(spec)
    inputs = {name: torch.cat([value] * batch) for name, value in recipe.media.items()}
    has_decoder = spec.takes("decoder_input_ids") and spec.config.is_encoder_decoder
    # Where audio or an image is the encoder's input, the text is only the decoder's.
    only_decodes = has_decoder and spec.cls.main_input_name in recipe.media
    if spec.takes("input_ids") and (not only_decodes or any(recipe.placeholders.values())):
        inputs |= text.text_inputs(spec, batch, length, recipe.placeholders)
        if recipe.annotated:
            inputs |= text.token_annotations(spec, inputs["input_ids"], length)
    if recipe.has_loss and "labels" not in inputs:
        inputs |= labels_for(spec, inputs, batch, length, image_size(spec, sizes.image_size))
    if has_decoder and "labels" not in inputs:
        inputs["decoder_input_ids"] = text.random_tokens(spec, batch, length)
    return inputs


def media_of(spec: ModelSpec) -> list[str]:
    inputs = {"image": pixel_input(spec), "audio": audio_input(spec)}
    return [medium for medium, name in inputs.items() if name]


def find_recipe(spec: ModelSpec, sizes: InputSizes) -> Recipe:
    # With codebooks, a position has several tokens.
    if all(map(_PLAIN.fullmatch, spec.parameters)) and not hasattr(spec.config, "num_codebooks"):
        return Recipe()
    trial = replace(sizes, batch=min(sizes.batch, 2), seq=_TRIAL_TOKENS)
    media = [] if sizes.text_only else media_of(spec)
    recipe = Recipe(annotated=True)
    with dry_model(spec) as model:
        if not media:
            candidates: Iterable[Recipe] = [Recipe(), recipe]
            try:
                return _first_that_runs(spec, model, candidates, trial)
            except UnknownInputsError:  # it may need a longer text
                return _first_that_runs(spec, model, candidates, replace(trial, seq=sizes.seq))
        for medium in media:
            try:
                candidates = _with_medium(spec, model, recipe, medium, sizes)
                recipe = _first_that_runs(spec, model, candidates, trial)
            except UnknownInputsError:
                # With images it runs, and a notice names the tower that gets no audio.
                if not recipe.media or sizes.audio_length:
                    raise
    return recipe


def _with_medium(
    spec: ModelSpec, model: Any, recipe: Recipe, medium: str, sizes: InputSizes
) -> Iterator[Recipe]:
    if medium == "image":
        examples = image_layouts(spec, sizes.image_size)
    else:
        # Without text, `seq` counts the samples of raw audio.
        is_raw = spec.takes("input_values") and not spec.takes("input_ids", "decoder_input_ids")
        examples = audio_layouts(spec, sizes.audio_length or (sizes.seq if is_raw else None))
    for example in examples:
        for count in dict.fromkeys(text.placeholder_counts(spec, model, medium, example)):
            placeholders = recipe.placeholders | {medium: count}
            yield replace(recipe, media=recipe.media | example, placeholders=placeholders)


def _first_that_runs(
    spec: ModelSpec, model: Any, candidates: Iterable[Recipe], sizes: InputSizes
) -> Recipe:
    calls: list[None] = []
    failures = {-1: "Its configuration does not give their sizes."}  # by how far they got
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(lambda *_: calls.append(None)))
        for candidate in candidates:
            recipe: Recipe | None = candidate
            while recipe:
                inputs = recipe.media
                calls.clear()
                try:
                    recipe = _with_frame_labels(spec, model, recipe)
                    inputs = make_inputs(spec, recipe, sizes)
                    _check_loss(spec, recipe, inputs, model(**inputs))
                    return recipe
                except Exception as error:
                    failures[len(calls)] = failures.get(len(calls)) or (
                        f"With {_shapes(inputs)}, it raised {describe(error)}."
                    )
                    recipe = _corrected(recipe, error, sizes.batch)
    raise UnknownInputsError(failures[max(failures)])


def _with_frame_labels(spec: ModelSpec, model: Any, recipe: Recipe) -> Recipe:
    """Add labels for each frame of a clip. Only the model knows how many frames it makes."""
    if (
        not (spec.is_for("FrameClassification") and spec.takes("labels"))
        or "labels" in recipe.media
    ):
        return recipe
    labels = torch.randint(2, model(**recipe.media).logits.shape)
    return replace(recipe, media=recipe.media | {"labels": labels})


def _corrected(recipe: Recipe, error: Exception, batch: int) -> Recipe | None:
    """The recipe that an error asks for, if it says what is wrong."""
    # Labels are left out only for a model that says that it has no loss.
    if recipe.has_loss and _NO_LOSS.search(f"{type(error).__name__} {error}"):
        return replace(recipe, has_loss=False)
    if (told := _FEATURES.search(str(error))) and recipe.placeholders:
        *_, (medium, count) = recipe.placeholders.items()
        if count < (needed := int(told[1]) // batch) <= _MAX_PLACEHOLDERS:
            return replace(recipe, placeholders=recipe.placeholders | {medium: needed})
    return None


def _check_loss(spec: ModelSpec, recipe: Recipe, inputs: Inputs, output: Any) -> None:
    lacking = [n for n in spec.parameters if re.search("label|_indices$", n) and n not in inputs]
    if recipe.has_loss and lacking and getattr(output, "loss", 0) is None:
        raise ValueError(f"there is no loss without {' and '.join(lacking)}")


def _shapes(inputs: Inputs) -> str:
    shown = (
        f"{name} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else name
        for name, value in inputs.items()
    )
    return ", ".join(shown) or "no inputs"
