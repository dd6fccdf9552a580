"""The weightiest causes of a peak, for the top of a summary."""

from __future__ import annotations

from inspector.present.screen import text
from inspector.present.screen.text import Numeric
from inspector.results.names import line_text
from inspector.results.schema import AdviceRow
from inspector.results.sizes import format_size

SHOWN = 3


def saving_text(row: AdviceRow) -> str:
    return "unknown" if row["bytes"] is None else format_size(row["bytes"])


def cause_text(row: AdviceRow) -> str:
    return row["cause"] + (f" at {line_text(row['source'])}" if row["source"] else "")


def advice_table(rows: list[AdviceRow]) -> text.Tables:
    cells = [
        {
            Numeric("saves"): saving_text(row),
            "cause and remedy": f"{cause_text(row)}. {row['advice']}",
        }
        for row in rows[:SHOWN]
    ]
    if all(row["bytes"] is None for row in rows[:SHOWN]):
        for each in cells:
            del each["saves"]
    if rest := rows[SHOWN:]:
        cells.append(
            {"cause and remedy": f"Also, in `advice`: {', '.join(map(cause_text, rest))}."}
        )
    return {"Advice": cells}
