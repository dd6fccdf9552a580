"""Finding the switch of a transformers model's key-value cache, which breaks a checkpoint."""

from __future__ import annotations

import inspect
from typing import Any

import torch


def cache_owners(model: torch.nn.Module) -> dict[str, bool]:
    """Each `config.use_cache` that is read, by the path of the first module that reads it."""
    owners: dict[int, tuple[str, bool]] = {}
    for path, module in model.named_modules():
        config: Any = vars(module).get("config")
        if hasattr(config, "use_cache") and _takes_use_cache(module):
            owners.setdefault(id(config), (path, bool(config.use_cache)))
    return dict(owners.values())


def _takes_use_cache(module: torch.nn.Module) -> bool:
    return "use_cache" in inspect.signature(type(module).forward).parameters
