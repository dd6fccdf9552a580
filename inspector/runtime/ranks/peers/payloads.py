"""A message between two played ranks, as a file: a line about it, and then its values."""

from __future__ import annotations

import json
import mmap
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from inspector import emulation
from inspector.emulation.values.contents import contents_of, forget
from inspector.emulation.values.reading import is_true
from inspector.emulation.values.uploads import is_blank, note_blank

_MAX_COMPUTED_BYTES = 2**26  # of an emulated GPU's floats. No mask or label is as large


class Header(NamedTuple):
    nbytes: int
    tensor: str  # its shape and type
    line: str
    stage: int | None  # the sender's place in the pipeline, once it has called a model
    has_values: bool


def tensor_text(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def packed(
    tensor: Tensor, line: str, stage: int | None, with_values: bool
) -> tuple[bytes, bytearray]:
    """Torch's allocator gives nothing for it, so nothing is counted."""
    values = bytearray(tensor.nbytes if with_values and _has_values(tensor) else 0)
    if values:
        _in_memory_order(tensor, torch.frombuffer(values, dtype=tensor.dtype)).copy_(tensor)
    header = Header(tensor.nbytes, tensor_text(tensor), line, stage, bool(values))
    return json.dumps(header).encode() + b"\n", values


def _has_values(tensor: Tensor) -> bool:
    if not emulation.emulated_at(tensor.device):
        return not is_blank(tensor)
    if tensor.is_floating_point():
        return tensor.nbytes <= _MAX_COMPUTED_BYTES and is_true(tensor.untyped_storage())
    # A shape is often sent in an empty buffer, of which only the start has been written.
    return bool((contents := contents_of(tensor)) and not contents.computation.origin)


def _in_memory_order(like: Tensor, flat: Tensor) -> Tensor:
    """A backend sends a tensor's bytes as they lie, as of one that is `channels_last`."""
    order = sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])
    return flat.view([like.size(dim) for dim in order]).permute([*map(order.index, sorted(order))])


def header_in(path: Path) -> Header:
    with path.open("rb") as file:
        return Header(*json.loads(file.readline()))


def unpack(path: Path, tensor: Tensor) -> None:
    """Fill the tensor, or its start if the message is shorter."""
    with path.open("rb") as file:
        header = Header(*json.loads(file.readline()))
        count = header.nbytes // tensor.itemsize
        if header.has_values and count:
            file.readinto(values := mmap.mmap(-1, header.nbytes))
            flat = torch.frombuffer(values, dtype=tensor.dtype, count=count)
            if count == tensor.numel():
                tensor.copy_(_in_memory_order(tensor, flat))
            else:
                tensor.view(-1)[:count].copy_(flat)
        elif count and emulation.emulated_at(tensor.device):
            forget(tensor)  # its values are made up, like all that weights have touched
        elif count:
            note_blank(tensor.zero_())
