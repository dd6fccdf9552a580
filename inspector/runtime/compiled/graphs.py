"""Reading off the compiler's graphs which call made each output of a forward graph."""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from inspector.runtime.interception.targets import target_of
from inspector.torch_compat import compiler
from inspector.torch_compat.compiler import ModulePath

_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
_DEVICES = ("cpu", "cuda")

_Line = tuple[str, int]


class TracedCall(NamedTuple):
    op: str
    modules: tuple[ModulePath, ...]  # outermost first
    frames: tuple[_Line, ...]  # innermost first


class CompiledGraph:
    """What is the same for every run of one graph, such as those of a model's blocks."""

    def __init__(self, run: compiler.ForwardRun, autocasting: frozenset[str]) -> None:
        self._function = weakref.ref(run.function)
        self._traced, self._options = run.traced, run.options
        self._dtypes = [each.dtype if isinstance(each, Tensor) else None for each in run.outputs]
        self._precisions = {kind: torch.get_autocast_dtype(kind) for kind in _DEVICES}
        # A graph runs with autocast hidden, and the compiled code may have switched it since.
        devices = {each.device.type for each in run.outputs if isinstance(each, Tensor)}
        self._autocastings = (autocasting, autocasting ^ {"cuda" if "cuda" in devices else "cpu"})
        self._forward = compiler.interpreted_forward(run.function)
        self._makers: list[TracedCall | None] | None = None
        self.paths = {
            path
            for node in _nodes_in(run.traced or self._forward)
            for path in compiler.provenance(node).modules
        }

    def maker(self, position: int) -> TracedCall | None:
        """The call that made an output. With Inductor, the first answer compiles a part again."""
        if self._makers is None:
            outputs = self._outputs()
            calls = CallReader(self._traced)
            self._makers = [_maker(node, calls) for node in outputs]
            self._traced = self._forward = None
        return self._makers[position] if position < len(self._makers) else None

    def _outputs(self) -> list[Node | None]:
        """The forward graph's outputs. None of them, unless the graph found is the one that ran."""
        found = [compiler.outputs_of(self._forward)] if self._forward else self._partitions()
        return next((each for each in found if list(map(_dtype_of, each)) == self._dtypes), [])

    def _partitions(self) -> Iterator[list[Node | None]]:
        if self._traced is None or self._options is None:
            return
        for autocasting in self._autocastings:
            with contextlib.ExitStack() as stack:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
                for kind, dtype in self._precisions.items():
                    stack.enter_context(torch.autocast(kind, dtype, kind in autocasting))
                try:
                    outputs = compiler.inductors_outputs(self._traced, self._options)
                    is_same = compiler.feeds_backward(outputs, self._function())
                except Exception:  # Inductor cannot take every graph twice
                    continue
            if is_same:
                yield outputs


_GRAPHS: weakref.WeakKeyDictionary[type, CompiledGraph] = weakref.WeakKeyDictionary()


def autocasting_devices() -> frozenset[str]:
    return frozenset(filter(torch.is_autocast_enabled, _DEVICES))


def graph_of(run: compiler.ForwardRun, autocasting: frozenset[str]) -> CompiledGraph:
    """The graph that ran. `autocasting` is as it was when the compiled call began."""
    if run.function not in _GRAPHS:
        _GRAPHS[run.function] = CompiledGraph(run, autocasting)
    return _GRAPHS[run.function]


def _nodes_in(graph: GraphModule | None) -> Iterator[Node]:
    """A graph's nodes, with those of the functions that it passes to a checkpoint or the like."""
    for module in graph.modules() if graph else ():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _dtype_of(node: Any) -> torch.dtype | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value.dtype if isinstance(value, Tensor) else None


def _maker(node: Node | None, calls: CallReader) -> TracedCall | None:
    """The call that allocated a node's memory, and not the one that took a view of it."""
    if node is None or _dtype_of(node) is None:
        return None
    views = [node]
    while base := compiler.viewed(views[-1]):
        views.append(base)
    if inner := compiler.result_in_subgraph(views[-1]):
        # Its calls share a subgraph, whose nodes have the modules of only one of them.
        call, caller = _maker(inner, calls), compiler.provenance(views[-1].args[0])  # type: ignore[arg-type]
        return call and call._replace(modules=caller.modules)
    if views[-1].op == "call_function":
        return calls.of(views[-1])
    # Inductor has copied an input, to give it the layout that its reader wants.
    readers = views[-2:-1] or [user for user in node.users if user.op == "call_function"]
    makers = {calls.of(reader) for reader in readers}
    return makers.pop() if len(makers) == 1 else None


class CallReader:
    """Names the calls behind nodes as they are named without the compiler."""

    def __init__(self, traced: GraphModule | None) -> None:
        # A later node has a layer's class in place of the layer's call.
        nodes = ((compiler.provenance(node), node) for node in _nodes_in(traced))
        self._callees = {(each.name, each.stack): compiler.callee(node) for each, node in nodes}
        self._functions = _lines_of_functions() if traced else {}

    def of(self, node: Node) -> TracedCall | None:
        name, target, modules, stack = compiler.provenance(node)
        if target is None:
            return None  # the compiler's own, such as the seeds of random numbers
        frames = [(file, int(line)) for file, line in _FRAME.findall(stack)]
        for depth, frame in enumerate(frames):
            if function := self._functions.get(frame):
                name, decorators = function
                outside = itertools.dropwhile(decorators.__contains__, reversed(frames[:depth]))
                return TracedCall(name, modules, tuple(outside))
        target = self._callees.get(
            (name, stack), node.target if isinstance(target, type) else target
        )
        return TracedCall(_op_name(target), modules, tuple(reversed(frames)))


def _lines_of_functions() -> dict[_Line, tuple[str, set[_Line]]]:
    """By each line of a custom `Function`'s forward: its name, and the lines of its decorators."""
    classes = [torch.autograd.Function]
    found: dict[_Line, tuple[str, set[_Line]]] = {}
    for cls in classes:
        classes += cls.__subclasses__()
        layers = [vars(cls).get("forward")]
        while hasattr(layers[-1], "__wrapped__") and layers[-1] not in layers[:-1]:
            layers.append(layers[-1].__wrapped__)  # type: ignore[union-attr]
        decorators = {line for layer in layers[:-1] for line in _lines_of(layer)}
        found |= dict.fromkeys(_lines_of(layers[-1]), (cls.__name__, decorators))
    return found


def _lines_of(function: Any) -> list[_Line]:
    code = getattr(function, "__code__", None)
    return [(code.co_filename, line) for *_, line in code.co_lines()] if code else []


def _op_name(target: Any) -> str:
    if isinstance(target, str):  # a method
        return target
    name = known.op if (known := target_of(target)) else target.__name__
    if getattr(target, "__module__", None) == "_operator":  # a tensor's method does its work
        name = f"{name[1:]}_" if name[0] == "i" and hasattr(operator, name[1:]) else name
        return name.replace("truediv", "div")
    return name
