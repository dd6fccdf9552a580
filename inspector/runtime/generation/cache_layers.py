"""Adding many tokens to the layers of transformers' caches, without their keys being computed."""

from __future__ import annotations

import sys
from typing import Any

import torch

_LIBRARY = "transformers.cache_utils"


def of(model_kwargs: dict[str, Any]) -> list[Any] | None:
    """The layers of a generation's cache, or None if it is of a kind that is not known."""
    layers = []
    for name in sys.modules["transformers.generation.utils"].ALL_CACHE_NAMES:
        if (cache := model_kwargs.get(name)) is None:
            continue
        cache = getattr(cache, "self_attention_cache", cache)  # the encoder's part stays as it is
        if type(cache).__module__ != _LIBRARY or getattr(cache, "offloading", True):
            return None
        layers += cache.layers
    return layers if all(map(_is_known, layers)) else None


def states_of(layer: Any) -> list[torch.Tensor]:
    """A layer's keys and values. A recurrent layer has none, and its state keeps its size."""
    has_keys = torch.is_tensor(getattr(layer, "keys", None)) and layer.keys.numel()
    return [layer.keys, layer.values] if has_keys else []


def grow(layer: Any, tokens: int) -> None:
    """Leave the layer as so many updates by one token would, and never take more than they do."""
    if states_of(layer):
        _BY_CLASS[_updating_class(layer)](layer, tokens)
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear += tokens


def _is_known(layer: Any) -> bool:
    is_own = type(layer).__module__ == _LIBRARY
    return is_own and (not hasattr(layer, "update") or _updating_class(layer) in _BY_CLASS)


def _updating_class(layer: Any) -> str:
    return layer.update.__qualname__.partition(".")[0]


def _append(layer: Any, tokens: int) -> None:
    layer.update(_more(layer.keys, tokens), _more(layer.values, tokens))


def _more(states: torch.Tensor, tokens: int) -> torch.Tensor:
    return states.new_zeros(()).expand(*states.shape[:-2], tokens, states.shape[-1])


def _slide(layer: Any, tokens: int) -> None:
    if kept := max(min(tokens, layer.sliding_window - layer.keys.shape[-2]), 0):
        _append(layer, kept)
    layer.cumulative_length += tokens - kept


def _advance(layer: Any, tokens: int) -> None:
    """A static layer only counts. One that slides stops its count on the GPU when it is full."""
    on_device = tokens
    if hasattr(layer, "cumulative_length_int"):
        on_device = max(min(tokens, layer.max_cache_len - layer.cumulative_length_int), 0)
        layer.cumulative_length_int += tokens
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length += on_device


_BY_CLASS = {
    "DynamicLayer": _append,
    "DynamicSlidingWindowLayer": _slide,
    "StaticLayer": _advance,
    "StaticSlidingWindowLayer": _advance,
}
