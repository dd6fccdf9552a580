"""The module, the op and the line behind each tensor that a compiled call makes.

It only reads: the compiler sees none of it, and no tensor is kept.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import keyword
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from inspector.results.graph import Origin
from inspector.results.notices import Notice, notice
from inspector.runtime.compiled.graphs import (
    CallReader,
    CompiledGraph,
    TracedCall,
    autocasting_devices,
    graph_of,
)
from inspector.runtime.interception.patches import saves_announced
from inspector.runtime.tensors import find_tensors, history_of, parts_of
from inspector.torch_compat import compiler
from inspector.torch_compat.autograd import (
    GradFn,
    is_compiled_node,
    is_custom_function_node,
    leaf_of,
)
from inspector.torch_compat.calls import never_compiled
from inspector.torch_compat.compiler import ModulePath
from inspector.torch_compat.source_lines import current_line, is_users, line_at, users_line
from inspector.torch_compat.tensors import base_or_self, has_storage, overrides_off, storage_key_of

# Ask it once the step is over, since it may have to repeat a part of the compiling.
FindOrigin = Callable[[], Origin | None]
NameOf = Callable[[Module], str | None]  # None for a module that is not the model's

NEGLIGIBLE_BYTES = 1024  # such as a loss, or the seeds of dropout

_ORIGIN = "inspector: origin"  # in the metadata of an autograd node
_WORD = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ATTRIBUTE = re.compile(r"'[^']*'|\.([^.\[\](),']+)")


class _Place(NamedTuple):
    """Where one run of a graph is in the model. Identical blocks share a graph, but not this."""

    module: str
    line: str | None  # the user's, around the graph's frame
    region_line: str
    names: Mapping[ModulePath, str | None]  # without those that could not be found

    def origin(self, call: TracedCall | None) -> Origin | None:
        if call is None or (call.modules and call.modules[-1] not in self.names):
            return None
        names = (self.names.get(path) for path in reversed(call.modules))
        module = next((name for name in names if name is not None), self.module)
        # Dynamo leaves out the frames of torch's own layers, and a model may have no others.
        layer = call.modules and _line_of_forward(call.modules[-1][1])
        return Origin(
            module, call.op, users_line(call.frames) or self.line or layer or self.region_line
        )


def region_line(module: Module) -> str:
    """Where the user's code calls compiled code. If none does, where `module`'s forward begins."""
    line, inner = current_line(), getattr(module, compiler.WRAPPED_MODULE, module)
    return line if _is_users(line) else _line_of_forward(type(inner)) or line


@contextlib.contextmanager
def origins_reported(
    module: str,
    name_of: NameOf,
    on_made: Callable[[Tensor, FindOrigin], None],
    unpack: Callable[[Any], Any] = lambda saved: saved,
) -> Iterator[Callable[[Tensor], None]]:
    """Put this around a compiled call that `module` makes.

    `on_made` gets each new tensor that a graph returns or saves, and each that is saved of those
    made between graphs. Of several reports for one storage, the first counts. `unpack` gives the
    tensor behind what the caller's own pack hook returned. It yields a function for such a hook
    to call, since no autograd node shows the inputs of a checkpoint.
    """
    watcher = _Watcher(module, current_line(), autocasting_devices(), name_of, on_made, unpack)
    with saves_announced(watcher.on_save), compiler.watching_nodes(watcher.on_node):
        yield watcher.report_eager


def origin_notices(unrecorded: int, unreported: int) -> list[Notice]:
    """Notices about held bytes whose origin came out as None, or was never reported."""
    sizes = {"origins_unrecorded": unrecorded, "origins_outside_graphs": unreported}
    return [notice(code, bytes=size) for code, size in sizes.items() if size >= NEGLIGIBLE_BYTES]


@dataclass(frozen=True)
class _Watcher:
    module: str
    line: str
    autocasting: frozenset[str]
    name_of: NameOf
    on_made: Callable[[Tensor, FindOrigin], None]
    unpack: Callable[[Any], Any]

    def on_save(self, ctx: Any, caller: types.FrameType) -> None:
        if compiler.is_tracing():
            return
        with overrides_off():
            if not (run := compiler.forward_run(ctx, caller)):
                self._report_function(ctx, list(compiler.frames_from(caller)))
                return
            for tensor in run.inputs:
                self.report_eager(tensor)
            graph = graph_of(run, self.autocasting)
            place = self._place(list(compiler.frames_from(caller)), graph.paths)
            seen = {key for tensor in run.inputs for key in _keys(tensor)}
            outputs = [each for each in enumerate(run.outputs) if isinstance(each[1], Tensor)]
            # Of several that share a storage, the largest speaks for it.
            for position, tensor in sorted(outputs, key=lambda each: -each[1].numel()):
                if not seen.issuperset(keys := _keys(tensor)):
                    seen.update(keys)
                    find = functools.partial(_find, graph, position, place, run.function)
                    self.on_made(tensor, find)

    @never_compiled
    def on_node(self, node: GradFn) -> None:
        """Note the origin of an eager call, at a graph break or in code that Dynamo skips."""
        if compiler.is_tracing() or is_compiled_node(node):
            return
        with overrides_off():
            if leaf_of(node) is not None:
                return
            origin = self._eager_origin(node, list(compiler.frames_from(sys._getframe(1))))
            find = node.metadata[_ORIGIN] = lambda: origin
            for saved, is_result in compiler.saved_items(node):
                if isinstance(tensor := self.unpack(saved), Tensor):
                    self.on_made(tensor, find) if is_result else self.report_eager(tensor)

    def _report_function(self, ctx: Any, frames: list[types.FrameType]) -> None:
        """Report what a custom `Function` that Dynamo cannot trace saves and was not given."""
        if call := compiler.function_call(ctx, frames):
            outside, arguments = frames[call[0] + 1 :], call[1]
            given = find_tensors([each for each in arguments if each is not ctx])
            keys = {key for tensor in given for key in _keys(tensor)}
            origin = self._eager_origin(ctx, outside)
            for tensor in compiler.to_be_saved(ctx):
                if keys.isdisjoint(_keys(tensor)):
                    self.on_made(tensor, lambda: origin)

    def report_eager(self, tensor: Tensor) -> None:
        node = history_of(base_or_self(tensor))
        if node is not None and _ORIGIN in node.metadata:
            self.on_made(tensor, node.metadata[_ORIGIN])

    def _eager_origin(self, node: GradFn, frames: list[types.FrameType]) -> Origin | None:
        if generated := next(filter(compiler.is_generated, frames), None):
            running = compiler.running_node(generated)
            call = running and CallReader(None).of(running)
            return self._place(frames, call.modules).origin(call) if call else None
        return Origin(self._running(frames), _op_of(node), self._line(frames) or self.line)

    def _line(self, frames: list[types.FrameType]) -> str | None:
        inside = users_line((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        return inside or (self.line if _is_users(self.line) else None)

    def _running(self, frames: list[types.FrameType]) -> str:
        modules = (each for each in map(compiler.module_of, frames) if each is not None)
        return next((name for name in map(self.name_of, modules) if name is not None), self.module)

    def _place(self, frames: list[types.FrameType], paths: Iterable[ModulePath]) -> _Place:
        own = next(filter(compiler.is_rewritten, frames), None)
        if own is None:
            return _Place(self._running(frames), None, self.line, {})
        scope = compiler.scope_of(own)
        found = ((path, _evaluate(path[0], scope)) for path in paths)
        return _Place(
            self._running(frames),
            self._line(frames[frames.index(own) + 1 :]),
            self.line,
            {path: self.name_of(each) for path, each in found if isinstance(each, path[1])},
        )


def _op_of(node: GradFn) -> str:
    """A node's op: `native_layer_norm` for NativeLayerNormBackward0, or a `Function`'s name."""
    name = re.sub(r"Backward\d*$", "", type(node).__name__)
    return name if is_custom_function_node(node) else _WORD.sub("_", name).lower()


def _find(graph: CompiledGraph, position: int, place: _Place, function: type) -> Origin | None:
    """An output's origin. Holding `function` keeps the graph's records past a compiler reset."""
    return place.origin(graph.maker(position))


def _keys(tensor: Tensor) -> list[int]:
    return [storage_key_of(part) for part in parts_of(tensor) if has_storage(part)]


def _evaluate(path: str, scope: dict[str, Any]) -> Any:
    try:
        return eval(_expression(path), scope)
    except Exception:  # such as a variable that the rewritten frame no longer has
        return None


@functools.lru_cache(maxsize=8192)
def _expression(path: str) -> types.CodeType:
    """Compile a module's path. Dynamo writes every child as an attribute, also numbered ones."""

    def spell(match: re.Match[str]) -> str:
        name = match[1]
        is_python = name is None or (name.isidentifier() and not keyword.iskeyword(name))
        return match[0] if is_python else f".get_submodule({name!r})"

    return compile(_ATTRIBUTE.sub(spell, path), "<module path>", "eval")


def _line_of_forward(cls: type[Module]) -> str | None:
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    return code and line_at(code.co_filename, code.co_firstlineno)


def _is_users(line: str) -> bool:
    return is_users(line.rpartition(":")[0])
