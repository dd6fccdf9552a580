"""The totals of a run that was read from a snapshot. It covers a history, and not a block."""

from __future__ import annotations

from inspector.present.screen import text
from inspector.present.screen.peak import place_text
from inspector.results.provenance import device_text
from inspector.results.schema import RunDocument
from inspector.results.sizes import format_size
from inspector.results.trace import Trace


def snapshot_totals(document: RunDocument, trace: Trace) -> text.Figures:
    device = device_text(document["environment"])
    heading = f"{document['model']} on {device}: {len(trace.storages):,} blocks"
    total = format_size(sum(document["at_peak"].values()))
    if not trace.events:
        return text.Figures(heading, [("total", total, "alive when the snapshot was taken")])
    place = place_text(trace.event_rows[trace.peak])
    rows = [
        ("resident", format_size(document["resident_bytes"]), "alive where the history begins"),
        (
            "peak",
            format_size(document["peak_bytes"]),
            "the most bytes allocated since that were alive at once",
        ),
        ("total", total, f"in {place}" if trace.peak else "where the history begins"),
    ]
    if (reserved := document.get("reserved_bytes")) is not None:
        rows.append(("reserved", format_size(reserved), "at most, with the cached blocks"))
    return text.Figures(heading, rows)


def snapshot_gap(document: RunDocument) -> text.Figures:
    gap = document["gap"]
    rows = [("tensors", format_size(gap["tensor_bytes"]), "all blocks in use")]
    if (reserve := gap["reserve_bytes"]) is not None:
        rows.append(("reserve", format_size(reserve), "freed, and cached by torch's allocator"))
    return text.Figures("When the snapshot was taken", rows)
