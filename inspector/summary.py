"""A profile on one screen."""

from __future__ import annotations

import collections
import io
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inspector.schema import Document, ModuleRow, SavedRow
from inspector.sizes import format_size

_ROWS = 8
_MOST_MESSAGES = 3


def summary_text(document: Document, width: int) -> str:
    console = Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        for part in (_totals(document), *_tables(document), *_messages(document)):
            console.print(Text(part) if isinstance(part, str) else part)
            console.print()
    return "\n".join(line.rstrip() for line in captured.get().rstrip().splitlines())


def _totals(document: Document) -> str:
    nodes, plain = document["nodes"], document["verification"]
    meter = f"{document['meter']} meter"
    if document["resolution_bytes"] > 1:
        meter += f" (resolution {format_size(document['resolution_bytes'])})"
    device = document["environment"].get("device")
    if document["environment"].get("weights") == "meta":
        device = f"{device}, weights on meta"
    lines = [f"{document['model']} on {device}: {len(nodes):,} nodes, {meter}"]
    for label, ours, theirs, meaning in (
        (
            "held",
            document["held_bytes"],
            plain and plain["held_bytes"],
            "alive at the end of forward",
        ),
        (
            "peak",
            document["peak_bytes"],
            plain and plain["peak_bytes"],
            "highest in forward and backward",
        ),
    ):
        line = f"  {label:<9}{format_size(ours):>11}  {meaning}"
        if document["unmeasured"]:
            line += " (ESTIMATE, see below)"
        if isinstance(theirs, int):
            difference = "the same" if ours == theirs else f"{ours - theirs:+,} B here"
            line += f"; plain step: {format_size(theirs)} ({difference})"
        lines.append(line)
    resident = format_size(document["resident_bytes"])
    lines.append(f"  {'resident':<9}{resident:>11}  weights, buffers and inputs, on top of both")
    root = document["modules"][0] if document["modules"] else None
    if root and root["time_fwd_ms"] is not None and root["time_bwd_ms"] is not None:
        forward, backward = root["time_fwd_ms"], root["time_bwd_ms"]
        parts = f"forward {forward:,.1f}, backward {backward:,.1f}"
        lines.append(f"  {'time':<9}{forward + backward:>8,.1f} ms  {parts}")
    return "\n".join(lines)


def _tables(document: Document) -> list[Table]:
    held = document["held_bytes"]
    activations = [row for row in document["saved"] if row["kind"] == "activation"]
    tables = [_saved_table(activations, held), _module_table(document["modules"], held)]
    return [table for table in tables if table.row_count]


def _saved_table(rows: list[SavedRow], held: int) -> Table:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[
            _pattern(row["module"] or ""), row["op"], row["source"], row["shape"], row["dtype"]
        ].append(row)
    ranked = sorted(groups.values(), key=lambda group: -sum(row["bytes"] for row in group))
    table = _new_table(
        "Largest saved tensors", "total", "share", "tensor", "made by", "module", "line"
    )
    for group in ranked[:_ROWS]:
        first, total = group[0], sum(row["bytes"] for row in group)
        shape = "" if first["shape"] is None else f"[{','.join(map(str, first['shape']))}]"
        _add_row(
            table,
            format_size(total),
            _share(total, held),
            _counted(len(group), f"{_short_dtype(first['dtype'])}{shape}"),
            (first["op"] or "").replace("scaled_dot_product_attention", "sdpa"),
            _folded([row["module"] or "" for row in group]),
            re.split(r"[/\\]", first["source"] or "")[-1],
        )
    rest = [row["bytes"] for group in ranked[_ROWS:] for row in group]
    if rest:
        _add_row(table, format_size(sum(rest)), _share(sum(rest), held), f"{len(rest):,} others")
    # Besides the loss, this is what the model's own attributes and caches refer to.
    unsaved = held - sum(row["bytes"] for row in rows)
    if unsaved > 1024:
        _add_row(
            table,
            format_size(unsaved),
            _share(unsaved, held),
            "not saved:",
            "",
            "held by the model itself",
            "see nodes.mem_held",
        )
    return table


def _module_table(rows: list[ModuleRow], held: int) -> Table:
    groups = collections.defaultdict(list)
    for row in rows:
        # A container that is never called only repeats the total of its children.
        if row["module"] and row["calls"] and row["mem_held"]:
            groups[_pattern(row["module"]), row["type"]].append(row)
    totals = {key: sum(row["mem_held"] or 0 for row in group) for key, group in groups.items()}
    table = _new_table(
        "Modules, children included", "held", "share", "module", "type", "checkpointing frees"
    )
    for key in sorted(groups, key=lambda key: -totals[key])[:_ROWS]:
        freed = [row["mem_freed_by_checkpoint"] for row in groups[key]]
        _add_row(
            table,
            format_size(totals[key]),
            _share(totals[key], held),
            _counted(len(groups[key]), _folded([row["module"] for row in groups[key]])),
            key[1],
            "" if None in freed else format_size(sum(size or 0 for size in freed)),
        )
    return table


def _messages(document: Document) -> list[str]:
    blocks = []
    for label, field, messages in (
        ("NOT MEASURED", "unmeasured", document["unmeasured"]),
        ("Note", "notices", document["notices"]),
    ):
        lines = [f"{label}: {message}" for message in messages[:_MOST_MESSAGES]]
        if len(messages) > _MOST_MESSAGES:
            lines.append(
                f"... and {len(messages) - _MOST_MESSAGES} more, in the profile's {field!r}."
            )
        if lines:
            blocks.append("\n".join(lines))
    return blocks


def _new_table(title: str, *headers: str) -> Table:
    table = Table(title=title, title_justify="left", box=None, pad_edge=False, padding=(0, 1))
    for index, header in enumerate(headers):
        is_size = index < 2 or header == "checkpointing frees"
        table.add_column(
            header, justify="right" if is_size else "left", no_wrap=index < 2, overflow="fold"
        )
    return table


def _add_row(table: Table, *cells: str) -> None:
    table.add_row(*map(Text, cells))  # as Text, so that a name with brackets is not markup


def _pattern(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _folded(names: Sequence[str]) -> str:
    """One name for several that differ only in their numbers."""
    columns: Iterable[tuple[str, ...]] = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns) or "(top level)"


def _counted(count: int, text: str) -> str:
    return text if count == 1 else f"{count} × {text}"


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else ""


def _short_dtype(dtype: str | None) -> str:
    return (dtype or "opaque").replace("float", "f").replace("int", "i").replace("complex", "c")
