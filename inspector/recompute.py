"""Checkpointing one module. This file is what a plan prints for pasting, so it needs only torch."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils import checkpoint


def recompute(module: torch.nn.Module, keep: Any = ()) -> None:
    """Run the module again in backward, except for the products named in `keep`."""
    call = functools.partial(checkpointed, module, module.forward, keep)
    module.forward = functools.update_wrapper(call, module.forward)


def checkpointed(module: Any, forward: Any, keep: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    before: dict[Any, torch.Tensor] = {}

    def run(*given: Any) -> Any:
        # The second run gets copies of the buffers as they were, so it updates no statistics.
        now = small_buffers(module)
        if not before:
            before.update((key, buffer.clone()) for key, buffer in now.items())
            return forward(*given[:-1], **given[-1])
        try:
            for key, buffer in before.items():
                setattr(key[0], key[1], buffer.clone())
            return forward(*given[:-1], **given[-1])
        finally:
            for key, buffer in now.items():
                setattr(key[0], key[1], buffer)

    def policy(context: Any, op: Any, *operands: Any, **options: Any) -> bool:
        return label(op, operands) in keep

    selective = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    contexts = selective if keep else checkpoint.noop_context_fn
    return checkpoint.checkpoint(run, *args, kwargs, use_reentrant=False, context_fn=contexts)


def small_buffers(module: torch.nn.Module) -> dict[Any, torch.Tensor]:
    own = ((m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False))
    return {(m, name): b for m, name, b in own if b.numel() <= 2**16}


def label(op: Any, operands: Any) -> str:
    """An operator's name, with the shape of its weight if it has one."""
    name = op.__name__.partition(".")[0]
    weight = {"mm": 1, "addmm": 2, "convolution": 1}.get(name)
    return f"{name} {'x'.join(map(str, operands[weight].shape))}" if weight else name
