"""A checkpoint's tensors, with placeholders for the large ones: from its files, or its model."""

from __future__ import annotations

import copy
import json
import os
import zipfile
from collections.abc import Container, Iterable
from typing import Any, BinaryIO

import torch
from torch import Tensor

from inspector.emulation.calls import is_dense
from inspector.emulation.pretrained import placeholders
from inspector.emulation.pretrained.propagation import Propagation
from inspector.torch_compat.dispatcher import unobserved

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_INDICES = (torch.int64, torch.bool)  # the GPU follows their values, even as parameters


def is_readable(path: str) -> bool:
    """Whether a shard is whole: not missing, cut off, or only Git LFS's pointer."""
    try:
        with open(path, "rb") as file:
            if not path.endswith(".safetensors"):
                return zipfile.is_zipfile(file)  # torch's older format cannot be mapped
            ends = [entry["data_offsets"][1] for entry in _header(file).values()]
            return file.tell() + max(ends, default=0) == file.seek(0, os.SEEK_END)
    except (OSError, ValueError):
        return False


def from_files(paths: Iterable[str], buffers: Container[str]) -> dict[str, Tensor]:
    """The files' tensors. Only small ones are read now, and those named as one of `buffers`."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if path.endswith(".safetensors"):
            file = SafetensorsFile(path)
            for name in file.header:
                is_data = name.rpartition(".")[2] in buffers or not file.is_weight(name)
                tensors[name] = file.read(name) if is_data else file.placeholder(name)
            continue
        mapped = torch.load(path, "cpu", weights_only=True, mmap=True)
        for name, each in mapped.items():
            if name.rpartition(".")[2] in buffers or not _is_weight(each.nbytes, each.dtype):
                with unobserved():
                    mapped[name] = each.clone()
        adopt_all(each for name, each in mapped.items() if name.rpartition(".")[2] not in buffers)
        tensors.update(mapped)
    return tensors


def _is_weight(nbytes: int, dtype: torch.dtype) -> bool:
    return nbytes > placeholders.SMALL_BYTES and dtype not in _INDICES


def adopt_all(values: Iterable[Any]) -> None:
    """Make placeholders of the weights among these, in place. Those that share memory still do."""
    for each in values:
        is_plain = type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and is_dense(each)
        if is_plain and _is_weight(each.nbytes, each.dtype):
            each.data = placeholders.adopted(each)


class SafetensorsFile:
    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        with open(path, "rb") as file:
            self.header, self._start = _header(file), file.tell()

    def is_weight(self, name: str) -> bool:
        entry = self.header.get(name)
        if entry is None or entry["dtype"] not in _DTYPES:
            return False
        _, nbytes, _, dtype = self._place(name)
        return _is_weight(nbytes, dtype)

    def read(self, name: str) -> Tensor:
        offset, nbytes, shape, dtype = self._place(name)
        if not nbytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with open(self._path, "rb") as file:
            file.seek(offset)
            return torch.frombuffer(bytearray(file.read(nbytes)), dtype=dtype).view(shape).clone()

    def placeholder(self, name: str) -> Tensor:
        offset, _, shape, dtype = self._place(name)
        with open(self._path, "rb") as file:
            return placeholders.in_file(file, offset, shape, dtype)

    def _place(self, name: str) -> tuple[int, int, list[int], torch.dtype]:
        entry = self.header[name]
        (first, last), dtype = entry["data_offsets"], getattr(torch, _DTYPES[entry["dtype"]])
        return self._start + first, last - first, entry["shape"], dtype


def buffer_names(model: torch.nn.Module) -> set[str]:
    """For `from_files`. There are none in a quantized model, which may keep weights in them."""
    names = [] if getattr(model, "is_quantized", False) else model.named_buffers()
    return {name.rpartition(".")[2] for name, _ in names}


def _header(file: BinaryIO) -> dict[str, Any]:
    """Read a safetensors header. The library would map the file, which may exceed the RAM."""
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size:
        raise ValueError("not a safetensors file")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header


def like_model(model: torch.nn.Module) -> dict[str, Tensor]:
    """A model's state dict, with zeros for its parameters and for whatever is on `meta`."""
    return {
        name: placeholders.zeros(each.shape, each.dtype)
        if each.is_meta or isinstance(each, torch.nn.Parameter)
        else each
        for name, each in model.state_dict(keep_vars=True).items()
    }


def make_blank(model: torch.nn.Module) -> None:
    """Take their values, and so their RAM, from a model's large weights on the CPU."""
    for weight in model.parameters():
        is_plain = type(weight) is torch.nn.Parameter and weight.is_cpu
        if is_plain and weight.nbytes > placeholders.SMALL_BYTES:
            weight.data = placeholders.like(weight)


def blank_copy(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of a model with zeros for its parameters, on the CPU."""
    zeros = {
        id(each): torch.nn.Parameter(placeholders.zeros(each.shape, each.dtype), each.requires_grad)
        for each in model.parameters()
    }
    return copy.deepcopy(model, zeros)


def from_model(on_meta: Any) -> dict[str, Tensor]:
    """The state dict of a new transformers model like this one, which is left as it is."""
    model = copy.deepcopy(on_meta)
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    for source, module in zip(on_meta.modules(), model.modules(), strict=True):
        for name, weight in source.named_parameters(recurse=False, remove_duplicate=False):
            # ZeRO-3 leaves a weight empty once it has sharded it.
            zeros = placeholders.zeros(getattr(weight, "ds_shape", weight.shape), weight.dtype)
            setattr(module, name, torch.nn.Parameter(zeros, weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta and id(buffer) in saved:
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu"))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), Propagation():
        model.initialize_weights()
        tied = getattr(model, "all_tied_weights_keys", {})
        return {name: each for name, each in model.state_dict().items() if name not in tied}


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `save_pretrained` would write for a transformers model with this state dict.

    Experts are stored one by one, for example, and the loader stacks them on the GPU.
    """
    from transformers import core_model_loading  # transformers 4 has none

    with Propagation():
        stored = core_model_loading.revert_weight_conversion(model, tensors)
        return {name: tensor.contiguous() for name, tensor in stored.items()}
