"""Letting trials call a saved-tensor hook that has state, such as a count of its calls.

Each trial finds the state that the model's own call found, and the model goes on from the state
that its call left. An iterator cannot be rewound, so a `tee` of it takes its place meanwhile.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from inspector.runtime.preserve import PythonState
from inspector.torch_compat.source_lines import is_users
from inspector.torch_compat.tensors import is_fake, overrides_off

_MAX_DEPTH = 5
_MAX_ITEMS = 256  # a longer container is a store of tensors, and has no counter in it
_MODULE_TABLES = vars(torch.nn.Module()).keys() - {"_buffers"}
_TEE: type = type(itertools.tee((), 1)[0])


class _Variable(NamedTuple):
    value: Any
    assign: Callable[[Any], object]


class HookState:
    """What some hooks can reach and change, as it is now."""

    def __init__(self, hooks: tuple[Any, ...]) -> None:
        self._hooks = hooks
        self._containers = PythonState()
        self._variables: list[_Variable] = []
        self._counters: list[tuple[torch.Tensor, Any]] = []
        forks: dict[int, Any] = {}
        for variable in _variables(hooks):
            value = variable.value
            if isinstance(_iterator_in(value), _TEE):
                variable = variable._replace(value=forks.setdefault(id(value), _forked(value)))
            elif isinstance(value, dict | list | set | collections.deque):
                self._containers.add_shallow(value)
            elif _is_counter(value):
                self._counters.append((value, value.item()))
            self._variables.append(variable)

    def again(self) -> HookState:
        return HookState(self._hooks)

    def restore(self) -> None:
        self._containers.restore()
        forks: dict[int, Any] = {}
        for value, assign in self._variables:
            if isinstance(_iterator_in(value), _TEE):
                value = forks.setdefault(id(value), _forked(value))
            assign(value)
        with overrides_off():
            for tensor, number in self._counters:
                if tensor.item() != number:
                    tensor.data.fill_(number)


@contextlib.contextmanager
def rewindable(hooks: tuple[Any, ...]) -> Iterator[HookState]:
    """Yield the hooks' state before a call, for its trials."""
    variables = list(_variables(hooks))
    originals = [each for each in variables if _iterator_in(each.value) is not None]
    reached = (*hooks, *(each.value for each in variables))
    if any(
        type(each) is types.FunctionType and "send" in each.__code__.co_names for each in reached
    ):
        originals = []  # a tee has no `send`
    tees: dict[int, Any] = {}
    try:
        for value, assign in originals:
            iterator = _iterator_in(value)
            tee = tees.setdefault(id(iterator), itertools.tee(_Only(iterator), 1)[0])
            assign(_like(value, tee))
        yield HookState(hooks)
    finally:
        for value, assign in originals:
            assign(value)


class _Only:
    """An iterator without its `__copy__`, which `tee` would use and leave the original behind."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> _Only:
        return self

    def __next__(self) -> Any:
        return next(self._iterator)


def _iterator_in(value: Any) -> Any:
    """One of Python's own iterators, if the value is one or its `__next__`."""
    if type(value) is types.MethodWrapperType and value.__name__ == "__next__":
        value = value.__self__
    kind = type(value)
    is_pythons = kind.__module__ in ("builtins", "itertools")
    return value if is_pythons and hasattr(kind, "__next__") else None


def _like(value: Any, iterator: Any) -> Any:
    return iterator.__next__ if type(value) is types.MethodWrapperType else iterator


def _forked(value: Any) -> Any:
    return _like(value, copy.copy(_iterator_in(value)))


def _is_counter(value: Any) -> bool:
    with overrides_off():
        is_plain = type(value) is torch.Tensor and not is_fake(value)
        return is_plain and value.is_cpu and value.numel() == 1 and not value.requires_grad


def _variables(hooks: tuple[Any, ...]) -> Iterator[_Variable]:
    pending, seen = collections.deque((hook, 0) for hook in hooks), dict[int, Any]()
    while pending:
        item, depth = pending.popleft()
        if id(item) not in seen and depth < _MAX_DEPTH:
            seen[id(item)] = item
            for variable in list(_variables_in(item)):
                pending.append((variable.value, depth + 1))
                yield variable


def _variables_in(item: Any) -> Iterator[_Variable]:
    if isinstance(item, types.MethodType):
        yield from _fixed(item.__self__, item.__func__)
    elif isinstance(item, functools.partial):
        yield from _fixed(item.func, item.args, item.keywords)
    elif isinstance(item, types.FunctionType):
        yield from _of_function(item)
    elif isinstance(item, dict | list | tuple):
        yield from _items(item) if len(item) <= _MAX_ITEMS else ()
    elif isinstance(item, type):
        numbers = [(name, value) for name, value in vars(item).items() if type(value) is int]
        for name, value in numbers if _is_users(item) else ():
            yield _Variable(value, functools.partial(_set_if_changed, item, name))
    elif isinstance(item, torch.nn.Module):  # its children lead to all of the model
        yield from _items(vars(item), vars(item).keys() - _MODULE_TABLES)
    elif not isinstance(item, torch.Tensor | types.ModuleType) and _is_users(type(item)):
        methods = [each for each in vars(type(item)).values() if type(each) is types.FunctionType]
        yield from _fixed(getattr(item, "__dict__", None), type(item), *methods)


def _of_function(function: types.FunctionType) -> Iterator[_Variable]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            yield _Variable(cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
    if is_users(function.__code__.co_filename):
        scope = function.__globals__
        yield from _items(scope, [name for name in function.__code__.co_names if name in scope])
        yield from _fixed(vars(function), function.__kwdefaults__)
        for position, value in enumerate(function.__defaults__ or ()):
            yield _Variable(value, functools.partial(_set_default, function, position))


def _items(container: Any, keys: Any = None) -> Iterator[_Variable]:
    if type(container) not in (dict, list):
        yield from _fixed(*(container.values() if isinstance(container, dict) else container))
        return
    if keys is None:
        keys = list(container) if type(container) is dict else range(len(container))
    for key in keys:
        yield _Variable(container[key], functools.partial(container.__setitem__, key))


def _fixed(*values: Any) -> Iterator[_Variable]:
    """What is reached through a reference that cannot be changed."""
    return (_Variable(value, lambda _: None) for value in values)


def _is_users(kind: type) -> bool:
    """Whether its objects may be rewound. A logger or a queue is not ours to."""
    package = kind.__module__.partition(".")[0]
    is_namespace = kind is types.SimpleNamespace
    return is_namespace or package not in {*sys.stdlib_module_names, "torch", "inspector"}


def _set_if_changed(kind: type, name: str, value: int) -> None:
    if vars(kind)[name] != value:
        setattr(kind, name, value)


def _set_default(function: types.FunctionType, position: int, value: Any) -> None:
    defaults = function.__defaults__ or ()
    function.__defaults__ = (*defaults[:position], value, *defaults[position + 1 :])
