"""Valid values in the place of those that weights decide.

They depend only on the shape, so a checkpoint's recomputation takes the same path as its forward.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_DISTINCT = 2**22
LEAST_FLOAT = 0.01


class ValueOrigin(enum.IntEnum):
    """Where values come from. Only `DATA` is true, and a result has its operands' highest."""

    DATA = 0
    WEIGHTS = 1
    ROUTING = 2  # even choices, which share a fixed amount of work out
    LOST = 3  # no weight has touched them, but this machine cannot compute them


def plausible(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Floats lie between 0 and 1, like probabilities. Integers are 0, which indexes anything."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.zeros((), dtype=dtype).expand(shape)
    distinct = shape if math.prod(shape) <= _MAX_DISTINCT else shape[-1:]
    drawn = torch.rand(distinct, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    return drawn.clamp_(LEAST_FLOAT, 1 - LEAST_FLOAT).to(dtype).expand(shape)


def even_choices(shape: Sequence[int], dim: int, options: int) -> Tensor:
    """Indices along `dim`, such that the rows take the options in turn.

    The first row starts in the middle, because the first tokens of a vocabulary end a generation.
    """
    count = shape[dim]
    others = [size for position, size in enumerate(shape) if position != dim % len(shape)]
    rows = torch.arange(math.prod(others)).view(*others, 1)
    # A full ranking moves on by one, so that its first few columns are even too.
    first = rows * (count if count < options else 1) + options // 2
    return ((first + torch.arange(count)) % options).movedim(-1, dim)
