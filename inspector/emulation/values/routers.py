"""Uneven choices for a router whose scores are made up, and who asks for them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from inspector.emulation.values.supplied import even_choices


class Selection(NamedTuple):
    """A call such as `topk`: each of its rows makes `choices` of the `options`."""

    rows: int
    choices: int
    options: int

    def highest_factor(self, favoured: int) -> float:
        """How many times their share so many options can get. No row chooses one twice."""
        taken = self.choices if self.choices < self.options else 1  # of a full ranking, its first
        return min(taken, favoured) / taken * self.options / favoured


class Favour(NamedTuple):
    options: range
    factor: float  # times their even share


_Policy = Callable[[Selection], Favour | None]
_POLICIES: list[_Policy] = []


@contextlib.contextmanager
def favours_decided_by(policy: _Policy) -> Iterator[None]:
    try:
        _POLICIES.append(policy)
        yield
    finally:
        _POLICIES.remove(policy)


def favour_for(shape: Sequence[int], dim: int, options: int) -> Favour | None:
    if not (_POLICIES and shape[dim]):
        return None
    return _POLICIES[-1](Selection(math.prod(shape) // shape[dim], shape[dim], options))


def uneven_choices(shape: Sequence[int], dim: int, options: int, favour: Favour) -> Tensor:
    """As `even_choices`, but enough rows, evenly spaced, choose the favoured options first."""
    count, first = shape[dim], torch.tensor(favour.options)
    rows = math.prod(shape) // count
    highest = Selection(rows, count, options).highest_factor(len(first))
    turned = min(math.ceil(rows * (favour.factor - 1) / (highest - 1)), rows)
    is_turned = (torch.arange(rows + 1) * turned // rows).diff().bool()
    rest = torch.tensor([each for each in range(options) if each not in favour.options])
    from_first = min(count, len(first))
    parts = (first, from_first), (rest, count - from_first)
    choices = torch.empty(rows, count, dtype=torch.int64)
    choices[is_turned] = torch.cat(
        [among[even_choices((turned, taken), 1, len(among))] for among, taken in parts], 1
    )
    choices[~is_turned] = even_choices((rows - turned, count), 1, options)
    others = [size for position, size in enumerate(shape) if position != dim % len(shape)]
    return choices.view(*others, count).movedim(-1, dim)
