"""Seeing whether a module would do the same again in backward, which checkpointing relies on."""

from __future__ import annotations

import collections
import contextlib
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspector.engines.inspect.capture.fingerprints import (
    fingerprint,
    global_generators,
    module_state,
)
from inspector.runtime.attention import attention_backends
from inspector.runtime.recompute import shallow_copy, small_buffers
from inspector.runtime.tensors import contents, find_tensors, storages_of
from inspector.torch_compat.dispatcher import kernel_switches
from inspector.torch_compat.tensors import (
    attributes_but_buffers,
    has_forward_hooks,
    storage_key,
    version_of,
)

_CONTAINERS = (list, dict, set, collections.deque)
DRAWS_IN_PYTHON = "draws from Python's or NumPy's random generator"
_COULD_CHANGE = "takes tensors in an object, which could change before backward"


class StateAtEntry(NamedTuple):
    obstacle: str | None
    generators: list[Any]
    arguments: list[Any]
    buffers: list[int]  # the sizes of those that a checkpoint would copy
    versions: list[int]  # of the same


class Repeatability:
    """Judges whether module calls can be run again. It keeps no recorded tensor alive."""

    def __init__(self, model: torch.nn.Module, allows_hooks: bool = False) -> None:
        self._modules, self._allows_hooks = dict(model.named_modules()), allows_hooks
        self._first = {name: module_state(module) for name, module in self._modules.items()}
        self._settings = _settings()
        self._changed: set[str] = set()
        # By id, each object that was passed to modules: what it held then, and their names.
        self._passed: dict[int, tuple[weakref.ref[Any], list[Any], set[str]]] = {}
        # The same for what is inside the step's inputs, as it was when the step began.
        self._inputs: dict[int, tuple[Any, list[Any], set[str]]] = {}

    def note_inputs(self, inputs: Any) -> None:
        changeable = (item for item in contents(inputs) if not isinstance(item, tuple | Tensor))
        self._inputs = {id(item): (item, fingerprint(item), set()) for item in changeable}

    def enter(self, name: str, arguments: Any, under_users_hooks: bool) -> StateAtEntry:
        module, obstacle = self._modules[name], None
        self._compare(name)
        if has_forward_hooks(module) and not self._allows_hooks:
            obstacle = "has hooks of its own"
        elif under_users_hooks or _settings() != self._settings:
            obstacle = "runs under settings that backward would not have"
        elif not _shows_device(module, arguments):
            obstacle = "has no weight or tensor argument, from which checkpoint learns its device"
        for argument in arguments:
            if not (isinstance(argument, Tensor) or self._follow(argument, name)):
                obstacle = obstacle or _COULD_CHANGE
        buffers = small_buffers(module).values()
        sizes = [buffer.numel() * buffer.element_size() for buffer in buffers]
        versions = [version_of(buffer) for buffer in buffers]
        return StateAtEntry(obstacle, global_generators(), fingerprint(arguments), sizes, versions)

    def leave(
        self, name: str, entry: StateAtEntry, arguments: Any, buffers: list[Tensor]
    ) -> str | None:
        """Why this call cannot be run again, as far as it has shown by itself."""
        if fingerprint(arguments) != entry.arguments:
            return "changes an argument, such as a key-value cache"
        if global_generators() != entry.generators:
            return DRAWS_IN_PYTHON
        pairs = zip(buffers, entry.versions, strict=False)
        written = [buffer for buffer, version in pairs if version_of(buffer) != version]
        if written and _has_aliases(self._modules[name], buffers, written):
            return "updates a buffer that it also reaches under another name"
        return entry.obstacle

    def changed_modules(self) -> set[str]:
        """The modules whose state has changed by the end of forward, and all around them."""
        for name in self._modules:
            self._compare(name)
        for reference, marks, names in self._passed.values():
            if (item := reference()) is not None and fingerprint(item) != marks:
                self._changed |= names
        for item, marks, names in self._inputs.values():
            if names and fingerprint(item) != marks:
                self._changed |= names
        changed = {id(self._modules[name]) for name in self._changed}
        return {
            name
            for name, module in self._modules.items()
            if changed and not changed.isdisjoint(map(id, module.modules()))
        }

    def _follow(self, argument: Any, name: str) -> bool:
        """Watches what a checkpoint would share with the caller. False if some of it cannot be."""
        try:
            copied = shallow_copy(argument)
        except Exception:
            return False
        originals = {id(item): item for item in contents(argument)}
        if any(id(tensor) not in originals for tensor in find_tensors(copied)):
            return False
        shared = [item for item in contents(copied) if id(item) in originals]
        exposed = list(filter(_could_change_tensors, shared))
        if copied is argument or type(argument) in (list, dict):
            watched = list(contents(copied, object_depth=0))
        else:
            watched = [item for item in shared if not isinstance(item, (tuple, *_CONTAINERS))]
            inside = set(map(id, contents(watched)))
            exposed += (c for c in shared if isinstance(c, _CONTAINERS) and id(c) not in inside)
        for item in watched:
            if not isinstance(item, Tensor):
                with contextlib.suppress(TypeError):  # plain containers take no weak reference
                    self._note_passed(item, name)
        # Only the step's inputs can be held until the end of forward, to see that they stay.
        for item in exposed:
            if not (known := self._inputs.get(id(item))) or fingerprint(item) != known[1]:
                return False
            known[2].add(name)
        return True

    def _note_passed(self, item: Any, name: str) -> None:
        reference, marks, names = weakref.ref(item), fingerprint(item), {name}
        if (known := self._passed.get(id(item))) and known[0]() is item:
            names |= known[2]
            self._changed |= known[2] if known[1] != marks else set()
        self._passed[id(item)] = reference, marks, names

    def _compare(self, name: str) -> None:
        if module_state(self._modules[name]) != self._first[name]:
            self._changed.add(name)


def _has_aliases(module: torch.nn.Module, buffers: list[Tensor], written: list[Tensor]) -> bool:
    """Whether a written buffer has a view, which a recomputation's copies would not have."""
    reached = list(buffers)
    for part in module.modules():
        reached += find_tensors(attributes_but_buffers(part))
    keys = collections.Counter(storage_key(s) for t in reached for s in storages_of(t))
    return any(keys[storage_key(s)] > 1 for buffer in written for s in storages_of(buffer))


def _settings() -> tuple[Any, ...]:
    return kernel_switches(), attention_backends()


def _shows_device(module: torch.nn.Module, arguments: Any) -> bool:
    """Whether checkpoint, which looks inside no object, can tell the device or needs none."""
    bare = any(isinstance(item, Tensor) for item in contents(arguments, object_depth=0))
    return bare or not find_tensors(arguments) or next(module.parameters(), None) is not None


def _could_change_tensors(item: Any) -> bool:
    return not isinstance(item, tuple | Tensor) and bool(find_tensors(item))
