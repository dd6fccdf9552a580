"""Watching a call on values that are known to be valid, to see where other values would go.

An experiment changes only those tensors that were seen to reach nothing but harmless kernels. As
none of their values reached Python either, the experiment takes the path that was watched.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from inspector.engines.audit.kernels import use_of
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import CallbackMode
from inspector.runtime.tensors import is_plain, parts_of
from inspector.torch_compat.autograd import (
    ENGINE_ENTRY,
    GradFn,
    is_custom_function_node,
    is_extension_node,
    running_node,
)
from inspector.torch_compat.calls import is_compiled_call
from inspector.torch_compat.dispatcher import (
    is_extension_operator,
    operator_name,
    parameters_of,
    unobserved,
    watching_kernels,
)
from inspector.torch_compat.source_lines import is_users
from inspector.torch_compat.tensors import (
    TO_DLPACK,
    has_storage,
    overrides_off,
    storage_key_of,
    tensors_in,
)

_GIVE_OUT_MEMORY = frozenset(
    "data_ptr const_data_ptr numpy untyped_storage storage __dlpack__".split()
)
# NumPy can reach a tensor only through one of those.
_HARMLESS_PACKAGES = (sys.stdlib_module_names - {"_ctypes"}) | {"torch", "numpy"}
_NOT_AT_RISK = "which may not be safe on made-up values"


class UntestableError(Exception):
    """A call cannot be tested. The message says why, as the end of a sentence about it."""


@dataclass
class Flow:
    """What became of the values of some tensors, and of all that was computed from them.

    The tensors are known by numbers of the caller's choice.
    """

    touched: set[int] = field(default_factory=set)  # by any kernel
    overwritten: set[int] = field(default_factory=set)
    indices: set[int] = field(default_factory=set)  # or otherwise bound to a range
    numbers: set[int] = field(default_factory=set)  # they reached Python
    unknown: dict[int, str] = field(default_factory=dict)  # with the reason

    @property
    def fixed(self) -> set[int]:
        """The tensors that no experiment may change."""
        return {*self.indices, *self.numbers, *self.unknown}


class TaintPass:
    def __init__(self, tensors: Mapping[int, Iterable[Tensor]]) -> None:
        self.flow = Flow()
        self._own = {key: n for n, each in tensors.items() for key in _keys(each)}
        self._sources = {key: frozenset([n]) for key, n in self._own.items()}  # by storage
        self._functions = self._accounted = 0  # how many such calls are running
        self._sees_python = False
        self._obstacle: str | None = None

    @contextlib.contextmanager
    def watching(self, nodes: Iterable[GradFn] = ()) -> Iterator[None]:
        """Follow the block's kernels. Code that could reach tensors unseen is `UntestableError`.

        `nodes` are the autograd nodes that the block will run.
        """
        for node in nodes:
            self._check_node(node)
            self._sees_python = self._sees_python or is_custom_function_node(node)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(watching_kernels(self._on_kernel))
                if self._sees_python:
                    if not callable(profiler := sys.getprofile()) and profiler is not None:
                        self._refuse("its backward cannot be watched while Python is profiled")
                    stack.enter_context(CallbackMode(self._on_function))
                    stack.callback(sys.setprofile, profiler)
                    sys.setprofile(self._on_python)
                yield
        except Exception:
            if self._obstacle is None:
                raise
        if self._obstacle:  # also if the backward has caught the error
            raise UntestableError(self._obstacle)

    def _refuse(self, reason: str) -> NoReturn:
        self._obstacle = self._obstacle or reason
        raise UntestableError(reason)

    def _check_node(self, node: GradFn) -> None:
        if node is not None and is_extension_node(node):
            self._refuse(f"its backward is an extension's, {_NOT_AT_RISK}")

    def _sources_of(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        return frozenset().union(*(self._sources.get(key, ()) for key in _keys(tensors)))

    def _note_unknown(self, tensors: Iterable[Tensor], receiver: str) -> None:
        for number in self._sources_of(tensors):
            self.flow.unknown.setdefault(number, f"it gives a tensor to {receiver}, {_NOT_AT_RISK}")

    @contextlib.contextmanager
    def _accounting(self) -> Iterator[None]:
        """Suspend the watch on Python, for our own work or a call whose operands are known."""
        self._accounted += 1
        try:
            yield
        finally:
            self._accounted -= 1

    def _on_kernel(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        is_inside_call = self._functions or self._accounted
        with self._accounting(), overrides_off():
            self._check_node(running_node())
            if self._sees_python and not (is_inside_call or op.is_view) and _called_by_user():
                self._refuse(f"its backward runs scripted or native code, {_NOT_AT_RISK}")
            parameters = parameters_of(op)
            given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
            operands = {name: tensors_in(value) for name, value in given.items()}
            sources = self._note_uses(op, operands)
            shared = set(_keys(itertools.chain(*operands.values())))
            result = op(*args, **kwargs)
            for key in set(_keys(tensors_in(result))) - shared:
                self._sources[key] = sources  # a storage that has gone may have left it its key
                self._own.pop(key, None)
            for key in _keys(
                t for p in parameters if p.is_written for t in operands.get(p.name, ())
            ):
                self._sources[key] = sources | self._sources.get(key, frozenset())
                if key in self._own and torch.Tag.inplace_view not in op.tags:
                    self.flow.overwritten.add(self._own[key])
            return result

    def _note_uses(self, op: Any, operands: dict[str, list[Tensor]]) -> frozenset[int]:
        """Note how a kernel uses its operands, and return the sources of its results."""
        flow, read = self.flow, set[int]()
        # For a sparse tensor or a subclass, other kernels run than the one that is named.
        are_plain = all(map(is_plain, itertools.chain(*operands.values())))
        for name, tensors in operands.items():
            for tensor in tensors:
                use = use_of(op, name, tensor.is_floating_point() or tensor.is_complex())
                if use == "shape" or not (sources := self._sources_of([tensor])):
                    continue
                read |= sources
                if use == "index":
                    flow.indices |= sources
                elif use == "number":
                    flow.numbers |= sources
                elif use == "unknown" or not are_plain:
                    self._note_unknown([tensor], _name_of(op))
        if not op.is_view:
            flow.touched |= read
        return frozenset(read)

    def _on_function(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Run a torch call. An extension's operator is noted here, as it may be no kernel."""
        name = operator_name(func)
        self._functions += 1
        try:
            if name is None or name.startswith(("aten.", "profiler.")):
                return func(*args, **kwargs)
            with self._accounting():
                with overrides_off():
                    self._note_unknown(tensors_in((args, kwargs)), _name_of(func))
                return func(*args, **kwargs)
        finally:
            self._functions -= 1

    def _on_python(self, frame: FrameType, event: str, function: Any) -> None:
        """The profile hook, which sees an extension's plain functions as no mode does."""
        if self._accounted:
            return
        if event == "call" and is_compiled_call(frame.f_code):
            self._refuse(f"its backward runs compiled code, {_NOT_AT_RISK}")
        if event != "c_call":
            return
        owner, name = function.__self__, function.__name__
        if not isinstance(owner, Tensor):
            module = _module_of(function)
            # Inside another function, such as a backward of its own, the function mode is off.
            is_unseen = self._functions and is_extension_operator(function)
            is_foreign = module.partition(".")[0] not in _HARMLESS_PACKAGES
            if is_foreign or is_unseen or function is TO_DLPACK:
                self._refuse(f"its backward calls {module}.{name}, {_NOT_AT_RISK}")
        elif name == "tolist" or name in _GIVE_OUT_MEMORY:
            with self._accounting(), unobserved():
                if name == "tolist":
                    self.flow.numbers |= self._sources_of([owner])
                else:
                    self._note_unknown([owner], f"other code through {name}()")


def _keys(tensors: Iterable[Tensor]) -> list[int]:
    parts = (part for tensor in tensors for part in parts_of(tensor))
    return [storage_key_of(part) for part in parts if has_storage(part)]


def _name_of(op: Any) -> str:
    return ".".join(str(operator_name(op)).split(".")[:2])


def _module_of(function: Any) -> str:
    """A native function's module. For a method, that of the class which defines it."""
    owner = function.__self__
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    native = (c.__module__ for c in reversed(classes) if function.__name__ in vars(c))
    return function.__module__ or next(native, "an extension")


def _called_by_user() -> bool:
    """Whether any code of the user's lies between the autograd engine and here."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    inside = itertools.takewhile(lambda code: code is not ENGINE_ENTRY.__code__, codes)
    return any(is_users(code.co_filename) for code in inside)
