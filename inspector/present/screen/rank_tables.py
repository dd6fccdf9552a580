"""The tables of a job's ranks and devices."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from inspector.present.screen import text
from inspector.present.screen.text import Cells, Numeric
from inspector.results.rank_tables import device_rows, has_stages, runs_of, worst_rank
from inspector.results.schema import RankRow, RunDocument
from inspector.results.sizes import format_size

_MAX_CATEGORIES = 4
_ENDINGS = {"out_of_memory": "OUT OF MEMORY", "raised": "failed", "interrupted": "interrupted"}


def spread_tables(document: RunDocument) -> text.Tables:
    tables = {}
    if has_stages(document):
        shown = document["environment"].get("rank")
        tables[f"Stages: rank {shown} is shown here"] = _stage_cells(document["ranks"])
    elif rows := document["ranks"]:
        worst, shown = worst_rank(rows), document["environment"].get("rank")
        where = "is shown here" if worst == shown else "has a file of its own"
        title = f"Ranks: the worst is {worst}, which {where}"
        if document["environment"].get("played"):
            title = f"Ranks that were played: {shown} is shown here"
        tables[title] = _rank_cells(rows)
    if document["other_devices"]:
        tables["Devices, each at its own peak"] = [
            {
                "device": row["device"],
                Numeric("peak"): format_size(row["peak_bytes"]),
                Numeric("reserved"): _size(row["reserved_bytes"]),
                "of which": _categories(row["at_peak"], ""),
            }
            for row in device_rows(document)
        ]
    return tables


def _stage_cells(rows: list[RankRow]) -> list[Cells]:
    """A line for each rank, in the pipeline's order."""
    has_failure = any(row["ending"] in _ENDINGS for row in rows)
    cells = []
    for row in sorted(rows, key=lambda row: (row["stage"] is None, row["stage"], row["rank"])):
        line = {
            Numeric("stage"): "" if row["stage"] is None else str(row["stage"]),
            Numeric("rank"): str(row["rank"]),
            Numeric("peak"): format_size(row["peak_bytes"]),
        }
        if row["reserved_bytes"] is not None:
            line[Numeric("reserved")] = format_size(row["reserved_bytes"])
        was_cut_off = has_failure and row["ending"] == "stopped"
        ending = "stopped early" if was_cut_off else _ENDINGS.get(row["ending"])
        sizes = _categories(row["at_peak"], "", _MAX_CATEGORIES - 1)
        cells.append(line | {"of which": f"{ending}; {sizes}" if ending else sizes})
    return cells


def _rank_cells(rows: list[RankRow]) -> list[Cells]:
    """A line for each group of equal ranks, set against the lowest rank."""
    alike = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: -row["peak_bytes"]):
        alike[row["reserved_bytes"], row["ending"], *row["at_peak"].items()].append(row)
    groups = list(alike.values())
    lowest = groups[-1][0]["at_peak"]
    cells = []
    for group in groups:
        row = group[0]
        excess = {name: size - lowest.get(name, 0) for name, size in row["at_peak"].items()}
        ending, difference = _ENDINGS.get(row["ending"]), _categories(excess, "+")
        line = {
            "ranks": runs_of(each["rank"] for each in group),
            Numeric("peak"): format_size(row["peak_bytes"]),
        }
        if row["reserved_bytes"] is not None:
            line[Numeric("reserved")] = format_size(row["reserved_bytes"])
        against = "; ".join(filter(None, [ending, difference]))
        line["against the lowest"] = against or ("all are equal" if len(groups) == 1 else "")
        cells.append(line)
    if len(cells) > text.ROWS:
        hidden = sum(map(len, groups[text.ROWS - 2 : -1]))
        cells[text.ROWS - 2 : -1] = [{"ranks": f"{hidden:,} others"}]
    return cells


def _size(nbytes: int | None) -> str:
    return "" if nbytes is None else format_size(nbytes)


def _categories(sizes: Mapping[str, int], plus: str, count: int = _MAX_CATEGORIES) -> str:
    largest = sorted(sizes.items(), key=lambda pair: -abs(pair[1]))[:count]
    return ", ".join(
        f"{plus if size > 0 else '-'}{format_size(abs(size))} {name}"
        for name, size in largest
        if size
    )
