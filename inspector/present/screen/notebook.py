"""A summary as a notebook shows it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from inspector.present.screen.text import Code, Figures, Parts, Tables

# Jupyter would read a name between dollar signs as mathematics.
_NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


def render_html(parts: Parts) -> str:
    blocks = (block for part in filter(None, parts) for block in _blocks(part))
    return "\n".join((f'<div class="{_NO_MATHEMATICS}">', *blocks, "</div>"))


def _blocks(part: str | Figures | Code | Tables) -> Iterator[str]:
    if isinstance(part, Figures):
        yield _titled(part.heading, part.rows, header=False)
        yield from _blocks(part.footer)
    elif isinstance(part, Code):
        yield f"<pre>{escape(part.source)}</pre>"
    elif isinstance(part, str):
        yield from (f"<p>{escape(line)}</p>" for line in part.splitlines())
    else:
        yield from (_titled(title, rows) for title, rows in part.items() if rows)


def _titled(title: str, rows: Sequence[object], header: bool = True) -> str:
    import pandas as pd

    cells = pd.DataFrame(rows).to_html(index=False, header=header, na_rep="", border=0)
    return f"<p><b>{escape(title)}</b></p>\n{cells}"
