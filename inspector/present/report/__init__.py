"""One page with a profile's or a run's charts and tables, made from their saved data alone."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from inspector.present.report.contents import Source
from inspector.present.report.page import save_page
from inspector.results.errors import InspectorError
from inspector.results.files import check_page


def write_report(
    sources: Source | Sequence[Source],
    path: str | os.PathLike[str],
    *,
    frontier: bool | None = None,
) -> None:
    """Write a self-contained HTML page, which works offline.

    Args:
        sources: A profile, a run or both, and perhaps an audit's findings or the answer of
            `inspector fit`; or their paths.
        frontier: Work out the planner's curve. By default, for up to 5,000 nodes with times.

    Raises:
        InspectorError: A source cannot be read, or the page cannot be written.
    """
    if not isinstance(path, str | os.PathLike):
        raise InspectorError(
            f"The path cannot be a {type(path).__name__}. Give the results first, in one list if "
            "there are several, and then the page's path."
        )
    check_page(Path(path))
    listed = sources if isinstance(sources, list | tuple) else [sources]
    for notice in save_page(listed, Path(path), frontier):
        warnings.warn(notice, stacklevel=2)
