"""Token ids, with the placeholders that stand for an image or a clip, and what goes with them."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from inspector.results.errors import InspectorError
from inspector.runtime.tensors import find_tensors
from inspector.runtime.workloads.zoo.hf.configuration import parts
from inspector.runtime.workloads.zoo.hf.spec import Inputs, ModelSpec

CHOICES = 2  # of a multiple-choice question
TOKENS = 256
_VOCABULARIES = "vocab_size src_vocab_size tgt_vocab_size".split()
_PLACEHOLDERS = {
    "image": "image_token_id image_token_index image_patch_id video_token_id video_token_index",
    "audio": "audio_token_id audio_token_index",
}
_COUNTS = "image_seq_length mm_tokens_per_image num_query_tokens num_image_tokens latent_query_num"


def default_length(spec: ModelSpec) -> int:
    limits = spec.values("text", "max_position_embeddings", "max_target_positions")
    return min([TOKENS, *(limit for limit in limits if limit > 0)])


def check_length(model: Any, length: int) -> None:
    """Refuse a text beyond a table of learned positions. Rotary and relative ones have no end."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = ("wpe", "position_embeddings", "embed_positions")
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding) and name.endswith(tables)
        if is_table and positions and length > positions and not re.search("vis|audio", name):
            raise InspectorError(
                f"--seq {length} is more than the model's {positions} positions. Lower it, or add "
                f"--set max_position_embeddings={length}."
            )


def _vocabulary(spec: ModelSpec) -> int:
    return int(min(spec.values("text", *_VOCABULARIES), default=TOKENS))


def codebooks(spec: ModelSpec) -> int:
    """The rows of one example: a language model of audio codes takes one for each codebook."""
    return getattr(spec.config, "num_codebooks", 1) if spec.is_for("ForCausalLM") else 1


def random_tokens(spec: ModelSpec, *shape: int) -> Tensor:
    """Token ids that are not special, as an image's mark, a row's end or CTC's blank is."""
    vocabulary = _vocabulary(spec)
    ordinary = torch.ones(vocabulary, dtype=torch.bool)
    for _, part in parts(spec.config):
        for name, value in vars(part).items():
            if re.search(r"_(token|patch)_(id|index)$", name) and type(value) is int:
                ordinary[value : value + 1] = False
    ordinary[0] = False
    choices = ordinary.nonzero()[:, 0] if ordinary.any() else torch.arange(vocabulary)
    return choices[torch.randint(len(choices), shape)]


def placeholder_of(spec: ModelSpec, medium: str) -> int | None:
    names = _PLACEHOLDERS[medium].split()
    own = (getattr(spec.config, name, None) for name in names)
    return next((t for t in (*own, *spec.values(medium, *names)) if t is not None), None)


def placeholder_counts(spec: ModelSpec, model: Any, medium: str, example: Inputs) -> Iterator[int]:
    """How many tokens may stand for one example, the likeliest first."""
    marked = placeholder_of(spec, medium) is not None or spec.takes("image_embeds_position_mask")
    if not (marked and spec.takes("input_ids")):
        yield 0
        return
    with contextlib.suppress(Exception):  # the whole forward will say what is wrong
        yield _count_features(model, medium, example)
    if medium == "image":
        yield from spec.values(medium, *_COUNTS.split())
    # One is right if the text only attends to the features. Otherwise the model's error tells how
    # many it needs, unless it takes a lone one for audio as a request to insert them itself.
    yield 1 if medium == "image" else 2


def _count_features(model: Any, medium: str, example: Inputs) -> int:
    name = f"get_{medium}_features"
    method = next(getattr(module, name) for module in model.modules() if hasattr(module, name))
    _, *others = inspect.signature(method).parameters
    first, *_ = example.values()
    output = method(first, **{key: value for key, value in example.items() if key in others})
    if isinstance(output, Mapping):
        output = output.get("pooler_output", output.get("last_hidden_state"))
    return sum(each.numel() // each.shape[-1] for each in find_tensors(output))


def _boundary(spec: ModelSpec, medium: str, side: str) -> list[int]:
    """The token that a processor puts before or after the placeholders, if there is one."""
    names = ["image", "vision"] if medium == "image" else [medium]
    tokens = spec.values(medium, *(f"{name}_{side}_token_id" for name in names))
    return [token for token in tokens if 0 <= token < _vocabulary(spec)][:1]


def text_inputs(spec: ModelSpec, batch: int, length: int, counts: Mapping[str, int]) -> Inputs:
    """`length` tokens of text, after the placeholders that `counts` gives by medium."""
    rows = (batch, CHOICES) if spec.is_for("MultipleChoice") else (batch,)
    tokens = random_tokens(spec, rows[0] * codebooks(spec), *rows[1:], length)
    eos = spec.field("text", "eos_token_id")
    if (
        spec.is_for("SequenceClassification")
        and spec.config.is_encoder_decoder
        and type(eos) is int
    ):
        tokens[:, -1] = eos  # it classifies from the one end token
    is_image = torch.zeros_like(tokens)
    for medium, count in counts.items():
        if not count:
            continue
        mark = placeholder_of(spec, medium) or 0
        start, end = (_boundary(spec, medium, side) for side in ("start", "end"))
        marks = torch.tensor(start + [mark] * count + end).expand(*rows, -1)
        tokens = torch.cat([marks, tokens], -1)
        is_image = torch.cat([((marks == mark) & (medium == "image")).long(), is_image], -1)
    inputs = {"input_ids": tokens}
    if any(counts.values()):
        inputs |= spec.taken(
            attention_mask=torch.ones_like(tokens),
            mm_token_type_ids=is_image,
            image_embeds_position_mask=is_image,
        )
    return inputs


def token_annotations(spec: ModelSpec, tokens: Tensor, length: int) -> Inputs:
    """What some processors give beside the tokens."""
    batch, inputs = len(tokens), {}
    if spec.takes("qformer_input_ids"):
        vocabulary = spec.config.qformer_config.vocab_size
        inputs["qformer_input_ids"] = torch.randint(vocabulary, (batch, length))
    if spec.takes("bbox"):  # each token's box on the page
        corners = spec.field("text", "dim_bbox", default=4)
        inputs["bbox"] = torch.zeros(*tokens.shape, corners, dtype=torch.long)
    if spec.takes("lang_ids"):
        inputs["lang_ids"] = torch.zeros(batch, dtype=torch.long)
    if spec.takes("perceiver_embeddings"):  # which image each token attends to
        inputs["image_attention_mask"] = torch.ones(*tokens.shape, 1, dtype=torch.long)
    return inputs
