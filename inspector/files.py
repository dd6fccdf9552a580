"""Writing results, whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from inspector.errors import InspectorError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_files(texts: Mapping[Path, str]) -> None:
    """No file is replaced until all have been written."""
    drafts: dict[Path, Path] = {}
    try:
        for path, text in texts.items():
            if path.is_dir():
                raise InspectorError(f"Cannot write {path}: it is a folder. Choose another path.")
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{uuid.uuid4().hex}.tmp")
            with drafts[path].open(
                "x", encoding="utf-8", errors="backslashreplace", newline=""
            ) as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InspectorError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that you can write to and "
            "that has room."
        ) from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def json_text(document: Mapping[str, Any]) -> str:
    return json.dumps(document, allow_nan=False) + "\n"


def csv_text(table: pd.DataFrame) -> str:
    cells = table.copy()
    for name in table.select_dtypes(exclude="number"):
        cells[name] = table[name].map(_as_text, na_action="ignore")
    return cells.to_csv(index=False, lineterminator="\r\n")


def _as_text(cell: Any) -> str:
    names = isinstance(cell, tuple) and cell and isinstance(cell[0], str)
    text = " ".join(cell) if names else str(cell)
    # The apostrophe is how spreadsheets mark text that would otherwise be run as a formula.
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
