"""A profile on one screen."""

from __future__ import annotations

import collections
import io
import re
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inspector.schema import Document, ModuleRow, SavedRow
from inspector.sizes import format_size

_ROWS = 8
_MOST_MESSAGES = 3
_NARROW = 100  # below this width the columns that say least are left out
_OPTIONAL_COLUMNS = ("share", "tensor", "type")
_SIZE_COLUMNS = ("total", "held", "share", "checkpointing frees")

_Cells = dict[str, str]


def summary_text(document: Document, width: int) -> str:
    held = document["held_bytes"]
    activations = [row for row in document["saved"] if row["kind"] == "activation"]
    tables = {
        "Largest saved tensors": _saved_cells(activations, held),
        "Modules, children included": _module_cells(document["modules"], held),
    }
    parts = [
        Text(_totals(document)),
        *(_table(title, rows, width) for title, rows in tables.items() if rows),
        *map(Text, _messages(document)),
    ]
    output = io.StringIO()
    console = Console(file=output, width=width, color_system=None, force_jupyter=False)
    for part in parts:
        console.print(part)
        console.print()
    return "\n".join(line.rstrip() for line in output.getvalue().rstrip().splitlines())


def _totals(document: Document) -> str:
    held, peak = document["held_bytes"], document["peak_bytes"]
    caveat = " (ESTIMATE, see below)" if document["unmeasured"] else ""
    rows = [
        ("held", format_size(held), f"alive at the end of forward{caveat}"),
        ("peak", format_size(peak), f"highest in forward and backward{caveat}"),
        ("resident", format_size(document["resident_bytes"]), "weights and inputs, on top of both"),
    ]
    for root in document["modules"][:1]:
        forward, backward = root["time_fwd_ms"], root["time_bwd_ms"]
        if forward is not None and backward is not None:
            parts = f"forward {forward:,.1f}, backward {backward:,.1f}"
            rows.append(("time", f"{forward + backward:,.1f} ms", parts))
    lines = [_heading(document), *(f"  {name:<9}{size:>11}  {text}" for name, size, text in rows)]
    if plain := document["verification"]:
        lines.append(
            f"A plain step holds {_compared(plain['held_bytes'], held)} "
            f"and peaks at {_compared(plain['peak_bytes'], peak)}."
        )
    return "\n".join(lines)


def _heading(document: Document) -> str:
    device = document["environment"].get("device")
    if document["environment"].get("weights") == "meta":
        device = f"{device}, weights on meta"
    meter = f"{document['meter']} meter"
    if document["resolution_bytes"] > 1:
        meter += f" (resolution {format_size(document['resolution_bytes'])})"
    return f"{document['model']} on {device}: {len(document['nodes']):,} nodes, {meter}"


def _compared(plain: int, ours: int) -> str:
    difference = f"{format_size(abs(plain - ours))} {'more' if plain > ours else 'less'}"
    return f"{format_size(plain)} ({'the same' if plain == ours else difference})"


def _saved_cells(rows: list[SavedRow], held: int) -> list[_Cells]:
    groups = collections.defaultdict(list)
    for row in rows:
        key = (_pattern(row["module"] or ""), row["op"], row["source"], row["shape"], row["dtype"])
        groups[key].append(row)
    ranked = sorted(groups.values(), key=lambda group: -sum(row["bytes"] for row in group))
    cells = []
    for group in ranked[:_ROWS]:
        first = group[0]
        op = (first["op"] or "").replace("scaled_dot_product_attention", "sdpa")
        cells.append(
            {
                **_size_cells("total", sum(row["bytes"] for row in group), held),
                "made by": _counted(len(group), op),
                "tensor": _tensor_text(first),
                "module": _folded([row["module"] or "" for row in group]),
                "line": re.split(r"[/\\]", first["source"] or "")[-1],
            }
        )
    if rest := [row["bytes"] for group in ranked[_ROWS:] for row in group]:
        cells.append({**_size_cells("total", sum(rest), held), "made by": f"{len(rest):,} others"})
    # Besides the loss, this is what the model's own attributes and caches refer to.
    if (unsaved := held - sum(row["bytes"] for row in rows)) > 1024:
        text = {"made by": "not saved:", "module": "held by the model", "line": "see mem_held"}
        cells.append({**_size_cells("total", unsaved, held), **text})
    return cells


def _module_cells(rows: list[ModuleRow], held: int) -> list[_Cells]:
    groups = collections.defaultdict(list)
    for row in rows:
        # A container that is never called only repeats the total of its children.
        if row["module"] and row["calls"] and row["mem_held"]:
            groups[_pattern(row["module"]), row["type"]].append(row)
    totals = {key: sum(row["mem_held"] or 0 for row in group) for key, group in groups.items()}
    cells = []
    for key in sorted(groups, key=lambda key: -totals[key])[:_ROWS]:
        names = [row["module"] for row in groups[key]]
        freed = [row["mem_freed_by_checkpoint"] for row in groups[key]]
        cells.append(
            {
                **_size_cells("held", totals[key], held),
                "module": _counted(len(names), _folded(names)),
                "type": key[1],
                "checkpointing frees": ""
                if None in freed
                else format_size(sum(filter(None, freed))),
            }
        )
    return cells


def _messages(document: Document) -> list[str]:
    blocks = []
    for label, field, messages in (
        ("NOT MEASURED", "unmeasured", document["unmeasured"]),
        ("Note", "notices", document["notices"]),
    ):
        lines = [f"{label}: {message}" for message in messages[:_MOST_MESSAGES]]
        if (more := len(messages) - _MOST_MESSAGES) > 0:
            lines.append(f"... and {more} more, in the profile's {field!r}.")
        if lines:
            blocks.append("\n".join(lines))
    return blocks


def _table(title: str, rows: list[_Cells], width: int) -> Table:
    table = Table(title=title, title_justify="left", box=None, pad_edge=False, padding=(0, 1))
    headers = [name for name in rows[0] if width >= _NARROW or name not in _OPTIONAL_COLUMNS]
    for name in headers:
        is_size = name in _SIZE_COLUMNS
        table.add_column(
            name, justify="right" if is_size else "left", no_wrap=is_size, overflow="fold"
        )
    for row in rows:
        # As Text, so that a name with brackets is not read as markup.
        table.add_row(*(Text(row.get(name, "")) for name in headers))
    return table


def _size_cells(header: str, size: int, held: int) -> _Cells:
    return {header: format_size(size), "share": f"{size / held:.0%}" if held else ""}


def _tensor_text(row: SavedRow) -> str:
    if row["shape"] is None or row["dtype"] is None:
        return "opaque"
    dtype = row["dtype"].replace("float", "f").replace("int", "i").replace("complex", "c")
    return f"{dtype}[{','.join(map(str, row['shape']))}]"


def _pattern(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _folded(names: Sequence[str]) -> str:
    """One name for several that differ only in their numbers."""
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns) or "(top level)"


def _counted(count: int, text: str) -> str:
    return text if count == 1 else f"{count} × {text}"
