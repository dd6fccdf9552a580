"""Finding the same module, and the same tensor, in two versions of a model.

Node names and line numbers move with every edit, so a line only chooses among candidates.
"""

from __future__ import annotations

import collections
import difflib
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from inspector.analysis.comparing.sides import Module
from inspector.results.names import line_text
from inspector.results.schema import SavedRow

Pair = tuple[SavedRow | None, SavedRow | None]

_LONGEST_ALIGNMENT = 500  # it takes quadratic time, and then some
_Key = Callable[[SavedRow], Hashable]
_LIKENESSES: list[_Key] = [
    lambda row: (row["bytes"], row["shape"], row["dtype"], line_text(row["source"])),
    lambda row: (row["bytes"], row["shape"], row["dtype"]),
    lambda row: row["shape"],
    # Compiled code saves other views of the same tensors.
    lambda row: (row["bytes"], row["dtype"], line_text(row["source"])),
    lambda row: (line_text(row["source"]), row["dtype"], len(row["shape"] or ())),
    lambda row: len(row["shape"] or ()),
]
# Beside a snapshot, which has no shapes and may have no ops.
_LIKENESSES_BY_LINE: list[_Key] = [
    lambda row: (row["bytes"], line_text(row["source"])),
    lambda row: line_text(row["source"]),
    lambda row: row["bytes"],
]
_NEW_HOMES: list[_Key] = [
    lambda row: line_text(row["source"]),
    lambda row: (row["module"] or "").rpartition(".")[2],
]


def match_modules(before: list[Module], after: list[Module]) -> dict[str, str]:
    """Map each earlier module's name to its later one, which an inserted layer renumbers."""
    old_children, new_children = _children(before), _children(after)
    matches, waiting = {"": ""}, [""]
    while waiting:
        parent = waiting.pop()
        old, new = old_children[parent], new_children[matches[parent]]
        found = [(old[part], new[part]) for part in old if part in new and not part.isdecimal()]
        found += _aligned(_numbered(old), _numbered(new))
        matches.update((was.name, now.name) for was, now in found)
        waiting += (was.name for was, _ in found)
    return matches


def _children(modules: list[Module]) -> dict[str, dict[str, Module]]:
    children: dict[str, dict[str, Module]] = collections.defaultdict(dict)
    for module in modules:
        if module.name:
            parent, _, part = module.name.rpartition(".")
            children[parent][part] = module
    return children


def _numbered(children: Mapping[str, Module]) -> list[Module]:
    return [module for part, module in children.items() if part.isdecimal()]


def _aligned(old: list[Module], new: list[Module]) -> list[tuple[Module, Module]]:
    """Pair two lists' layers: equal ends first, then the best alignment, or by position."""
    start = _equal_run(old, new)
    end = _equal_run(old[start:][::-1], new[start:][::-1])
    middles = old[start : len(old) - end], new[start : len(new) - end]
    candidates = [list(zip(*middles, strict=False))]
    if max(map(len, middles)) <= _LONGEST_ALIGNMENT:
        candidates += (_aligned_by(field, *middles) for field in ("look", "type"))
    best = max(
        candidates, key=lambda ps: sum((a.type == b.type) + (a.look == b.look) for a, b in ps)
    )
    ends = zip(
        old[:start] + old[len(old) - end :], new[:start] + new[len(new) - end :], strict=True
    )
    return [*ends, *best]


def _equal_run(old: list[Module], new: list[Module]) -> int:
    unequal = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a.look != b.look)
    return next(unequal, min(len(old), len(new)))


def _aligned_by(field: str, old: list[Module], new: list[Module]) -> list[tuple[Module, Module]]:
    old_keys, new_keys = ([getattr(module, field) for module in side] for side in (old, new))
    pairs: list[tuple[Module, Module]] = []
    matcher = difflib.SequenceMatcher(None, old_keys, new_keys, autojunk=False)
    for _, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        pairs += zip(old[old_start:old_stop], new[new_start:new_stop], strict=False)
    return pairs


def match_tensors(
    before: Sequence[SavedRow],
    after: Sequence[SavedRow],
    modules: Mapping[str, str],
    by_line: bool = False,
) -> list[Pair]:
    """Pair the tensors that the same operation makes in the same module, equal ones first.

    What is then left in modules without a match, which were perhaps renamed or wrapped, pairs up
    by its line or by the end of its module's name.
    """
    old, new = dict(enumerate(before)), dict(enumerate(after))
    partners: dict[int, SavedRow] = {}

    def kind(row: SavedRow) -> Hashable:
        return None if by_line else (row["op"], bool(row["saved_by"]))

    def pair_up(old_home: _Key, new_home: _Key, likeness: _Key) -> None:
        """Pair the tensors whose home and likeness agree. A home of None matches nothing."""
        waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        for index, row in old.items():
            if (home := old_home(row)) is not None:
                waiting[home, kind(row), likeness(row)].append(index)
        for index, row in list(new.items()):
            if alike := waiting[new_home(row), kind(row), likeness(row)]:
                partners[index] = old.pop(alike.popleft())
                del new[index]

    def unless_in(matched: Iterable[str], home: _Key) -> _Key:
        names = set(matched) - {""}
        return lambda row: None if row["module"] in names else home(row)

    likenesses = _LIKENESSES_BY_LINE if by_line else _LIKENESSES
    for likeness in likenesses:
        pair_up(lambda row: modules.get(row["module"] or ""), lambda row: row["module"], likeness)
    for home, likeness in itertools.product(_NEW_HOMES, likenesses):
        pair_up(unless_in(modules, home), unless_in(modules.values(), home), likeness)
    kept: list[Pair] = [(partners.get(index), row) for index, row in enumerate(after)]
    return [*kept, *((row, None) for row in old.values())]
