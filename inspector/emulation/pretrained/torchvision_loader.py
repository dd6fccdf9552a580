"""torchvision's `weights=` without a download."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from inspector.emulation.pretrained import checkpoints, downloads, loads
from inspector.patching import Function, replace


class _NotHere(dict[str, Any]):
    """An empty state dict, which a model's builder passes straight on to `load_state_dict`."""

    def __init__(self, name: str, load: Function) -> None:
        self.name, self.load = name, load


def install(api: ModuleType) -> None:
    replace(api, "WeightsEnum.get_state_dict", _get_state_dict)
    replace(torch.nn, "Module.load_state_dict", _load_state_dict)


def _get_state_dict(original: Function, weights: Any, /, *args: Any, **options: Any) -> Any:
    """The program's own call gets the real tensors, and so does a model quantized for the CPU."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    is_builder = caller.startswith("torchvision.models.") and ".quantization" not in caller
    if not is_builder or downloads.is_in_torch_hub(weights.url):
        return original(weights, *args, **options)
    return _NotHere(str(weights), functools.partial(original, weights, *args, **options))


def _load_state_dict(original: Function, model: Any, /, *args: Any, **options: Any) -> Any:
    if not (args and isinstance(missing := args[0], _NotHere)):
        return original(model, *args, **options)
    with loads.loading(None):
        checkpoints.make_blank(model)
        downloads.offer(missing.name, model, missing.load)
    return None
