"""An audit's findings on one screen."""

from __future__ import annotations

import collections
import textwrap
from typing import Any

import pandas as pd

from inspector.screen import text
from inspector.sizes import format_size

_MOST_FINDINGS = 12
_INDENT = " " * 13


def audit_text(findings: pd.DataFrame, width: int) -> str:
    groups = collections.defaultdict(list)
    for row in findings.to_dict("records"):
        groups[row["kind"], row["op"], text.pattern(row["module"]), row["source"]].append(row)
    ranked = sorted(groups.values(), key=lambda group: -sum(row["bytes"] for row in group))
    parts: text.Parts = [
        _heading(findings),
        *(_finding(group, width) for group in ranked[:_MOST_FINDINGS]),
    ]
    if rest := [row["bytes"] for group in ranked[_MOST_FINDINGS:] for row in group]:
        parts.append(f"{format_size(sum(rest)):>11}  in {len(rest):,} more, which --out lists")
    parts.append(text.messages("NOT CHECKED", findings.attrs["unchecked"], "attrs['unchecked']"))
    parts.append(text.messages("Note", findings.attrs["notices"], "attrs['notices']"))
    return text.render(parts, width)


def _heading(findings: pd.DataFrame) -> str:
    held, wasted = findings.attrs["held_bytes"], int(findings["bytes"].sum())
    if not wasted:
        return f"No findings in the {format_size(held)} that the step holds."
    kinds = findings.groupby("kind")["bytes"].sum().sort_values(ascending=False)
    listed = ", ".join(f"{kind} {format_size(size)}" for kind, size in kinds.items())
    return (
        f"{format_size(wasted)} of the {format_size(held)} that the step holds "
        f"({wasted / held:.1%}) could be freed: {listed}."
    )


def _finding(group: list[dict[Any, Any]], width: int) -> str:
    first = group[0]
    size = format_size(sum(row["bytes"] for row in group))
    call = text.counted(len(group), text.op_text(first["op"]))
    module = f" in {text.folded([row['module'] for row in group])}" if first["module"] else ""
    place = f"{size:>11}  {first['kind']}: {call}{module} ({text.line_text(first['source'])})"
    lines = textwrap.wrap(place, width, subsequent_indent=_INDENT)
    lines += textwrap.wrap(
        first["advice"], width, initial_indent=_INDENT, subsequent_indent=_INDENT
    )
    return "\n".join(lines)
