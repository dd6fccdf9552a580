"""Generating text with a cache, without running the model for each of many tokens."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from inspector.results.errors import InspectorError
from inspector.runtime.generation import middles_skipped
from inspector.runtime.workloads.step import Step

MAX_REAL_TOKENS = 32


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
    """Generate, and say whether the middle tokens were skipped."""
    model: Any = step.model
    inputs = {name: value for name, value in step.kwargs.items() if name != "labels"}
    options = {"use_cache": True, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    skips: list[None] = []
    with contextlib.ExitStack() as stack:
        if tokens > MAX_REAL_TOKENS:
            stack.enter_context(middles_skipped(lambda: skips.append(None)))
        stack.enter_context(torch.autocast("cuda", step.autocast, step.autocast is not None))
        model.generate(**inputs | options | lengths, return_dict_in_generate=True)
    return bool(skips)
