"""What a script's text says about its ranks: which of them it singles out, and until when.

This only chooses what to play. It errs towards playing more, which costs time and no accuracy.
"""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_MAX_FILES, _MAX_FILE_BYTES = 300, 2**20
_RANK = re.compile(r"(?i)(^|_)(rank|process_index|procid|localid)$")
_MAIN = re.compile(r"(?i)main_process|master|process_zero|global_zero|is_main|rank_?(0|zero)")
_COUNT = re.compile(r"(?i)world|num_(processes|gpus|replicas)|n_?gpus?|nprocs|ranks|device_count")
_LAST = re.compile(r"(?i)last_(rank|process)")


class Differences(NamedTuple):
    ranks: frozenset[int]  # those above 1 that the code tests for
    may_come_late: bool  # a rank could differ after its first steps


def differences_in(words: Sequence[str], ranks: int) -> Differences:
    """Read the Python files that a command names, and the user's modules that they import."""
    nodes = [node for tree in _trees(words) for node in ast.walk(tree)]
    tests = [each for each in nodes if isinstance(each, ast.Compare) and _has_rank(each)]
    numbers = {n for test in tests for n in map(_integer, ast.walk(test)) if n is not None}
    if any(_LAST.search(_name(n)) or (tests and _is_last(n)) for n in nodes):
        numbers.add(ranks - 1)
    if any(map(_orders_ranks, tests)):
        numbers.add(ranks - 1)
    singled_out = frozenset(number for number in numbers if 1 < number < ranks)
    sets_device = any(_name(each) == "set_device" for each in nodes)
    may_come_late = (
        ranks - 1 in numbers - {0}
        or not all(map(_is_for_rank_0, tests))
        or any(_gives_others_work(each) or _may_stray(each, sets_device) for each in nodes)
    )
    return Differences(singled_out, may_come_late)


def leading_imports(script: Path) -> list[str]:
    """The modules that a script imports before it does anything else."""
    tree, names = _parsed(script), []
    for statement in tree.body[bool(ast.get_docstring(tree)) :] if tree else ():
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names += [f"{statement.module}.{alias.name}" for alias in statement.names]
        else:
            break
    return names


def _trees(words: Sequence[str]) -> Iterator[ast.Module]:
    paths = [Path(word) for word in words if word.endswith(".py")]
    roots = [Path(), Path("src"), *(path.parent for path in paths)]
    if "-m" in words[:-1]:
        module = words[words.index("-m") + 1]
        paths += [path for name in (module, f"{module}.__main__") for path in _files(name, roots)]
    seen = set(paths)
    for count, path in enumerate(paths):  # it grows
        if count < _MAX_FILES and (tree := _parsed(path)):
            yield tree
            found = [
                each for each in dict.fromkeys(_imported(tree, path, roots)) if each not in seen
            ]
            seen.update(found)
            paths += found


def _parsed(path: Path) -> ast.Module | None:
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        if path.stat().st_size <= _MAX_FILE_BYTES:
            with warnings.catch_warnings(action="ignore"):  # Python will give them
                return ast.parse(path.read_bytes())
    return None


def _imported(tree: ast.Module, path: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (file for alias in node.names for file in _files(alias.name, roots))
        elif isinstance(node, ast.ImportFrom):
            places = list(path.parents)[node.level - 1 : node.level] if node.level else roots
            for name in ("", *(alias.name for alias in node.names)):
                yield from _files(f"{node.module or ''}.{name}".strip("."), places)


def _files(module: str, roots: list[Path]) -> Iterator[Path]:
    for base in (root.joinpath(*module.split(".")) for root in roots):
        yield from filter(Path.is_file, [Path(f"{base}.py"), base / "__init__.py"])


def _name(node: ast.AST) -> str:
    """A variable's or an attribute's name, or a string such as a key of `os.environ`."""
    text = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return text if isinstance(text, str) and text.isidentifier() else ""


def _integer(node: ast.AST) -> int | None:
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def _has_rank(node: ast.AST) -> bool:
    return any(_RANK.search(_name(each)) for each in ast.walk(node))


def _is_last(node: ast.AST) -> bool:
    """As in `world_size - 1`, or `rank + 1 == world_size`."""
    if isinstance(node, ast.Compare):
        return _has_rank(node) and any(_COUNT.search(_name(each)) for each in ast.walk(node))
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)):
        return False
    is_count = any(_COUNT.search(_name(each)) for each in ast.walk(node.left))
    return is_count and _integer(node.right) == 1 and not isinstance(node.left, ast.BinOp)


def _orders_ranks(test: ast.Compare) -> bool:
    """As in `step <= rank`, by which a causal ring gives its last rank the most to do."""
    is_order = isinstance(test.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    return is_order and all(_name(each) for each in (test.left, *test.comparators))


def _is_for_rank_0(test: ast.Compare) -> bool:
    """As in `rank == 0` and `rank in (-1, 0)`. A rank of -1 or None is a job's only one."""
    value = ast.unparse(test.comparators[0])
    if isinstance(test.left, ast.BinOp):
        return False
    if value in ("-1", "None") or isinstance(test.left, ast.Constant):
        return _integer(test.left) in (None, 0)
    is_zero = {*re.findall(r"-?\w+", value)} <= {"0", "-1"}
    return is_zero and isinstance(test.ops[0], ast.Eq | ast.In | ast.LtE)


def _gives_others_work(node: ast.AST) -> bool:
    """As in `if rank == 0: ... else: ...`, `if rank:` and `if not is_main_process`."""
    if not isinstance(node, ast.If):
        return False
    parts = list(ast.walk(node.test))
    if not (_has_rank(node.test) or any(_MAIN.search(_name(each)) for each in parts)):
        return False
    is_negated = any(isinstance(each, ast.Not) for each in parts)
    return bool(node.orelse or is_negated or _RANK.search(_name(node.test)))


def _may_stray(node: ast.AST, sets_device: bool) -> bool:
    """Whether it could put a tensor on another rank's GPU."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return bool(re.fullmatch(r"cuda:\d+", node.value))
    if not isinstance(node, ast.Call):
        return False
    values = [*node.args, *(each.value for each in node.keywords)]
    if _name(node.func) == "load" and _name(getattr(node.func, "value", node)) == "torch":
        return not any(_name(each) == "cpu" for value in values for each in ast.walk(value))
    if _name(node.func) in ("cuda", "to") and node.args and _integer(node.args[0]) is not None:
        return True
    is_current = (_name(node.func) == "cuda" and not values) or "cuda" in map(_name, values)
    return is_current and not sets_device
