"""A large checkpoint that the program maps for itself, as torchtune does, gives placeholders.

Its tensors would otherwise count as data, of which the emulated GPU keeps a copy.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from inspector.patching import Function, replace, replace_on_import

MIN_BYTES = 2**28


def install(torch: ModuleType) -> None:
    replace(torch, "load", _torch_load)
    replace_on_import({"safetensors:safe_open": _safe_open})


def _is_large(file: Any) -> bool:
    return isinstance(file, str | os.PathLike) and os.path.getsize(file) >= MIN_BYTES


def _are_weights(names: Iterable[Any]) -> bool:
    """Whether they are a state dict's. A data set's tensors keep their values on the GPU."""
    return any(isinstance(name, str) and name.endswith(".weight") for name in names)


def _torch_load(original: Function, /, *args: Any, **options: Any) -> Any:
    loaded = original(*args, **options)
    if options.get("mmap") and _is_large(args[0] if args else options["f"]):
        from inspector.emulation.pretrained import checkpoints, loads

        with loads.loading(None):
            for state_dict in _state_dicts_in(loaded):
                checkpoints.adopt_all(state_dict.values())
    return loaded


def _state_dicts_in(value: Any) -> list[Mapping[str, Any]]:
    if not isinstance(value, Mapping):
        return []
    if _are_weights(value):
        return [value]
    return [found for each in value.values() for found in _state_dicts_in(each)]


def _safe_open(original: Function, /, *args: Any, **options: Any) -> Any:
    opened = original(*args, **options)
    given = dict(zip(("filename", "framework", "device"), args, strict=False), **options)
    is_torch = given["framework"] in ("pt", "torch", "pytorch")
    if is_torch and _is_large(given["filename"]) and _are_weights(opened.keys()):
        return _Checkpoint(opened, os.fspath(given["filename"]), given.get("device", "cpu"))
    return opened


class _Checkpoint:
    """What `safe_open` gives, but for the tensors."""

    def __init__(self, opened: Any, path: str, device: Any) -> None:
        from inspector.emulation.pretrained import checkpoints

        self._opened, self._device = opened, device
        self._file = checkpoints.SafetensorsFile(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def __enter__(self) -> _Checkpoint:
        self._opened.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._opened.__exit__(*error)

    def get_tensor(self, name: str) -> Any:
        from inspector.emulation.pretrained import loads

        if not self._file.is_weight(name):
            return self._opened.get_tensor(name)
        with loads.loading(None):
            weight = self._file.placeholder(name)
        return weight.to(self._device or "cpu")

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}
