"""The text of the statements that make a step's calls.

A result stores it, because the files may have changed by the time of a report, or be elsewhere.
"""

from __future__ import annotations

import ast
import functools
import linecache
import textwrap
import warnings
from collections.abc import Iterable, Iterator

from inspector.torch_compat.source_lines import file_of

_MAX_LINES, _LONGEST_LINE = 12, 300
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)


def texts_at(sources: Iterable[str | None]) -> dict[str, str]:
    """The statement at each source that `current_line` has named, if it can be read."""
    texts = {source: _text_at(source) for source in dict.fromkeys(sources) if source}
    return {source: text for source, text in texts.items() if text}


def _text_at(source: str) -> str:
    name, _, digits = source.rpartition(":")
    if not digits.isdecimal():
        return ""
    linecache.checkcache(filename := file_of(name))
    lines, number = linecache.getlines(filename), int(digits)
    if not 1 <= number <= len(lines):
        return ""
    start, stop = _statements("".join(lines)).get(number, (number, number))
    first = start if number - start < _MAX_LINES else number
    last = min(stop, first + _MAX_LINES - 1)
    shown = textwrap.dedent("".join(lines[first - 1 : last])).splitlines()
    cut = [line[:_LONGEST_LINE] + "..." if len(line) > _LONGEST_LINE else line for line in shown]
    before, after = ["..."] if first > start else [], ["..."] if last < stop else []
    return "\n".join(before + cut + after).rstrip()


@functools.lru_cache(maxsize=128)
def _statements(code: str) -> dict[int, tuple[int, int]]:
    """For each line of a statement that has several: the statement's first and last."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):  # a notebook's magic, or an edited file
        return {}
    spans = (span for span in _spans(tree) if span[1] > span[0])
    return {line: (start, stop) for start, stop in spans for line in range(start, stop + 1)}


def _spans(parent: ast.AST) -> Iterator[tuple[int, int]]:
    """The lines of each statement. Of one with a body, such as `if`, only the header's."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, _BLOCKS):
            continue
        parts = list(ast.iter_child_nodes(node))
        header = [part for part in parts if not isinstance(part, _BLOCKS)]
        if isinstance(node, ast.stmt):
            inner = [node] if header == parts else [n for part in header for n in ast.walk(part)]
            yield node.lineno, max((getattr(n, "end_lineno", 0) for n in inner), default=0)
        yield from _spans(node)
