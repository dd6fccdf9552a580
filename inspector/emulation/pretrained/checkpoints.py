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
from transformers import modeling_utils

from inspector.emulation.pretrained import placeholders
from inspector.emulation.pretrained.propagation import Propagation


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

    def is_read_now(name: str, nbytes: int) -> bool:
        return nbytes <= placeholders.SMALL_BYTES or name.rpartition(".")[2] in buffers

    tensors = {}
    for path in paths:
        if not path.endswith(".safetensors"):
            for name, mapped in modeling_utils.load_state_dict(path).items():
                is_kept = is_read_now(name, mapped.nbytes)
                tensors[name] = mapped.clone() if is_kept else placeholders.adopted(mapped)
            continue
        with open(path, "rb") as file:
            header, start = _header(file), file.tell()
            for name, entry in header.items():
                shape, dtype = entry["shape"], modeling_utils.str_to_torch_dtype[entry["dtype"]]
                first, last = entry["data_offsets"]
                if last == first:
                    tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
                elif is_read_now(name, last - first):
                    file.seek(start + first)
                    data = torch.frombuffer(bytearray(file.read(last - first)), dtype=dtype)
                    tensors[name] = data.view(shape).clone()
                else:
                    tensors[name] = placeholders.in_file(file, start + first, shape, dtype)
    return tensors


def _header(file: BinaryIO) -> dict[str, Any]:
    """Read a safetensors header. The library would map the file, which may exceed the RAM."""
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size:
        raise ValueError("not a safetensors file")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header


def from_model(on_meta: Any) -> dict[str, Tensor]:
    """What `save_pretrained` would write for a new model like this one, which is left as it is."""
    from transformers import core_model_loading  # transformers 4 has none

    model = copy.deepcopy(on_meta)
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            zeros = placeholders.zeros(weight.shape, weight.dtype)
            setattr(module, name, torch.nn.Parameter(zeros, weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta and id(buffer) in saved:
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu"))
    with torch.random.fork_rng(devices=[]), Propagation():
        model.initialize_weights()
        tied = getattr(model, "all_tied_weights_keys", {})
        tensors = {name: each for name, each in model.state_dict().items() if name not in tied}
        # Experts are stored one by one, for example, and the loader stacks them on the GPU.
        stored = core_model_loading.revert_weight_conversion(model, tensors)
        return {name: tensor.contiguous() for name, tensor in stored.items()}
