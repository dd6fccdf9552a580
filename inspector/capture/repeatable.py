"""Seeing whether a module would do the same again in backward, which checkpointing relies on."""

from __future__ import annotations

import collections
import random
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from inspector import _torch_compat as compat
from inspector.capture.contexts import attention_backends
from inspector.recompute import small_buffers
from inspector.tensors import contents, find_tensors

_OBJECT_DEPTH = 2
_BY_VALUE = (bool, int, str, bytes, type(None))


class Entry(NamedTuple):
    obstacle: str | None
    generators: list[Any]
    arguments: list[Any]
    buffers: list[int]  # the sizes of those that a checkpoint would copy


class Repeatability:
    """It holds no tensor, whose lifetime is being recorded."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._first = {name: _state(module) for name, module in self._modules.items()}
        self._settings = _settings()
        self._changed: set[str] = set()

    def enter(self, name: str, arguments: Any, under_users_hooks: bool) -> Entry:
        module, obstacle = self._modules[name], None
        self._compare(name)
        if compat.has_forward_hooks(module):
            obstacle = "has hooks of its own"
        elif under_users_hooks or _settings() != self._settings:
            obstacle = "runs under settings that backward would not have"
        elif any(map(_could_change_tensors, contents(arguments))):
            obstacle = "takes tensors in a list, dict or object, which could change before backward"
        buffers = [b.numel() * b.element_size() for b in small_buffers(module).values()]
        return Entry(obstacle, _global_generators(), _fingerprint(arguments), buffers)

    def leave(self, entry: Entry, arguments: Any) -> str | None:
        """Why this call cannot be run again, as far as it has shown by itself."""
        if _fingerprint(arguments) != entry.arguments:
            return "changes an argument, such as a key-value cache"
        if _global_generators() != entry.generators:
            return "draws from Python's or NumPy's random generator"
        return entry.obstacle

    def changed_modules(self) -> set[str]:
        """At the end of forward: those whose attributes changed, and all around them."""
        for name in self._modules:
            self._compare(name)
        changed = {id(self._modules[name]) for name in self._changed}
        return {
            name
            for name, module in self._modules.items()
            if changed and not changed.isdisjoint(map(id, module.modules()))
        }

    def _compare(self, name: str) -> None:
        if _state(self._modules[name]) != self._first[name]:
            self._changed.add(name)


def _settings() -> tuple[Any, ...]:
    return compat.kernel_switches(), attention_backends()


def _could_change_tensors(item: Any) -> bool:
    return not isinstance(item, tuple | Tensor) and bool(find_tensors(item))


def _state(module: torch.nn.Module) -> list[Any]:
    return _fingerprint(compat.attributes_but_buffers(module))


def _global_generators() -> list[Any]:
    return [random.getstate(), _generator_state(numpy.random.random.__self__)]  # type: ignore[attr-defined]


def _fingerprint(root: Any) -> list[Any]:
    marks: list[Any] = []
    for item in contents(root, _OBJECT_DEPTH):
        if isinstance(item, dict):
            marks.append(list(map(_mark, dict.values(item))))
        elif isinstance(item, list | tuple | set | collections.deque):
            marks.append(list(map(_mark, item)))
        elif not isinstance(item, Tensor):
            marks.append(_generator_state(item))
    return marks


def _mark(value: Any) -> Any:
    return value if type(value) in _BY_VALUE else repr(value) if type(value) is float else id(value)


def _generator_state(item: Any) -> Any:
    if isinstance(item, numpy.random.RandomState):
        _, key, *rest = item.get_state()
        return numpy.asarray(key).tobytes(), rest
    if isinstance(item, numpy.random.Generator):
        return str(item.bit_generator.state)
    if isinstance(item, numpy.ndarray):
        return item.tobytes() if item.nbytes <= 2**16 else None
    return item.getstate() if type(item) is random.Random else None
