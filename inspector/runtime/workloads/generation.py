"""Generating text with a cache, without running the model for each of many tokens."""

from __future__ import annotations

from typing import Any

import torch

from inspector.results.errors import InspectorError
from inspector.runtime.workloads.step import Step

MAX_REAL_TOKENS = 32
_TOKENS_AT_EACH_END = 3
_HOPS = 32


def check_generates(step: Step) -> None:
    model: Any = step.model
    can_generate = getattr(model, "can_generate", lambda: hasattr(model, "generate"))
    if not can_generate() or step.args:
        raise InspectorError(
            f"--generate needs a model with transformers' generate method, and its inputs as "
            f"keywords. {type(model).__name__} is not such a model. Leave --generate out, or use "
            "`inspector watch` on your script."
        )


def generate(step: Step, tokens: int) -> bool:
    """Generate, and say whether the middle tokens were skipped. The cache then grows in hops."""
    model: Any = step.model
    inputs = {name: value for name, value in step.kwargs.items() if name != "labels"}
    is_text = inputs.keys() <= {"input_ids", "attention_mask", "use_cache"}

    def run(count: int, **given: Any) -> Any:
        options = {"use_cache": True, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        with torch.autocast("cuda", step.autocast, enabled=step.autocast is not None):
            return model.generate(**given | options | lengths, return_dict_in_generate=True)

    if tokens <= MAX_REAL_TOKENS or not is_text or model.config.is_encoder_decoder:
        run(tokens, **inputs)
        return False
    start = run(_TOKENS_AT_EACH_END, **inputs)
    keyword = "cache" if "cache" in start else "past_key_values"  # transformers has renamed it
    cache, skipped = start[keyword], tokens - 2 * _TOKENS_AT_EACH_END
    _grow(cache, skipped)
    sequences = torch.nn.functional.pad(start.sequences, (0, skipped), value=1)
    del start
    run(_TOKENS_AT_EACH_END, input_ids=sequences, **{keyword: cache})
    return True


def _grow(cache: Any, tokens: int) -> None:
    """Add tokens to a cache in hops. A recurrent layer's state has no keys, and does not grow."""
    for hop in range(_HOPS):
        count = tokens * (hop + 1) // _HOPS - tokens * hop // _HOPS
        for layer in getattr(cache, "layers", ()) if count else ():
            if torch.is_tensor(getattr(layer, "keys", None)) and layer.keys.numel():
                layer.update(*(_more(each, count) for each in (layer.keys, layer.values)))


def _more(states: torch.Tensor, count: int) -> torch.Tensor:
    return states.new_zeros(()).expand(*states.shape[:-2], count, states.shape[-1])
