"""Replacing attributes and functions for a while, for this thread's calls. For `patches` only."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling

from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.torch_compat.calls import is_jit_tracing

Handler = Callable[[Function, Args, Kwargs], Any]

_PLACEHOLDER = "handler"


class Replacements(contextlib.AbstractContextManager["Replacements"]):
    """Calls `handler(original, args, kwargs)` in place of functions, until its block ends."""

    def __init__(self, all_threads: bool = False) -> None:
        self._thread: int | None = threading.get_ident()
        self._all_threads = all_threads
        self._changes: list[tuple[Callable[[Any], object], Any, Any]] = []
        # Weakly, because a closure that is made and dropped meanwhile must take its tensors along.
        self._codes: weakref.WeakKeyDictionary[Any, types.CodeType] = weakref.WeakKeyDictionary()

    def __exit__(self, *exception: object) -> None:
        try:
            self._undo()
        except KeyboardInterrupt:
            self._undo()  # a half-restored torch is worse than a late Ctrl-C
            raise
        finally:
            self._changes.clear()
            self._codes.clear()
            self._thread = None  # for anyone who took a reference to a replacement

    def value(self, owner: Any, name: str, new: object) -> None:
        self._change(functools.partial(_assign_attribute, owner, name), vars(owner).get(name), new)

    def attribute(self, owner: Any, name: str, handler: Handler) -> None:
        self.value(owner, name, self._routed(getattr(owner, name), handler))

    def class_method(self, cls: type, name: str, original: Function, handler: Handler) -> None:
        self.value(cls, name, classmethod(self._routed(original, handler)))

    def function(self, function: Any, handler: Handler) -> None:
        """Swap the function's code, which also catches callers that imported it by name."""
        code = function.__code__
        if code.co_filename == __file__:
            return
        original = types.FunctionType(
            code,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        original.__kwdefaults__ = function.__kwdefaults__
        original.__dict__ = function.__dict__
        routed = self._routed(original, handler)
        trampoline = _trampoline(len(code.co_freevars))
        constants = tuple(routed if c == _PLACEHOLDER else c for c in trampoline.co_consts)
        self._codes[function] = code
        function.__code__ = trampoline.replace(co_consts=constants)

    def references(self, replacements: dict[int, tuple[Any, Any]]) -> None:
        """Replace objects in the variables, attributes and containers that hold them.

        `replacements` has each object and its replacement, under the object's id.
        """
        for holder in gc.get_referrers(*(old for old, _ in replacements.values())):
            for value, assign in _places_in(holder):
                if id(value) in replacements:
                    self._change(assign, *replacements[id(value)])

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Handle this thread's calls instead, while it does the waiting owner's work."""
        owner, self._thread = self._thread, threading.get_ident()
        try:
            yield
        finally:
            self._thread = self._thread and owner

    @contextlib.contextmanager
    def on_all_threads(self) -> Iterator[None]:
        before, self._all_threads = self._all_threads, True
        try:
            yield
        finally:
            self._all_threads = before

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        trampolines = [(function, function.__code__) for function in self._codes]
        thread, self._thread = self._thread, None  # for anyone who took a reference
        try:
            self._undo()
            yield
        finally:
            self._thread = thread
            for assign, _, replacement in self._changes:
                assign(replacement)
            for function, trampoline in trampolines:
                function.__code__ = trampoline

    def original_of(self, value: Any) -> Any:
        """The method that `value` would be, had it been looked up without any replacement."""
        if isinstance(value, types.MethodType):
            for _, original, replacement in self._changes:
                if replacement is value.__func__:
                    return types.MethodType(original, value.__self__)
        return value

    def _routed(self, original: Function, handler: Handler) -> Function:
        def routed(*args: Any, **kwargs: Any) -> Any:
            # A compiler or a tracer would take the handler for a part of the model.
            if is_dynamo_compiling() or is_jit_tracing():
                return original(*args, **kwargs)
            if threading.get_ident() != self._thread and not (self._all_threads and self._thread):
                return original(*args, **kwargs)
            return handler(original, args, kwargs)

        return routed

    def _change(self, assign: Callable[[Any], object], original: Any, replacement: Any) -> None:
        self._changes.append((assign, original, replacement))
        assign(replacement)

    def _undo(self) -> None:
        for assign, original, _ in reversed(self._changes):
            assign(original)
        for function, code in list(self._codes.items()):
            function.__code__ = code


def _assign_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it for None, which stands for one that is only inherited."""
    if value is not None:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _places_in(holder: Any) -> list[tuple[Any, Callable[[Any], object]]]:
    """What `holder` holds, each with a function that puts something else there."""
    if isinstance(holder, types.CellType):
        return [(holder.cell_contents, functools.partial(setattr, holder, "cell_contents"))]
    if type(holder) is list:
        return [(v, functools.partial(holder.__setitem__, i)) for i, v in enumerate(holder)]
    table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
    # Only a class's own dictionary has this key, and Python's caches would miss a write to it.
    if not isinstance(table, dict) or "__module__" in table:
        return []
    return [(v, functools.partial(table.__setitem__, k)) for k, v in list(table.items())]


@functools.cache
def _trampoline(free_variables: int) -> types.CodeType:
    """Code that calls a constant. Python wants it to have as many free variables as the old."""
    names = "".join(f"free{index}, " for index in range(free_variables))
    source = (
        f"def outer({names}):\n"
        f"    def diverted(*args, **kwargs):\n"
        f"        if False: ({names})\n"
        f"        call = {_PLACEHOLDER!r}\n"
        f"        return call(*args, **kwargs)\n"
        f"    return diverted\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), namespace)
    return namespace["outer"](*range(free_variables)).__code__
