"""Edits of a live model as plain data, so that the same ones are applied and printed.

`FunctionCall("inspector.remedies.checkpoint", ["h.0", "h.1"], {"offload": True})` prints as

    from inspector import remedies
    for module in map(model.get_submodule, [f'h.{i}' for i in range(2)]):
        remedies.checkpoint(module, offload=True)
"""

from __future__ import annotations

import collections
import contextlib
import functools
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_LAST_NUMBER = re.compile(r"(.*?)([1-9][0-9]*|0)([^0-9]*)", re.DOTALL)
_WIDTH = 100


class FunctionCall(NamedTuple):
    """`function(module, *arguments, **keywords)`. A context manager that it returns undoes it."""

    function: str  # after the name of its Python module
    paths: Sequence[str]  # of the modules. The model itself is ""
    keywords: Mapping[str, Any] = {}
    arguments: Sequence[Any] = ()

    def apply(self, module: Any, undo: contextlib.ExitStack) -> None:
        function = pkgutil.resolve_name(":".join(self.function.rsplit(".", 1)))
        handle = function(module, *self.arguments, **self.keywords)
        if isinstance(handle, contextlib.AbstractContextManager):
            undo.enter_context(handle)

    def statement(self, module: str) -> str:
        keywords = (f"{name}={value!r}" for name, value in self.keywords.items())
        given = ", ".join([module, *map(repr, self.arguments), *keywords])
        return f"{'.'.join(self.function.split('.')[-2:])}({given})"


class MethodCall(NamedTuple):
    """`module.method()`, for a method that sets attributes of the module and those inside it."""

    method: str
    paths: Sequence[str]

    def apply(self, module: Any, undo: contextlib.ExitStack) -> None:
        for part in module.modules():
            undo.callback(vars(part).update, dict(vars(part)))
        getattr(module, self.method)()

    def statement(self, module: str) -> str:
        return f"{module}.{self.method}()"


class Assignment(NamedTuple):
    """`module.attribute = value`, where the attribute may have dots."""

    attribute: str
    paths: Sequence[str]
    value: Any

    def apply(self, module: Any, undo: contextlib.ExitStack) -> None:
        *owners, name = self.attribute.split(".")
        owner = functools.reduce(getattr, owners, module)
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, self.value)

    def statement(self, module: str) -> str:
        return f"{module}.{self.attribute} = {self.value!r}"


ModelEdit = FunctionCall | MethodCall | Assignment


@contextlib.contextmanager
def applied(model: Any, edits: Iterable[ModelEdit]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for edit in edits:
            for path in edit.paths:
                edit.apply(model.get_submodule(path), undo)
        yield


def printed(edits: Sequence[ModelEdit], wrap: bool = True) -> list[str]:
    """The lines that make these edits to a variable `model`, after the imports that they need."""
    homes = (each.function.rpartition(".")[0] for each in edits if isinstance(each, FunctionCall))
    lines = []
    for package, _, name in (home.rpartition(".") for home in dict.fromkeys(homes) if home):
        lines.append(f"from {package} import {name}" if package else f"import {name}")
    return lines + [line for each in edits for line in for_each(each.paths, each.statement, wrap)]


def for_each(paths: Sequence[str], statement: Callable[[str], str], wrap: bool = True) -> list[str]:
    """The lines that run a statement on each of these modules: at most two, unless they `wrap`."""
    if len(paths) < 2:
        return [statement(f"model.get_submodule({path!r})" if path else "model") for path in paths]
    first, *others = items = list(_list_items(paths))
    if first.startswith("*(") and not others:
        items = [first[2:-1]]
    lines = [f"for module in map(model.get_submodule, [{items[0]}"]
    for item in others:
        if wrap and len(lines[-1]) + len(item) > _WIDTH - 5:
            lines[-1:] = f"{lines[-1]},", f"        {item}"
        else:
            lines[-1] += f", {item}"
    return [*lines[:-1], f"{lines[-1]}]):", f"    {statement('module')}"]


def _list_items(paths: Sequence[str]) -> Iterator[str]:
    """Paths that differ only in their last number share a comprehension."""
    numbered = collections.defaultdict(list)
    for path in paths:
        if match := _LAST_NUMBER.fullmatch(path):
            numbered[match[1], match[3]].append(int(match[2]))
        else:
            yield repr(path)
    for (before, after), numbers in numbered.items():
        if len(numbers) == 1:
            yield repr(f"{before}{numbers[0]}{after}")
            continue
        values, start, stop = repr(numbers), numbers[0], numbers[-1] + 1
        if numbers == list(range(start, start + len(numbers))):
            values = f"range({start}, {stop})" if start else f"range({stop})"
        ends = (each.replace("{", "{{").replace("}", "}}") for each in (before, after))
        yield f"*(f{'{i}'.join(ends)!r} for i in {values})"
