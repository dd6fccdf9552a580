"""The settings that make a configuration of transformers small.

They go by the names of fields, and know no model.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from inspector.runtime.workloads.zoo.hf.configuration import parts

LAYERS, HEADS, EXPERTS, FEED_FORWARD, VOCABULARY = 2, 2, 4, 64, 1024
IMAGE_SIDE, WIDTHS = 256, (128, 256)
OPEN = {
    "head_dim": 64,
    "num_key_value_heads": HEADS,
    "n_routed_experts": EXPERTS,
    "num_experts": EXPERTS,
    "top_k_experts": 2,
    "moe_intermediate_size": FEED_FORWARD,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "pad_token_id": 1,
    "mask_token_id": 4,
    "mlp_layer_types": ["dense"] * LAYERS,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
    "sliding_window": 64,
    "image_token_id": 5,
    "image_token_index": 5,
    "video_token_index": 7,
    "audio_token_id": 6,
    "layer_types": ["full_attention"] * LAYERS,
}

DEPTH = re.compile(
    r"^(?!.*(kv_shared|window|dense|nextn|mtp|feat_extract)).*layers?$|(^|resampler_)depth$"
)
HEAD_COUNT = re.compile(r"^(n_heads?|num_heads|(num_|\w*coder_(num_)?)?attention_heads)$")
WIDTH = re.compile(
    r"hidden_(size|dim)$|^(d_model|n_embd|emb_dim|dim)$|(embed|output|proj|projection|embedding)_(dim|size)$"
)
INNER = re.compile(r"intermediate_size|ffn_(dim|hidden_size)$|^d_(ff|inner)$|mlp_dim|feedforward")
EXPERT_COUNT = re.compile(r"^(moe_)?n(um)?_(local_|routed_)?experts$|^zero_expert_num$")
CHOSEN = re.compile(r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$")
GROUPS = re.compile(r"^((mamba_)?n_groups?|topk_group|num_expert_group)$")
STATE = re.compile(r"^(mamba_|ssm_)?(chunk_size|d_state|state_size)$")
SHARED = re.compile(r"^num_kv_shared_layers$")
TOKEN = re.compile(r"_(token|patch)_(id|index)$")


def is_copy(config: Any, name: str) -> bool:
    """A composite configuration may repeat a size of its parts, which cannot be set there."""
    declared = {field.name for field in dataclasses.fields(config)}
    return name not in declared and any(path and name in vars(p) for path, p in parts(config))


def numbers(config: Any) -> dict[str, int]:
    return {
        ".".join((*path, name)): value
        for path, part in parts(config)
        for name, value in vars(part).items()
        if type(value) is int and not name.startswith("_") and not is_copy(part, name)
    }


def last(key: str) -> str:
    return key.rpartition(".")[2]


def shallow(config: Any, layers: int) -> dict[str, Any]:
    fields = numbers(config)
    staged = {".".join(path) for path, part in parts(config) if "depths" in vars(part)}
    return {
        key: layers
        for key, value in fields.items()
        if DEPTH.search(last(key)) and value > layers and key.rpartition(".")[0] not in staged
    }


def short_stages(config: Any) -> dict[str, Any]:
    """One block in each stage, and one layer for each feature map that a neck reads."""
    settings: dict[str, Any] = {}
    for path, part in parts(config):
        fields = vars(part)
        own: dict[str, Any] = {}
        if isinstance(fields.get("depths"), list | tuple):
            own["depths"] = [1] * len(part.depths)
        elif "num_hidden_layers" in fields:
            if count := len(fields.get("_out_indices") or ()):
                indices = list(range(1, count + 1))
                own = {"out_indices": indices, "out_features": [f"stage{i}" for i in indices]}
            for name, value in fields.items():
                if re.search(r"^[^_].*_indices$", name) and isinstance(value, list | tuple):
                    own[name], count = list(range(len(value))), max(count, len(value))
            if count > LAYERS:
                own["num_hidden_layers"] = count
        if "depth_coefficient" in fields:
            own["depth_coefficient"] = 0.1
        settings |= {".".join((*path, name)): value for name, value in own.items()}
    return settings


def thin(config: Any) -> dict[str, Any]:
    """Small feed-forward layers and states, and few experts."""
    limits = {
        INNER: FEED_FORWARD,
        EXPERT_COUNT: EXPERTS,
        CHOSEN: 2,
        GROUPS: 1,
        STATE: 16,
        SHARED: 0,
    }
    return {
        key: limit
        for key, value in numbers(config).items()
        for pattern, limit in limits.items()
        if pattern.search(last(key)) and value > limit
    }


def few_tokens(config: Any) -> dict[str, Any]:
    fields = numbers(config)
    large = sorted({v for key, v in fields.items() if TOKEN.search(key) and v >= VOCABULARY})
    return {
        key: VOCABULARY - 1 - large.index(value) if TOKEN.search(key) else VOCABULARY
        for key, value in fields.items()
        if value >= VOCABULARY and (TOKEN.search(key) or re.search("vocab(_size|$)", last(key)))
    }


def narrow(config: Any) -> dict[str, Any]:
    """Fewer heads of the same size. Widths that were equal stay equal, in all parts."""
    fields, settings = numbers(config), {}
    widths: dict[int, int] = {}
    for _, part in parts(config):
        width, heads = (
            vars(part).get(part.attribute_map.get(n, n))
            for n in ("hidden_size", "num_attention_heads")
        )
        heads = heads or vars(part).get("num_heads")
        if type(width) is int and width > 256:
            widths.setdefault(
                width, width // heads * HEADS if type(heads) is int and width % heads == 0 else 128
            )
    for key, value in fields.items():
        if WIDTH.search(last(key)) and value in widths:
            settings[key] = widths[value]
        elif (HEAD_COUNT.search(last(key)) or last(key) == "num_key_value_heads") and value > HEADS:
            settings[key] = HEADS
    return settings


def uniform(config: Any, width: int) -> dict[str, Any]:
    """One width for all, since the defaults of two parts do not always fit together."""
    return {
        key: width // HEADS if last(key) == "head_dim" else width
        for key, value in numbers(config).items()
        if last(key) == "head_dim" or (WIDTH.search(last(key)) and value >= width)
    }


def complete(config: Any) -> dict[str, Any]:
    """Some defaults leave open what every published file gives."""
    return {
        ".".join((*path, name)): value
        for path, part in parts(config)
        for name, value in OPEN.items()
        if vars(part).get(name, 0) is None
    }


def small_images(config: Any, above: int = IMAGE_SIDE) -> dict[str, Any]:
    return {
        key: IMAGE_SIDE
        for key, value in numbers(config).items()
        if last(key) == "image_size" and value > above
    }


def attempts(config: Any) -> Iterator[dict[str, Any]]:
    """From the smallest on. Fields often have to agree in ways that their names do not tell."""
    rest = thin(config) | few_tokens(config)
    smallest = narrow(config) | rest | shallow(config, LAYERS)
    yield smallest | small_images(config) | short_stages(config)
    yield smallest | small_images(config)
    yield smallest | complete(config) | small_images(config, above=0)
    for width in WIDTHS:
        yield smallest | uniform(config, width) | small_images(config)
    yield smallest
    yield narrow(config) | rest | shallow(config, 6)
    yield narrow(config) | rest
    yield rest | shallow(config, LAYERS)
    yield {}
