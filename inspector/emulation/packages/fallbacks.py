"""Whether the running program would go on if a package that it asks for were missing.

    try:
        from flash_attn import flash_attn_func  # it would: this only looks for the package
    except ImportError:
        flash_attn_func = None

A handler that raises or exits is no fallback. Nor is an `except Exception` around a whole program.
"""

from __future__ import annotations

import ast
import builtins
import dis
import functools
import itertools
import linecache
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"Exception", "BaseException"}
_EXITS = {"exit", "_exit", "quit"}
_BUILT_IN = set(vars(builtins))
_IMPORTERS = {"import_module", "__import__", "find_spec"}  # the last imports a parent package
# It goes on only to list all the packages that a model's own code lacks, and then raises.
_COLLECTING = ("transformers.dynamic_module_utils", "check_imports")


def callers() -> Iterator[FrameType]:
    """The frames that led here, innermost first, without ours and the import system's."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if _module_of(frame).partition(".")[0] not in ("inspector", "importlib"):
            yield frame
        frame = frame.f_back


def has_fallback() -> bool:
    """Whether the program would survive an ImportError raised here."""
    return any(_survives(frame, is_innermost=not depth) for depth, frame in enumerate(callers()))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _survives(frame: FrameType, *, is_innermost: bool) -> bool:
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    if not any(entry.start <= frame.f_lasti < entry.end for entry in entries):
        return False
    if (_module_of(frame), frame.f_code.co_name) == _COLLECTING:
        return False
    if not (
        path := statements_around(frame.f_code.co_filename, frame.f_lineno)
    ):  # no source, as under `python -c`
        return is_innermost
    running = path[-1]
    for outer, inner in reversed(list(itertools.pairwise(path))):
        if isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef):
            break
        if isinstance(outer, ast.With) and _suppresses(outer, running):
            return True
        if isinstance(outer, ast.Try) and inner in outer.body:
            handler = next(filter(_catches, outer.handlers), None)
            if handler and _is_fallback(handler, running):
                return True
    return False


def statements_around(filename: str, line: int) -> list[ast.AST]:
    """The module and the statements that enclose a line, outermost first, if it has a source."""
    tree = _parsed("".join(linecache.getlines(filename)))
    statements = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt | ast.ExceptHandler)
        and node.lineno <= line <= (node.end_lineno or node.lineno)
    ]
    return [tree, *statements] if statements else []


@functools.lru_cache(maxsize=2)
def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them already
            return ast.parse(source)
    except SyntaxError:
        return ast.parse("")


def _catches(handler: ast.ExceptHandler) -> bool:
    return not handler.type or bool(_names(handler.type) & (_IMPORT_ERRORS | _ANY_ERROR))


def _is_fallback(handler: ast.ExceptHandler, running: ast.AST) -> bool:
    if any(map(ends_program, handler.body)):
        return False
    if _is_import(running) or (handler.type and _names(handler.type) & _IMPORT_ERRORS):
        return True
    # Any error is caught, so it counts only if the handler makes the same call in another way.
    return bool(_attempted(running) & _attempted(handler))


def _suppresses(block: ast.With, running: ast.AST) -> bool:
    errors = _IMPORT_ERRORS | _ANY_ERROR if _is_import(running) else _IMPORT_ERRORS
    return any("suppress" in names and names & errors for names in map(_names, block.items))


def ends_program(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant) and not statement.test.value
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return bool(_names(statement.value.func) & _EXITS)
    return isinstance(statement, ast.Raise)


def _is_import(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom) or bool(
        _names(statement) & _IMPORTERS
    )


def _attempted(tree: ast.AST) -> set[str]:
    """The functions whose results some code assigns or returns."""
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.Return))
    calls = (node for value in values if value for node in ast.walk(value))
    return {ast.unparse(node.func) for node in calls if isinstance(node, ast.Call)} - _BUILT_IN


def _names(tree: ast.AST) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(tree)}
