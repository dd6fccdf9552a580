"""The rows of a comparison's tables."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import NamedTuple

from inspector.analysis.comparing.matching import Pair, match_modules, match_tensors
from inspector.analysis.comparing.peaks import peak_changes
from inspector.analysis.comparing.sides import Module, Side
from inspector.results.provenance import is_from_snapshot
from inspector.results.schema import (
    Change,
    ModuleChangeRow,
    PeakChangeRow,
    SavedChangeRow,
    TotalChangeRow,
)


class Changes(NamedTuple):
    totals: list[TotalChangeRow]
    modules: list[ModuleChangeRow]
    saved: list[SavedChangeRow]
    at_peak: list[PeakChangeRow]


def changes_between(before: Side, after: Side) -> Changes:
    by_line = any(is_from_snapshot(side.document["environment"]) for side in (before, after))
    if by_line:
        before, after = before.without_modules(), after.without_modules()
    if before.wrapped != after.wrapped:
        before, after = before.unwrapped(), after.unwrapped()
    names = match_modules(before.modules, after.modules)
    pairs = match_tensors(before.held, after.held, names, by_line)
    return Changes(
        [
            _total_row("held_bytes", *(sum(r["bytes"] for r in s.held) for s in (before, after))),
            *(
                _total_row(figure, before.document[figure], after.document[figure])
                for figure in ("peak_bytes", "resident_bytes")
            ),
        ],
        sorted(
            _module_rows(before, after, names, pairs),
            key=lambda row: -abs(row["change_bytes"] or 0),
        ),
        sorted((_saved_row(pair, names) for pair in pairs), key=lambda r: -abs(r["change_bytes"])),
        peak_changes(before, after, names, by_line),
    )


def _total_row(figure: str, before: int, after: int) -> TotalChangeRow:
    return TotalChangeRow(
        figure=figure,
        before_bytes=before,
        after_bytes=after,
        change_bytes=after - before,
        change_percent=100 * (after - before) / before if before else None,
    )


def _status(before: int | None, after: int | None) -> Change:
    if before is None or after is None:
        return "added" if before is None else "removed"
    return "same" if before == after else "grew" if after > before else "shrank"


def _module_rows(
    before: Side, after: Side, names: Mapping[str, str], tensors: list[Pair]
) -> list[ModuleChangeRow]:
    of_removed, of_later = _own_changes(tensors, names)
    earlier = {names[module.name]: module for module in before.modules if module.name in names}
    pairs: list[tuple[Module | None, Module | None]] = [
        *((earlier.get(module.name), module) for module in after.modules),
        *((module, None) for module in before.modules if module.name not in names),
    ]
    rows = []
    for old, new in pairs:
        latest = new or old
        assert latest
        was, now = (row.held if row else None for row in (old, new))
        is_known = all(row.held is not None for row in (old, new) if row)
        rows.append(
            ModuleChangeRow(
                module=latest.name,
                type=latest.type,
                status=_status(was, now) if is_known else None,
                before_bytes=was,
                after_bytes=now,
                change_bytes=(now or 0) - (was or 0) if is_known else None,
                own_change_bytes=(of_later if new else of_removed)[latest.name],
                before_module=old.name if old else None,
            )
        )
    return rows


def _own_changes(
    pairs: list[Pair], names: Mapping[str, str]
) -> tuple[collections.Counter[str | None], collections.Counter[str | None]]:
    """Each removed and each later module's own change. A tensor that only moved is none."""
    removed: collections.Counter[str | None] = collections.Counter()
    later: collections.Counter[str | None] = collections.Counter()
    for old, new in pairs:
        if new:
            later[new["module"]] += new["bytes"] - (old["bytes"] if old else 0)
        elif old and old["module"] in names:
            later[names[old["module"] or ""]] -= old["bytes"]
        elif old:
            removed[old["module"]] -= old["bytes"]
    return removed, later


def _saved_row(pair: Pair, names: Mapping[str, str]) -> SavedChangeRow:
    old, new = pair
    latest = new or old
    assert latest
    module = latest["module"] or ""
    was, now = (row["bytes"] if row else None for row in pair)
    return SavedChangeRow(
        module=module if new else names.get(module, module),
        op=latest["op"] or "",
        source=latest["source"] or "",
        status=_status(was, now),
        before_bytes=was,
        after_bytes=now,
        change_bytes=(now or 0) - (was or 0),
        before_node=old["node"] if old else None,
        after_node=new["node"] if new else None,
        before_shape=old["shape"] if old else None,
        after_shape=new["shape"] if new else None,
        before_dtype=old["dtype"] if old else None,
        after_dtype=new["dtype"] if new else None,
        is_saved=bool(latest["saved_by"]),
    )
