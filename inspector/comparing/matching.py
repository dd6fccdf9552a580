"""Finding the same module, and the same tensor, in two versions of a model.

Node names and line numbers move with every edit, so neither is relied on.
"""

from __future__ import annotations

import collections
import difflib
from collections.abc import Callable, Hashable, Mapping, Sequence

from inspector.schema import ModuleRow, SavedRow
from inspector.screen.text import line_text

Pair = tuple[SavedRow | None, SavedRow | None]

_LONGEST_ALIGNMENT = 500  # it takes quadratic time, and then some


def match_modules(before: Sequence[ModuleRow], after: Sequence[ModuleRow]) -> dict[str, str]:
    """From an earlier name to the later one. A layer put into a list renumbers those after it."""
    old_children, new_children = _children(before), _children(after)
    matches, waiting = {"": ""}, [""]
    while waiting:
        parent = waiting.pop()
        old, new = old_children[parent], new_children[matches[parent]]
        found = [(old[part], new[part]) for part in old if part in new and not part.isdecimal()]
        found += _aligned(_numbered(old), _numbered(new))
        matches.update((was["module"], now["module"]) for was, now in found)
        waiting += (was["module"] for was, _ in found)
    return matches


def _children(rows: Sequence[ModuleRow]) -> dict[str, dict[str, ModuleRow]]:
    children: dict[str, dict[str, ModuleRow]] = collections.defaultdict(dict)
    for row in rows:
        if row["module"]:
            parent, _, part = row["module"].rpartition(".")
            children[parent][part] = row
    return children


def _numbered(children: Mapping[str, ModuleRow]) -> list[ModuleRow]:
    return [row for part, row in children.items() if part.isdecimal()]


def _aligned(old: list[ModuleRow], new: list[ModuleRow]) -> list[tuple[ModuleRow, ModuleRow]]:
    old_types, new_types = ([row["type"] for row in rows] for rows in (old, new))
    if old_types == new_types or max(len(old), len(new)) > _LONGEST_ALIGNMENT:
        return list(zip(old, new, strict=False))
    pairs: list[tuple[ModuleRow, ModuleRow]] = []
    matcher = difflib.SequenceMatcher(None, old_types, new_types, autojunk=False)
    for _, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        pairs += zip(old[old_start:old_stop], new[new_start:new_stop], strict=False)
    return pairs


def match_tensors(
    before: Sequence[SavedRow], after: Sequence[SavedRow], modules: Mapping[str, str]
) -> list[Pair]:
    """A pair is made by the same operation in the same module. Equal tensors pair up first."""
    likenesses: list[Callable[[SavedRow], Hashable]] = [
        lambda row: (row["bytes"], row["shape"], row["dtype"], line_text(row["source"])),
        lambda row: (row["bytes"], row["shape"], row["dtype"]),
        lambda row: row["shape"],
        lambda row: (line_text(row["source"]), row["dtype"], len(row["shape"] or ())),
        lambda row: len(row["shape"] or ()),
    ]
    old, new = dict(enumerate(before)), dict(enumerate(after))
    partners: dict[int, SavedRow] = {}
    for likeness in likenesses:
        waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        for index, row in old.items():
            module = modules.get(row["module"] or "")
            waiting[module, row["op"], bool(row["saved_by"]), likeness(row)].append(index)
        for index, row in list(new.items()):
            if alike := waiting[row["module"], row["op"], bool(row["saved_by"]), likeness(row)]:
                partners[index] = old.pop(alike.popleft())
                del new[index]
    kept: list[Pair] = [(partners.get(index), row) for index, row in enumerate(after)]
    return [*kept, *((row, None) for row in old.values())]
