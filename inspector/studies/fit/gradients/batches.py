"""A small copy's inputs as real data would be, with padded rows that differ, and their halves."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from inspector.remedies.weighting import IGNORE_INDEX, Key, Tokens
from inspector.results.errors import InspectorError
from inspector.studies.fit.gradients.passes import Inputs, Operators, SmallCopy

BATCH = 6  # few other sizes are a multiple of it, so it tells which axis counts the examples
_TOKENS, _PIXELS = 16, 64
_PLAUSIBLE = 1e-6, 1e6  # the largest of a float input. `torch.empty` gives others


def mapped(value: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """A copy of nested inputs, with `change` applied to each tensor and then to each list."""
    if isinstance(value, Tensor):
        return change(key, value)
    if isinstance(value, tuple | list):
        items = [mapped(each, change, (*key, place)) for place, each in enumerate(value)]
        if isinstance(value, list):
            return change(key, items)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Mapping):
        twin = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for name, each in value.items():
            twin[name] = mapped(each, change, (*key, name))
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            changed = mapped(getattr(value, field.name), change, (*key, field.name))
            object.__setattr__(record, field.name, changed)
        return record
    return value


def tensors_of(inputs: Inputs) -> dict[Key, Tensor]:
    found: dict[Key, Any] = {}
    mapped(inputs, found.setdefault)
    return {key: value for key, value in found.items() if isinstance(value, Tensor)}


def halves(inputs: Inputs) -> list[Inputs]:
    lists: list[Key] = []  # those with an item for each example

    def note(key: Key, value: Any) -> Any:
        if isinstance(value, list) and len(value) == BATCH:
            lists.append(key)
        return value

    def half(number: int, key: Key, value: Any) -> Any:
        if key in lists:
            return value[number * BATCH // 2 :][: BATCH // 2]
        if isinstance(value, list) or any(key[: len(outer)] == outer for outer in lists):
            return value
        axis = _batch_axis(value)
        return value if axis is None else value.detach().chunk(2, axis)[number].contiguous()

    mapped(inputs, note)
    if not lists and all(_batch_axis(each) is None for each in tensors_of(inputs).values()):
        raise InspectorError("None of its inputs has a row for each example.")
    return [mapped(inputs, functools.partial(half, number)) for number in range(2)]


def _batch_axis(tensor: Tensor) -> int | None:
    if BATCH in tensor.shape:
        return tensor.shape.index(BATCH)
    # The patches of all images, or the tokens of all rows, may be laid end to end.
    return 0 if tensor.dim() and len(tensor) % BATCH == 0 else None


def cropped(inputs: Inputs) -> Inputs | None:
    """The inputs with few tokens, frames or pixels, or None if they have few already."""
    limits: dict[int, int] = {}  # by an axis's size, so that inputs that matched still do
    for tensor in tensors_of(inputs).values():
        if not tensor.is_floating_point():
            limits |= dict.fromkeys(tensor.shape[1:], _TOKENS)
        elif tensor.dim() > 2:
            sizes = tensor.shape[-2:] if tensor.dim() > 3 else tensor.shape[1:2]
            limits = dict.fromkeys(sizes, _PIXELS) | limits

    def crop(key: Key, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value[tuple(slice(limits.get(size)) for size in value.shape)].contiguous()

    return mapped(inputs, crop) if any(size > most for size, most in limits.items()) else None


def with_noise(inputs: Inputs) -> Inputs:
    """Fill the float inputs that are only placeholders. Equal examples would hide their mixing."""

    def filled(key: Key, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
            return value
        if _batch_axis(value) is None or (value.dim() == 2 and _is_mask(value) and value.any()):
            return value
        low, high = _PLAUSIBLE
        is_data = value.min() < value.max() and low < value.abs().max() < high
        return value if is_data else torch.rand_like(value)

    return mapped(inputs, filled)


def _is_mask(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def padded(small: SmallCopy) -> tuple[Inputs, dict[Tokens, Key]]:
    """Pad each input that could be labels or a mask, and that the model still runs with.

    Also gives the ways to count tokens that a loss could be a mean over, each with its input.
    """
    inputs = small.inputs
    counts: dict[Tokens, Key] = {}
    small.loss(inputs, plain := Operators())
    for place, (key, tensor) in enumerate(tensors_of(inputs).items()):
        if BATCH not in tensor.shape or tensor.is_complex():
            continue
        is_mask = _is_mask(tensor)
        values: list[int] = []  # to pad with: those of labels, and then that of a mask
        if tensor.dim() > 1 and tensor.dtype in (torch.int64, torch.int32):
            values += dict.fromkeys([*plain.ignored, IGNORE_INDEX])
        labels = len(values)
        if is_mask:
            values.append(int(tensor.float().mean() < 0.5))
        for number, value in enumerate(values):
            changed = _with_input(inputs, key, _padded(tensor, value, place))
            with contextlib.suppress(Exception):
                small.loss(changed, seen := Operators())
                is_ignored = seen.ignored.get(value, 0) > plain.ignored.get(value, 0)
                if number < labels and is_mask and not is_ignored:
                    continue
                inputs, plain = changed, seen
                for ignored in [value] if number < labels else [0, 1]:
                    counts |= dict.fromkeys(_ways_to_count(inputs, key, tensor, ignored), key)
                break
    return inputs, counts


def _with_input(inputs: Inputs, key: Key, tensor: Tensor) -> Inputs:
    return mapped(inputs, lambda other, value: tensor if other == key else value)


def _padded(tensor: Tensor, value: int, place: int) -> Tensor:
    """The later rows end early, and differently for each `place` among the inputs."""
    result = tensor.detach().clone()
    rows = result.movedim(tensor.shape.index(BATCH), 0)
    if rows.dim() == 1:
        rows[-2:] = value
        return result
    if rows.dim() == 2 and (rows[:, 0] == value).all() and not _is_mask(rows):
        rows[:, 0] = rows.max()  # only a first label tells whether the loss shifts them
    for number in range(BATCH // 2, BATCH):
        used = (rows[number] != value).reshape(-1, rows.shape[-1]).any(0).nonzero()[:, 0]
        sixteenths = number - 1 + 3 * (place % 3)
        rows[number, ..., used[max(len(used) * sixteenths // 16, 2) :]] = value
    return result


def _ways_to_count(inputs: Inputs, key: Key, tensor: Tensor, ignored: int) -> list[Tokens]:
    if tensor.dim() == 1:
        return []
    args, kwargs = inputs
    path = key[2:] if len(args) == 1 and not kwargs else key[1:]
    axis = 0 if tensor.shape.index(BATCH) == tensor.dim() - 1 else -1
    return [Tokens(path, ignored, shifted) for shifted in (None, axis)]
