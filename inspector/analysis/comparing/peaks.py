"""What is alive at one trace's peak and not at the other's."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from inspector.analysis.comparing.sides import Side
from inspector.results.names import line_text
from inspector.results.schema import UNSORTED, PeakChangeRow
from inspector.results.trace import owner_of

_Key = tuple[str, str | None, str | None, str]  # category, owner, op and perhaps line


def peak_changes(
    before: Side, after: Side, names: Mapping[str, str], by_line: bool = False
) -> list[PeakChangeRow]:
    """A row per group of tensors at either peak. `by_line` is for snapshots, without owners."""
    if not (before.trace and after.trace):
        return []

    def later_name(in_trace: str) -> str:
        module, dot, weight = (name := before.rename(in_trace)).rpartition(".")
        return names.get(name, names.get(module, module) + dot + weight)

    are_sorted = UNSORTED not in (*before.trace.by_category, *after.trace.by_category)
    old: collections.Counter[_Key] = collections.Counter()
    new: collections.Counter[_Key] = collections.Counter()
    lines: dict[_Key, str | None] = {}
    for trace, sizes, rename in ((before.trace, old, later_name), (after.trace, new, after.rename)):
        for row in trace.tensor_rows(trace.peak):
            owner, line = (None, line_text(row["source"])) if by_line else (owner_of(row), "")
            key: _Key = (row["category"], owner and rename(owner), row["op"], line)
            if not are_sorted and trace.event_rows[row["allocated_at"]]["phase"] == "backward":
                key, row["source"] = (UNSORTED, None, None, ""), None
            sizes[key] += row["bytes"]
            lines[key] = row["source"]
    rows = [
        PeakChangeRow(
            category=key[0],
            module=key[1],
            op=key[2],
            source=source,
            before_bytes=old[key],
            after_bytes=new[key],
            change_bytes=new[key] - old[key],
        )
        for key, source in lines.items()
    ]
    return sorted(rows, key=lambda row: -abs(row["change_bytes"]))
