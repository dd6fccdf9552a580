"""Checkpointing one module. A plan prints these functions for pasting, so they need only torch."""

import copy
import functools
from typing import Any

import torch
from torch.utils import checkpoint


def recompute(module: torch.nn.Module, wrap: Any = None, **options: Any) -> None:
    call = functools.partial(checkpointed, module, module.forward, wrap, options)
    module.forward = functools.update_wrapper(call, module.forward)


def checkpointed(
    module: Any, forward: Any, wrap: Any, options: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    run = wrap(module, forward) if wrap else forward
    named = {name: shallow_copy(value) for name, value in kwargs.items()}
    # From this, checkpoint learns the device even if all tensors come inside objects.
    is_told = any(map(torch.is_tensor, (*args, *kwargs.values())))
    weight = None if is_told else next(module.parameters(), None)
    # In another checkpoint each input comes back as a new tensor, and attention asks if `q is k`.
    given = [*kwargs.values(), *args]
    places = [first_place(given, place) for place in range(len(kwargs), len(given))]
    return checkpoint.checkpoint(
        lambda *xs: run(*[(*xs[-2].values(), *xs)[place] for place in places], **xs[-2]),
        *map(shallow_copy, args),
        named,
        None if weight is None else torch.empty(0, device=weight.device),
        use_reentrant=False,
        **options,
    )


def first_place(values: list[Any], place: int) -> int:
    same = (n for n in range(place) if torch.is_tensor(values[n]) and values[n] is values[place])
    return next(same, place)


def shallow_copy(value: Any) -> Any:
    """A shallow copy of a list, a dict or a batch, which the caller may go on to change."""
    if isinstance(value, torch.Tensor | torch.nn.Module | type) or hasattr(type(value), "__del__"):
        return value
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    fields = [*slots, *getattr(value, "__dict__", {}).values()]
    is_batch = any(map(torch.is_tensor, fields)) or (fields and hasattr(type(value), "__copy__"))
    return copy.copy(value) if is_batch or type(value) in (list, dict) else value


def keeping(*labels: str) -> Any:
    policy = functools.partial(is_kept, labels)
    return functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)


def is_kept(labels: Any, context: Any, op: Any, /, *operands: Any, **options: Any) -> bool:
    return label(op, operands) in labels


def label(op: Any, operands: Any) -> str:
    name = op.__name__.partition(".")[0]
    if name not in ("mm", "addmm", "bmm", "convolution"):
        return name
    shape = operands[2 if name == "addmm" else 1].shape  # of the weight
    return f"{name} {'x'.join(map(str, shape[-1:] if name == 'bmm' else shape))}"


def preserving_buffers(module: torch.nn.Module, forward: Any) -> Any:
    before: dict[Any, torch.Tensor] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        now = small_buffers(module)
        if not before:
            before.update((key, buffer.clone()) for key, buffer in now.items())
            return forward(*args, **kwargs)
        try:  # on copies of the buffers as they were, so that statistics are updated once
            for (owner, name), buffer in before.items():
                setattr(owner, name, buffer.clone())
            return forward(*args, **kwargs)
        finally:
            for (owner, name), buffer in now.items():
                setattr(owner, name, buffer)

    return run


def small_buffers(module: torch.nn.Module) -> dict[Any, torch.Tensor]:
    own = ((m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False))
    return {(m, name): b for m, name, b in own if b.numel() <= 2**16}
