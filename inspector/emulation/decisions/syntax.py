"""A source file's syntax tree, with each node's parent and each variable's uses."""

from __future__ import annotations

import ast
import collections
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from inspector.torch_compat.source_lines import is_installed, line_at

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def name_of(node: ast.AST) -> str:
    """The last name in `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


class SourceFile:
    def __init__(self, filename: str, tree: ast.Module) -> None:
        self.filename, self.tree = filename, tree
        self.is_library = is_installed(filename)
        self.parents: dict[ast.AST, ast.AST] = {}
        self.attributes: dict[str, list[ast.Attribute]] = collections.defaultdict(list)
        self.names: dict[str, list[ast.Name]] = collections.defaultdict(list)
        self.functions: dict[str, list[Function]] = collections.defaultdict(list)
        self._bound: set[tuple[ast.AST, str]] = set()
        self._outer: set[tuple[ast.AST, str]] = set()  # declared global or nonlocal
        for node in ast.walk(tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Attribute):
                self.attributes[node.attr].append(node)
            elif isinstance(node, ast.Name):
                self.names[node.id].append(node)
                if isinstance(node.ctx, ast.Store):
                    self._bound.add((next(self._scopes(node)), node.id))
            elif isinstance(node, ast.arg):
                self._bound.add((next(self._scopes(node)), node.arg))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self._outer.update((next(self._scopes(node)), name) for name in node.names)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self.functions[node.name].append(node)

    def line_of(self, node: Any) -> str:
        return line_at(self.filename, node.lineno)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def around(self, node: ast.AST, kind: Any) -> Any:
        """The innermost node of that kind around this one, or None."""
        return next((each for each in self.ancestors(node) if isinstance(each, kind)), None)

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        kinds = Function | Comprehension | ast.Module
        return (each for each in self.ancestors(node) if isinstance(each, kinds))

    def scope_of(self, node: ast.AST, name: str) -> ast.AST:
        """The function, comprehension or module whose variable `name` is, at this node."""
        for scope in self._scopes(node):
            if (scope, name) in self._bound and (scope, name) not in self._outer:
                return scope
        return self.tree

    def node_at(self, code: CodeType, offset: int) -> ast.AST | None:
        """The smallest expression or statement around an instruction."""
        line, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        if line is None or last is None or column is None or end is None:
            return None
        found, waiting = None, list[ast.AST](self.tree.body)
        while waiting:
            node = waiting.pop()
            if not isinstance(node, ast.expr | ast.stmt):
                waiting += ast.iter_child_nodes(node)
            elif _start(node) <= (line, column) and (last, end) <= _end(node):
                found, waiting = node, list(ast.iter_child_nodes(node))
                if isinstance(node, ast.JoinedStr):  # whose parts had no positions before 3.12
                    break
        return found

    def skipped_by(self, branch: ast.AST) -> list[ast.stmt]:
        """The statements after a branch that a `continue` in it would skip."""
        loop = self.around(branch, ast.For | ast.While)
        if not any(
            isinstance(each, ast.Continue) and self.around(each, ast.For | ast.While) is loop
            for each in ast.walk(branch)
        ):
            return []
        inside = (each for statement in loop.body for each in ast.walk(statement))
        return [e for e in inside if isinstance(e, ast.stmt) and _start(e) >= _end(branch)]

    def assigned_to(self, target: ast.expr) -> ast.AST:
        """The expression that a target gets, or the node around it if that is not plain to see."""
        match parent := self.parents[target]:
            case ast.Assign(value=value) | ast.NamedExpr(value=value):
                return value
            case ast.Tuple(elts=names):
                values = self.assigned_to(parent)
                is_paired = isinstance(self.parents[parent], ast.Assign)
                if is_paired and isinstance(values, ast.Tuple) and len(values.elts) == len(names):
                    return values.elts[names.index(target)]
        return parent

    def uses(self, assignment: ast.AST, name: str) -> Iterator[ast.Name]:
        """Where the variable may still have what it gets at this node."""
        scope = self.scope_of(assignment, name)
        same = [each for each in self.names[name] if self.scope_of(each, name) is scope]
        others = [e for e in same if isinstance(e.ctx, ast.Store) and e is not assignment]
        for use in same:
            if isinstance(use.ctx, ast.Load) and self._can_reach(assignment, use, others):
                yield use

    def _can_reach(self, assignment: ast.AST, use: ast.Name, others: list[ast.Name]) -> bool:
        if self.around(assignment, Function) is not self.around(use, Function):
            return True
        if self.around(assignment, ast.comprehension):
            return True
        loops = [
            each
            for each in set(self.ancestors(assignment)).intersection(self.ancestors(use))
            if isinstance(each, ast.For | ast.While)
        ]
        made = self._assigned_at(assignment)
        if _start(use) < made and not loops:
            return False
        for other in others:
            if self._always_precedes(other, use):
                is_between = self._assigned_at(other) < made <= _start(use)
                is_outside = any(loop not in self.ancestors(other) for loop in loops)
                if not (is_between or is_outside):
                    return False
        return True

    def _assigned_at(self, target: ast.AST) -> tuple[int, int]:
        statement = self.around(target, ast.stmt | ast.NamedExpr)
        is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.NamedExpr)
        return _end(statement if is_assignment else target)

    def _always_precedes(self, target: ast.Name, use: ast.Name) -> bool:
        """Whether every path to the use gives the variable a new value at the target."""
        statement, around = self.around(target, ast.stmt), set(self.ancestors(use))
        if isinstance(statement, ast.For):
            return not around.isdisjoint(statement.body)
        if not isinstance(statement, ast.Assign):
            return False
        for _, block in ast.iter_fields(self.parents[statement]):
            if isinstance(block, list) and statement in block:
                return not around.isdisjoint(block[block.index(statement) + 1 :])
        return False


def source_of(filename: str, variables: dict[str, Any]) -> SourceFile | None:
    """None for code that has no file, such as that of `python -c`."""
    return _parsed(filename, "".join(linecache.getlines(filename, variables)))


@functools.lru_cache(maxsize=32)
def _parsed(filename: str, text: str) -> SourceFile | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them already
            return SourceFile(filename, ast.parse(text)) if text else None
    except (SyntaxError, ValueError, RecursionError):  # the file has changed since
        return None
