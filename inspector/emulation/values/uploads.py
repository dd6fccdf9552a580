"""Which of the tensors that come from the host are data, and which are weights or come of them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from inspector.emulation.pretrained.placeholders import is_placeholder
from inspector.emulation.values.contents import is_weight
from inspector.emulation.values.host_copies import SMALL_BYTES
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.tensors import storage_key_of

_QUANTIZED = (torch.uint8, torch.int8)
_SAMPLES = 1024

_UNFOLLOWED: list[None] = []
_BLANK: dict[int, Any] = {}  # by storage, the weak reference that removes it


@contextlib.contextmanager
def uploads_unfollowed() -> Iterator[None]:
    """Take the large tensors from the host for weights if they are blank, as a target's are."""
    _UNFOLLOWED.append(None)
    try:
        yield
    finally:
        _UNFOLLOWED.pop()


def note_blank(tensor: Tensor) -> None:
    """Note a copy on the host that has zeros in the place of its values, as when offloading."""
    key, blank = storage_key_of(tensor), _BLANK
    blank[key] = weakref.ref(tensor.untyped_storage(), lambda _: blank.pop(key, None))


def is_data(tensor: Tensor) -> bool:
    if is_weight(tensor) or is_placeholder(tensor):
        return False
    if tensor.nbytes <= SMALL_BYTES:
        return True
    could_be_weights = tensor.is_floating_point() or tensor.dtype in _QUANTIZED
    if storage_key_of(tensor) not in _BLANK and not (_UNFOLLOWED and could_be_weights):
        return True
    return _has_values(tensor)


def is_blank(tensor: Tensor) -> bool:
    """Whether it is one that `note_blank` was told of, and has been left as it was."""
    return storage_key_of(tensor) in _BLANK and not _has_values(tensor)


def _has_values(tensor: Tensor) -> bool:
    with unobserved():  # the program may have filled it with data since
        words = torch.empty(0, dtype=torch.int64).set_(tensor.untyped_storage())
        return bool(words[:: len(words) // _SAMPLES | 1].any()) if len(words) else False
