"""Putting back whatever running a model changes."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import random
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, UntypedStorage

from inspector.runtime.tensors import contents, parts_of, storages_of
from inspector.torch_compat.tensors import (
    base_or_self,
    gradient_hooks,
    is_pending_lazy,
    is_wrapper,
    set_version,
    storage_key,
    version_of,
)

# Kernels update running statistics and observers without saying so. Those are all small, so
# small tensors are copied up front, and large ones only before a call that may write to them.
_SMALL_BYTES = 64 * 1024

_MUTABLE = frozenset({dict, collections.OrderedDict, list, set})
_Undo = Callable[[], object]


class PythonState:
    """The contents of containers and the state of random generators, as they are now."""

    def __init__(self) -> None:
        self._undo: dict[int, _Undo] = {}
        self._empty: list[Any] = []  # most of a module's containers; these need no copy
        self.tensors: list[Tensor] = []

    def add_modules(self, modules: Iterable[torch.nn.Module]) -> None:
        # A module's attributes are not followed into other objects: those could be a trainer, a
        # logger or a queue that is not ours to rewind.
        for module in modules:
            self.add(vars(module), object_depth=0)

    def add(self, root: Any, object_depth: int = 4) -> None:
        for item in contents(root, object_depth):
            if type(item) in _MUTABLE and not item:
                self._empty.append(item)
            elif isinstance(item, Tensor):
                self.tensors.append(item)
            elif id(item) not in self._undo and (undo := _undo_for(item)):
                self._undo[id(item)] = undo

    def add_shallow(self, item: Any) -> None:
        if undo := _undo_for(item):
            self._undo.setdefault(id(item), undo)

    def add_default_generators(self, device: torch.device) -> None:
        self.add([torch.default_generator, random.random.__self__], 0)  # type: ignore[attr-defined]
        self.add(numpy.random.random.__self__, 0)  # type: ignore[attr-defined]
        if device.type == "cuda":
            torch.cuda.init()
            self.add(torch.cuda.default_generators, 0)

    def restore(self) -> None:
        for undo in self._undo.values():
            undo()
        for item in filter(None, self._empty):
            item.clear()


def _undo_for(item: Any) -> _Undo | None:
    state: Any
    if isinstance(item, dict):
        # Subclasses such as transformers' outputs forbid `update`, so use their base's methods.
        base: Any = collections.OrderedDict if isinstance(item, collections.OrderedDict) else dict
        return functools.partial(_refill_dict, base, item, [*base.keys(item)], [*base.values(item)])
    if isinstance(item, list | set | collections.deque):
        state = list(item)
        return lambda: _refill(item, state)
    if isinstance(item, torch.Generator | numpy.random.RandomState):
        state = item.get_state()
        return lambda: item.set_state(state)
    if isinstance(item, numpy.random.Generator):
        state = item.bit_generator.state
        return lambda: setattr(item.bit_generator, "state", state)
    if type(item) is random.Random:
        state = item.getstate()
        return lambda: item.setstate(state)
    return None


def _same(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _refill_dict(base: Any, item: Any, keys: list[Any], values: list[Any]) -> None:
    if not (_same(base.keys(item), keys) and _same(base.values(item), values)):
        base.clear(item)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(item, key, value)


def _refill(item: Any, state: list[Any]) -> None:
    if not _same(item, state):
        item.clear()
        (item.update if isinstance(item, set) else item.extend)(state)


class _TensorState(NamedTuple):
    tensor: Tensor
    data: Tensor | None
    requires_grad: bool
    is_leaf: bool
    version: int
    grad: Tensor | None
    hooks: list[tuple[dict[int, Any], dict[int, Any]]]


class Guard(contextlib.AbstractContextManager["Guard"]):
    """Restores a model, its inputs and the random generators when its block ends.

    Inside the block, leaves have no `.grad` and no gradient hooks, so that a backward neither adds
    to the user's gradients nor sets off an optimizer that lives in a hook.
    """

    def __init__(self, device: torch.device) -> None:
        self._python = PythonState()
        self._python.add_default_generators(device)
        self._modules: dict[int, torch.nn.Module] = {}
        self._tensors: dict[int, _TensorState] = {}
        self._values: dict[int, tuple[weakref.ref[UntypedStorage], UntypedStorage]] = {}
        self.overwritten: list[Tensor] = []  # changed by a write that nothing announced

    def __exit__(self, *exception: object) -> None:
        try:
            self._finish()
        except KeyboardInterrupt:
            self._finish()  # a half-restored model is worse than a late Ctrl-C
            raise

    def protect_module(self, root: torch.nn.Module) -> None:
        if id(root) in self._modules:
            return
        # A lazy module is protected once it has its shapes: there is no way back to having none.
        modules = [
            module
            for module in root.modules()
            if id(module) not in self._modules and not is_pending_lazy(module)
        ]
        self._modules.update((id(module), module) for module in modules)
        self._python.add_modules(modules)
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # keeps them outside its __dict__
                self._python.tensors += [*module.parameters(False), *module.buffers(False)]
        self.protect(())

    def protect(self, objects: Any) -> None:
        self._python.add(objects)
        while self._python.tensors:
            tensor = self._python.tensors.pop()
            if not torch.nn.parameter.is_lazy(tensor):
                self._protect_tensor(tensor)
                if all(storage.nbytes() <= _SMALL_BYTES for storage in storages_of(tensor)):
                    self.before_write(tensor)

    def protect_gradients(self, leaves: Iterable[Tensor]) -> None:
        """Protect all about these leaves but their values, which allocates nothing."""
        for leaf in leaves:
            self._protect_tensor(leaf)

    def _protect_tensor(self, tensor: Tensor) -> None:
        if id(tensor) in self._tensors:
            return
        is_leaf = tensor.is_leaf
        hooks = [(live, dict(live)) for live in gradient_hooks(tensor)] if is_leaf else []
        dense = tensor.layout is torch.strided and not (tensor.is_nested or is_wrapper(tensor))
        self._tensors[id(tensor)] = _TensorState(
            tensor,
            tensor.data if dense else None,
            tensor.requires_grad,
            is_leaf,
            version_of(tensor),
            tensor.grad if is_leaf else None,
            hooks,
        )
        if is_leaf:
            _disarm(tensor)

    def before_write(self, tensor: Tensor) -> None:
        """Keep a tensor's values. This keeps the tensor alive no longer than it would live."""
        for storage in storages_of(tensor):
            kept = self._values.get(storage_key(storage))
            if storage.device.type != "meta" and (kept is None or kept[0]() is None):
                self._values[storage_key(storage)] = (weakref.ref(storage), storage.clone())

    @contextlib.contextmanager
    def unseen_writes(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Keep the values of whichever of `tensors` the block turns out to change."""
        known = set(self._values)
        for tensor in tensors:
            self.before_write(tensor)
        added = set(self._values) - known
        yield
        for key in added:
            reference, copy = self._values[key]
            if (storage := reference()) is None or torch.equal(_bytes(storage), _bytes(copy)):
                del self._values[key]

    def has_muted_hooks(self, leaf: Tensor) -> bool:
        return id(leaf) in self._tensors and bool(self._tensors[id(leaf)].hooks)

    def clear_gradients(self) -> None:
        for state in self._tensors.values():
            if state.is_leaf and state.tensor.is_leaf:
                state.tensor.grad = None

    def rewind(self) -> None:
        """Go back to the start of the block, ready for another forward."""
        self._python.restore()
        for reference, copy in self._values.values():
            if (storage := reference()) is not None:
                if storage.nbytes() != copy.nbytes():
                    storage.resize_(copy.nbytes())
                elif torch.equal(_bytes(storage), _bytes(copy)):
                    continue  # and it may be a read-only mapping of a file
                storage.copy_(copy)
        for state in self._tensors.values():
            self._rewind_tensor(state)

    def _rewind_tensor(self, state: _TensorState) -> None:
        tensor = state.tensor
        if version_of(tensor) != state.version and not self._has_values(state):
            self.overwritten.append(tensor)
        if state.is_leaf:
            if not tensor.is_leaf:  # an in-place op gave it a history
                base_or_self(tensor).detach_()
            if tensor.is_leaf:
                _disarm(tensor)
        if state.data is not None and not _same_view(tensor, state.data):
            tensor.data = state.data
        if tensor.is_leaf and tensor.requires_grad != state.requires_grad:
            tensor.requires_grad_(state.requires_grad)
        # The values are back, so a backward that the user has pending may still use them.
        set_version(tensor, state.version)

    def _has_values(self, state: _TensorState) -> bool:
        return all(
            part.is_meta or storage_key(part.untyped_storage()) in self._values
            for part in parts_of(state.tensor if state.data is None else state.data)
        )

    def _finish(self) -> None:
        self.rewind()
        for state in self._tensors.values():
            if state.grad is not None:
                state.tensor.grad = state.grad
            for live, hooks in state.hooks:
                live.update(hooks)


def _disarm(leaf: Tensor) -> None:
    leaf.grad = None
    for hooks in gradient_hooks(leaf):
        hooks.clear()


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _same_view(a: Tensor, b: Tensor) -> bool:
    def describe(t: Tensor) -> tuple[Any, ...]:
        storage = storage_key(t.untyped_storage())
        return storage, t.shape, t.stride(), t.storage_offset(), t.dtype

    return describe(a) == describe(b)
