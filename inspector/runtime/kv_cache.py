"""Finding the switch of a transformers model's key-value cache, which breaks a checkpoint."""

from __future__ import annotations

import inspect

import torch


def cache_owners(model: torch.nn.Module) -> list[str]:
    """The paths of the modules whose `config.use_cache` is read, one for each configuration."""
    owners: dict[int, str] = {}
    for path, module in model.named_modules():
        config = vars(module).get("config")
        if hasattr(config, "use_cache") and _takes_use_cache(module):
            owners.setdefault(id(config), path)
    return list(owners.values())


def _takes_use_cache(module: torch.nn.Module) -> bool:
    return "use_cache" in inspect.signature(type(module).forward).parameters
