"""The values that are tried, one kind after another, on a loop that waits."""

from __future__ import annotations

import torch
from torch import Tensor

_TINY, _LARGE = 1e-30, 1e4
_FLOATS = (_TINY, 1.0, _LARGE, -_LARGE)  # as an error, a similarity, a count and a reward
_MAX_MIXED_READS = 3
COUNT = len(_FLOATS) + 2**_MAX_MIXED_READS - 1


def changed(values: Tensor, attempt: int, read: int) -> Tensor:
    """What the loop's `read`-th place gets in that attempt.

    The first attempts change every place alike. The others change some and leave the rest, for a
    loop that compares two of them.
    """
    if attempt >= len(_FLOATS):
        if not (attempt - len(_FLOATS) + 1) >> (read % _MAX_MIXED_READS) & 1:
            return values
        attempt = 0
    if values.is_floating_point() or values.is_complex():
        number = _FLOATS[attempt]
        number = max(number, torch.finfo(values.dtype).tiny) if number > 0 else number
    elif attempt == 0:
        return (values == 0).to(values.dtype)
    else:
        number = attempt % 2
    return torch.tensor(number).to(values.dtype).expand(values.shape)
