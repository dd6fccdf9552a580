"""The loops that wait for a value: what ends them, and whether the value being read has a say.

while shift > 1e-4 and rounds < 100:     # `shift` has a say, and `rounds < 100` is a bound
    shift = (new - old).norm().item()    # read here
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from inspector.emulation.decisions.flow import Caller, Form, Taint, ValueFlow
from inspector.emulation.decisions.syntax import Function, SourceFile, name_of

_ENDLESS_ITERATORS = ("count", "cycle", "repeat")
_LEAVING_CALLS = ("exit", "quit", "next")  # the last by StopIteration

Loop = ast.While | ast.For


class WaitingLoop(NamedTuple):
    source: SourceFile
    node: Loop
    depth: int  # of its frame among the callers
    comparisons: list[ast.Compare]  # all that have a say in its end
    other_exits: list[ast.AST]  # the conditions that end it in which the value has no say


def waiting_loops(callers: list[Caller | None], taint: Taint) -> list[WaitingLoop]:
    """The running loops with no fixed length whose end the value reaches, innermost first."""
    running = [
        (depth, caller, node)
        for depth, caller in enumerate(callers)
        if caller
        for node in _up_to_function(caller.source, caller.node)
        if _is_endless(node)
    ]
    if not running or callers[0] is None:
        return []
    flow = _ExitFlow(callers, libraries_decide=True)
    flow.of_value(taint, is_integer=False)
    return [
        WaitingLoop(
            caller.source,
            loop,
            depth,
            _comparisons(callers[depth:], loop),
            flow.other_exits(caller.source, loop),
        )
        for depth, caller, loop in running
        if loop in flow.ended
    ]


def passing_value(caller: Caller) -> bool | None:
    """The truth value that lets the running `assert` or `if ...: raise` pass, if there is one."""
    source, node, _ = caller
    check: Any = node if isinstance(node, ast.stmt) else source.around(node, ast.stmt)
    is_guard = isinstance(check, ast.If) and isinstance(check.body[-1], ast.Raise)
    if not (is_guard or isinstance(check, ast.Assert)):
        return None
    operands = list(_operands(check.test, not is_guard))
    own = [wanted for each, wanted in operands if each is node or each in source.ancestors(node)]
    if own and not any(each is node for each, _ in operands):
        return None  # it is read for something inside the condition
    wanted = set(own or (wanted for _, wanted in operands))
    return wanted.pop() if len(wanted) == 1 else None


class _ExitFlow(ValueFlow):
    """It follows a value through every branch, to the ends of loops."""

    def __init__(self, callers: list[Caller | None], libraries_decide: bool) -> None:
        super().__init__(callers, libraries_decide)
        self.ended: set[ast.AST] = set()
        self._counters: list[tuple[SourceFile, ast.AST]] = []

    def of_expression(self, node: ast.AST) -> _ExitFlow:
        self._add(self._first.source, node, Taint(Form.VALUE))
        self._finish()
        return self

    def other_exits(self, source: SourceFile, loop: Loop) -> list[ast.AST]:
        tests: list[ast.AST] = [loop.test] if isinstance(loop, ast.While) else []
        others: list[ast.AST] = []
        for leaving in _exits(source, loop):
            around = _up_to_function(source, leaving)
            inside = around[: around.index(loop)]
            tests += [each.test for each in inside if isinstance(each, ast.If)]
            others += [each for each in inside if isinstance(each, ast.ExceptHandler)]
            others += [leaving] if name_of(getattr(leaving, "func", leaving)) == "next" else []
        reached = {node for node, _ in self._seen}
        for test in tests:
            # Python's own position for a truth test can be the whole statement's.
            is_reached = test is getattr(self._first.node, "test", None)
            others += [
                each
                for each, _ in _operands(test, True)
                if not (is_reached or each in reached or isinstance(each, ast.Constant))
                and not _is_periodic(each)
            ]
        # As an early stopper's patience. One in the loop itself shows among the comparisons.
        return others + [each for home, each in self._counters if loop not in home.ancestors(each)]

    def _select(self, source: SourceFile, node: ast.Subscript) -> None:
        self._add(source, node, Taint(Form.SELECTION))

    def _branch(self, source: SourceFile, node: Any) -> None:
        if isinstance(node, ast.While):
            self.ended.add(node)
            return
        head = getattr(node, "test", None) or getattr(node, "iter", None) or node.subject
        arms = [each for each in ast.iter_child_nodes(node) if each is not head]
        arms += source.skipped_by(node)
        inside = [inner for arm in arms for inner in ast.walk(arm)]
        for loop in filter(_is_endless, _up_to_function(source, node)):
            if not set(_exits(source, loop)).isdisjoint(inside):
                self.ended.add(loop)
        self._counters += [
            (source, each)
            for each in inside
            if isinstance(each, ast.AugAssign) and type(getattr(each.value, "value", None)) is int
        ]
        self._add_assigned(source, node, arms)


def _comparisons(callers: list[Caller | None], loop: Loop) -> list[ast.Compare]:
    return [
        each
        for each in ast.walk(loop)
        if isinstance(each, ast.Compare)
        and not _is_periodic(each)
        and loop in _ExitFlow(callers, libraries_decide=True).of_expression(each).ended
    ]


def _up_to_function(source: SourceFile, node: ast.AST) -> list[Any]:
    """The node, and those around it in its own function."""
    nodes = [node]
    for each in source.ancestors(node):
        if isinstance(each, Function):
            break
        nodes.append(each)
    return nodes


def is_nested(loop: WaitingLoop) -> bool:
    """Whether its own function runs it again and again."""
    return any(isinstance(each, Loop) for each in _up_to_function(loop.source, loop.node)[1:])


def _is_endless(node: ast.AST) -> bool:
    if not isinstance(node, ast.For):
        return isinstance(node, ast.While)
    calls = (each for each in ast.walk(node.iter) if isinstance(each, ast.Call))
    return any(name_of(each.func) in _ENDLESS_ITERATORS for each in calls)


def _exits(source: SourceFile, loop: Loop) -> Iterator[ast.AST]:
    for node in (each for statement in loop.body for each in ast.walk(statement)):
        if isinstance(node, ast.Break):
            if source.around(node, Loop) is loop:
                yield node
            continue
        is_leaving_call = isinstance(node, ast.Call) and name_of(node.func) in _LEAVING_CALLS
        if (is_leaving_call or isinstance(node, ast.Return)) and loop in _up_to_function(
            source, node
        ):
            yield node


def _operands(test: ast.AST, wanted: bool) -> Iterator[tuple[ast.AST, bool]]:
    """What `and`, `or` and `not` join, each with the value that helps the test be `wanted`."""
    if isinstance(test, ast.BoolOp):
        for each in test.values:
            yield from _operands(each, wanted)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _operands(test.operand, not wanted)
    else:
        yield test, wanted


def _is_periodic(test: ast.AST) -> bool:
    """As `step % 10 == 0`, which only says when to look."""
    return any(isinstance(each, ast.Mod) for each in ast.walk(test))
