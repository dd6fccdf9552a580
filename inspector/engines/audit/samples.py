"""Made-up values for experiments. They come from a generator of our own, and repeat by seed."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from inspector.engines.inspect.capture.snippet import flat_view

# "valid" lies in the domain of nearly every op. "spread" has both signs and all magnitudes.
# "wild" adds the values that comparisons single out.
Distribution = Literal["valid", "normal", "spread", "wild", "zero", "binary"]

_PERIOD = 65_537  # a prime, so that the repeats line up with no dimension
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0)


def is_real_or_complex(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def fill(tensor: Tensor, kind: Distribution, seed: int) -> None:
    """Overwrite a dense tensor."""
    flat = flat_view(tensor)
    period = max(min(len(flat), _PERIOD), 1)
    generator = torch.Generator().manual_seed(seed)
    pattern = _draw(kind, period, generator)
    if flat.is_complex():
        pattern = torch.complex(pattern, _draw(kind, period, generator))
    pattern = pattern.to(flat.device, flat.dtype)
    whole = len(flat) // period * period
    flat[:whole].view(-1, period).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])


def changed(
    tensor: Tensor, kind: Distribution, seed: int, any_integer: bool = False
) -> Tensor | None:
    """A new tensor of the same layout and other values, or None if none are known to be valid.

    Only for a tensor that a taint pass has shown to be no index.
    """
    old = flat_view(tensor)
    if is_real_or_complex(old):
        fill(new := torch.empty_like(old), kind, seed)
    elif old.dtype is torch.bool:
        new = torch.full_like(old, not old.any()) if kind == "zero" else ~old
    elif (low := int(tensor.min())) == (high := int(tensor.max())):
        return None
    elif kind != "wild":
        new = torch.full_like(old, high if kind == "zero" else low)
    elif any_integer:
        fill(values := torch.empty_like(old, dtype=torch.float32), kind, seed)
        values[::7] = -100  # the label that losses ignore
        limits = torch.iinfo(old.dtype)
        new = values.nan_to_num(0).clamp(max(limits.min, -(2**24)), min(limits.max, 2**24)).to(old)
    else:
        new = old.flip(0)
    return new.as_strided(tensor.shape, tensor.stride())


def _draw(kind: Distribution, count: int, generator: torch.Generator) -> Tensor:
    def uniform() -> Tensor:
        return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu")

    if kind == "zero":
        return uniform().zero_()
    if kind == "binary":
        return uniform().round()
    if kind == "valid":
        return 0.05 + 0.9 * uniform()
    normal = torch.randn(count, generator=generator, dtype=torch.float32, device="cpu")
    if kind == "normal":
        # Some are whole numbers: a formula may read one tensor only where another is 0, or ties.
        return torch.where(uniform() < 0.25, normal.round(), normal)
    spread = normal * 10 ** (12 * uniform() - 6)
    if kind == "spread":
        return spread
    special = torch.tensor(_SPECIAL, dtype=torch.float32, device="cpu")
    choice = uniform()
    rare = special[(uniform() * len(special)).long()]
    return torch.where(choice < 0.6, spread, torch.where(choice < 0.8, (8 * normal).round(), rare))
