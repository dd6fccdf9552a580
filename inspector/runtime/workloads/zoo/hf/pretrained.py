"""What `from_pretrained` would choose for a model, where the user says nothing."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch

from inspector.runtime.workloads.zoo.common import library
from inspector.runtime.workloads.zoo.hf.configuration import load, parts


def stored_dtype(name: str) -> torch.dtype | None:
    """The configuration's dtype, or else that of a local folder's weights."""
    config, _ = load(name)
    dtype = vars(config).get("dtype") or vars(config).get("torch_dtype")
    if dtype is None and (
        shard := min(Path(name).expanduser().glob("*.safetensors"), default=None)
    ):
        dtype = _dtype_of_weights(shard)
    is_usable = isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1
    return dtype if is_usable else None


def _dtype_of_weights(shard: Path) -> torch.dtype | None:
    safetensors = library("safetensors", "hf: targets")
    names = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
    try:
        with safetensors.safe_open(shard, "numpy") as file:
            stored = (file.get_slice(key).get_dtype() for key in file.keys())  # noqa: SIM118
            return next((names[each] for each in stored if each in names), None)
    except (OSError, safetensors.SafetensorError):
        return None  # only Git LFS's pointer, for example


def cache_settings(name: str) -> dict[str, bool]:
    """The settings that switch a key-value cache on, wherever the configuration has it on."""
    config, _ = load(name)
    owners = (path for path, part in parts(config) if getattr(part, "use_cache", False))
    return {".".join((*path, "use_cache")): True for path in owners}


def kept_in_float32(model: Any, dtype: torch.dtype | None) -> set[torch.Tensor]:
    """The weights that a model's class keeps in float32 when the others are in `dtype`."""
    if dtype not in (torch.float16, torch.bfloat16):
        return set()
    names = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype is torch.float16:
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    patterns = [re.compile(name.replace("*", ".*")) for name in names]
    return {
        weight
        for path, weight in model.named_parameters()
        if any(pattern.search(path) for pattern in patterns)
    }
