"""Whether the running program insists on a package that it is looking for.

    if not is_flash_attn_2_available():  # it does: the answer "no" leads straight to an error
        raise ValueError("Install flash-attn")

The answer is followed through `not`, `and`, `or`, `is None`, a `return`, and a variable that the
next statement tests. Where it goes anywhere else, the program is taken to have a fallback.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from types import CodeType
from typing import Any, Literal

from inspector.emulation.packages.fallbacks import (
    callers,
    ends_program,
    has_fallback,
    statements_around,
)

_UNKNOWN: Any = ...  # in place of None, False or True
# Other checks for the same kernels, which fail wherever this one does.
_ALTERNATIVE = re.compile(r"flash|(?:\b|_)fa\d", re.IGNORECASE)


def insists(answer: Literal[False] | None) -> bool:
    """Whether the program would end if the call that it is making returned this."""
    value: Any = answer
    for frame in callers():
        ends, value = _outcome(frame.f_code, frame.f_lasti, value)
        if ends or value is _UNKNOWN:
            return ends and not has_fallback()
    return False


@functools.lru_cache(maxsize=256)
def _outcome(code: CodeType, offset: int, value: Any) -> tuple[bool, Any]:
    """Whether a call's value makes its caller raise, and otherwise what that returns."""
    line, end_line, _, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    if not (path := statements_around(code.co_filename, line or 0)) or _is_caught(path):
        return False, _UNKNOWN
    running = path[-1]
    calls = [
        node
        for node in ast.walk(running)
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (end_line, end)
    ]
    known: dict[object, Any] = dict.fromkeys(calls, value)
    if isinstance(running, ast.Return) and running.value:
        return False, _evaluate(running.value, known)
    if isinstance(running, ast.Assign) and isinstance(target := running.targets[0], ast.Name):
        return _raises(_following(path), {target.id: _evaluate(running.value, known)}), _UNKNOWN
    return _raises(running, known), _UNKNOWN


def _is_caught(path: list[ast.AST]) -> bool:
    return any(
        not any(map(ends_program, handler.body))
        for outer, inner in itertools.pairwise(path)
        if isinstance(outer, ast.Try) and inner in outer.body
        for handler in outer.handlers
    )


def _following(path: list[ast.AST]) -> ast.AST | None:
    """The statement that runs after the innermost one, also if that is the last of an `if`."""
    for inner, outer in itertools.pairwise(reversed(path)):
        for block in (getattr(outer, name, []) for name in ("body", "orelse")):
            if inner in block[:-1]:
                return block[block.index(inner) + 1]
        if not isinstance(outer, ast.If):
            break
    return None


def _raises(statement: ast.AST | None, known: dict[object, Any]) -> bool:
    if not isinstance(statement, ast.Assert | ast.If):
        return False
    if (value := _evaluate(statement.test, known)) is _UNKNOWN:
        return False
    if isinstance(statement, ast.Assert):
        return not value
    return any(map(ends_program, statement.body if value else statement.orelse))


def _evaluate(node: ast.expr, known: dict[object, Any]) -> Any:
    """`known` has the value of the running call, or of a variable by its name."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return _UNKNOWN if (value := _evaluate(operand, known)) is _UNKNOWN else not value
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
            if (value := _evaluate(left, known)) is _UNKNOWN:
                return _UNKNOWN
            return (value is None) == isinstance(operator, ast.Is)
        case ast.BoolOp():
            return _evaluate_operands(node, known)
        case ast.Name(name):
            return known.get(name, _UNKNOWN)
    return known.get(node, _UNKNOWN)


def _evaluate_operands(node: ast.BoolOp, known: dict[object, Any]) -> Any:
    # Those before the running call have already let it be reached.
    reached = [any(each in known for each in ast.walk(operand)) for operand in node.values]
    operands = node.values[reached.index(True) if any(reached) else 0 :]
    values = [_evaluate(each, known) for each in operands]
    deciding = isinstance(node.op, ast.Or)
    if any(value is not _UNKNOWN and bool(value) == deciding for value in values):
        return deciding
    unknown = [each for each, value in zip(operands, values, strict=True) if value is _UNKNOWN]
    if len(unknown) < len(operands) and all(_fails_too(each, deciding) for each in unknown):
        return not deciding
    return _UNKNOWN


def _fails_too(operand: ast.expr, is_in_or: bool) -> bool:
    """Whether it is `other_check()` in an `or`, or `not other_check()` in an `and`."""
    if not is_in_or:
        if not (isinstance(operand, ast.UnaryOp) and isinstance(operand.op, ast.Not)):
            return False
        operand = operand.operand
    return isinstance(operand, ast.Call) and bool(_ALTERNATIVE.search(ast.unparse(operand)))
