"""What the saved storages really hold, noted during the recording before they are dropped."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from inspector import _torch_compat as compat
from inspector.tensors import dtype_name, is_plain

SMALLEST_BYTES = 64  # below this lie wrapped Python numbers, seeds and the like
_SAMPLES = 1024


class View(NamedTuple):
    """The bytes of a storage that a tensor covers, whatever the order of its dimensions."""

    start: int
    runs: tuple[tuple[int, int], ...]  # step and count, innermost first

    @property
    def nbytes(self) -> int:
        return math.prod(count for _, count in self.runs)


@dataclass
class Contents:
    dtype: str
    itemsize: int
    version: int
    fingerprint: tuple[object, ...]
    is_two_valued: bool
    views: dict[View, tuple[int, ...]] = field(default_factory=dict)  # each with a shape of it

    @property
    def viewed_bytes(self) -> int:
        return sum(view.nbytes for view in self.views)


class Examiner:
    def __init__(self) -> None:
        self.contents: dict[int, Contents | None] = {}  # None if it is part of a special tensor

    def __call__(self, number: int, tensor: Tensor) -> None:
        known = self.contents.get(number)
        if compat.is_fake(tensor):
            return  # a compiler is tracing
        if (
            not is_plain(tensor)
            or tensor.is_conj()
            or tensor.is_neg()
            or (known is None and number in self.contents)
        ):
            self.contents[number] = None
            return
        if tensor.untyped_storage().nbytes() < SMALLEST_BYTES:
            return
        version = compat.version_of(tensor)
        if known is None or known.version != version:
            flat = whole_storage(tensor)
            known = self.contents[number] = Contents(
                dtype_name(tensor.dtype),
                tensor.element_size(),
                version,
                _fingerprint(flat),
                count_values(flat) == 2,
            )
        known.views.setdefault(_view_of(tensor), tuple(tensor.shape))


def whole_storage(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return torch.as_strided(tensor.detach(), (count,), (1,), 0)


def count_values(flat: Tensor) -> int:
    """1, 2, or 3 for any more. A sample settles nearly every case."""
    if flat.element_size() == 1 or flat.is_complex():
        return 3  # nothing narrower is to be had
    for values in (_sample(flat), flat):
        first = values == values[0]
        second = values == values[first.view(torch.uint8).argmin()]
        if not (first | second).all():
            return 3
    return 1 if first.all() else 2


def _sample(flat: Tensor) -> Tensor:
    return flat[:: len(flat) // _SAMPLES | 1]


def _fingerprint(flat: Tensor) -> tuple[object, ...]:
    """Cheap, and no proof: equal storages must also be shown to have one origin."""
    raw = flat.view(torch.uint8)
    words = raw[: len(raw) // 8 * 8].view(torch.int64)
    return flat.dtype, len(flat), int(words.sum()), hash(tuple(_sample(words).tolist()))


def _view_of(tensor: Tensor) -> View:
    size = tensor.element_size()
    runs = [(1, size)]
    for step, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if step and count != 1:
            if step * size == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0], runs[-1][1] * count)
            else:
                runs.append((step * size, count))
    return View(int(tensor.storage_offset()) * size, tuple(runs))
