"""A sweep's rows: their columns, and reading them from the sweep's folder and its CSV file.

The folder's journal is the truth. The CSV file tells which rows the user has deleted, holds the
user's own columns, and supplies the rows that the folder lacks.

Both formats are at version 1. A change that old files would fail needs a new one and a migration.
"""

from __future__ import annotations

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError
from inspector.results.files import guarded, unguarded

VERSION = 1
STATUSES = ("ok", "oom", "timeout", "error")
LIBRARIES = ("transformers", "timm", "torchvision")
# Rows that differ in one of these are never put in one file.
ENVIRONMENT = (
    *"options inspector torch python system cpu_capability gpu_name".split(),
    *LIBRARIES,
)
# Stored rows may lack these. A new column goes here, under a name that no grid would use as a key.
OPTIONAL_COLUMNS: tuple[str, ...] = ()
# They follow `target` and the grid's keys.
COLUMNS = (
    *"status error held_bytes peak_bytes resident_bytes".split(),
    *OPTIONAL_COLUMNS,
    *"estimated time_fwd_ms time_bwd_ms wall_s meter device weights threads notices host".split(),
    *ENVIRONMENT,
    *"source_hash values point sweep_format".split(),
)
POINT_ID = re.compile(rb"p[0-9a-f]{16}")

Row = dict[str, str]  # the cells as the CSV file has them, by column


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


class Point(NamedTuple):
    target: str  # as the sweep file has it
    values: dict[str, Any]

    @property
    def id(self) -> str:
        """The point's name in stored files. The letter keeps it text in a spreadsheet."""
        return "p" + hashlib.sha256(canonical(self).encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return " ".join((self.target, *(f"{key}={value}" for key, value in self.values.items())))


class PointResult(NamedTuple):
    target: str
    values: dict[str, Any]  # without the keys that the target does not take
    status: str
    error: str | None
    held_bytes: int | None  # None too for a tracked step, which has only a peak
    peak_bytes: int | None
    estimated: bool
    profile: Path | None


@dataclass
class StoredSweep:
    rows: dict[str, Row] = field(default_factory=dict)  # by point id, without the keys' columns
    keys: list[str] | None = None  # the grid's, if the journal has them
    shown: set[str] = field(default_factory=set)  # the points whose rows once reached the CSV file
    header: list[str] = field(default_factory=list)  # the CSV file's
    saved: dict[str, Row] = field(default_factory=dict)  # its rows, with the user's columns
    adopted: list[Row] = field(default_factory=list)  # those of `rows` that the journal lacks
    deleted: list[str] = field(default_factory=list)  # the points that the user took out of `rows`


def read_results(path: str | os.PathLike[str]) -> list[PointResult]:
    """The rows of a sweep, finished or not."""
    path = Path(path)
    stored, results = read_sweep(path, must_exist=True), []
    for point, row in stored.rows.items():
        for name in ("held_bytes", "peak_bytes"):
            saved = stored.saved.get(point, row).get(name, "")
            if saved.isdecimal() and saved != row[name]:
                raise InspectorError(
                    f"{path} has {name} {saved} for {point}, but its folder has "
                    f"{row[name] or 'none'}. Run the sweep again to have the file written from "
                    f"{profile_folder(path)}, or move that folder away to use the file's figures."
                )
        is_ok, profile = row["status"] == "ok", profile_path(path, point)
        results.append(
            PointResult(
                *point_of(row),
                status=row["status"],
                error=unguarded(row["error"]) or None,
                held_bytes=int(row["held_bytes"]) if is_ok and row["held_bytes"] else None,
                peak_bytes=int(row["peak_bytes"]) if is_ok else None,
                estimated=row["estimated"] == "true",
                profile=profile if is_ok and profile.is_file() else None,
            )
        )
    return results


def point_of(row: Row) -> Point:
    return Point(unguarded(row["target"]), json.loads(row["values"]))


def profile_folder(out: Path) -> Path:
    return out.resolve().with_suffix(".profiles")


def profile_path(out: Path, point_id: str) -> Path:
    return profile_folder(out) / f"{point_id}.json.gz"


def journal_path(out: Path) -> Path:
    return profile_folder(out) / "rows.jsonl"


def key_column(key: str, taken: Collection[str] = COLUMNS) -> str:
    return f"grid.{key}" if key in taken or key == "target" or key.startswith("grid.") else key


def cell(value: Any) -> str | int | float:
    """A value as a CSV cell: a number as it is, and all else as text on one line."""
    if value is None:
        return ""
    if type(value) in (int, float) or (isinstance(value, str) and value.isprintable()):
        return value
    return json.dumps(value)


def text_of(value: Any) -> str:
    shown = cell(value)
    return guarded(shown) if isinstance(shown, str) else str(shown)


def lines_of(rows: Iterable[Iterable[str]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def read_sweep(out: Path, must_exist: bool = False) -> StoredSweep:
    """The rows in the CSV file's order, then those that it lacks though nobody deleted them."""
    try:
        stored = _read_journal(journal_path(out))
        data = out.read_bytes() if must_exist or out.exists() else b""
    except OSError as error:
        raise InspectorError(
            f"Cannot read {error.filename}: {error.strerror}. Give the path of a sweep's CSV file."
        ) from error
    whole, newline, last = data.rpartition(b"\n")
    is_cut = not data or bool(last.strip() and not POINT_ID.search(last))
    has_lost_header = stored.keys is not None and b"target,".startswith(data[:7]) and not newline
    if is_cut and (has_lost_header or not (data or must_exist)):
        return stored
    stored.header, lines = _read_csv(whole + newline if is_cut else data, out)
    rows: dict[str, Row] = {}
    for line, saved in lines.items():
        point = saved["point"].strip()
        try:
            row = stored.rows.get(point) or _adopted(saved, out)
            if rows.setdefault(point, row) != row:
                raise ValueError("an earlier row has the same point, with other cells")
        except ValueError as error:
            raise InspectorError(
                f"Cannot use line {line} of {out}: {error}. Correct it, restore the file from a "
                "copy, or delete that row to have its point measured again."
            ) from error
        stored.saved[point] = saved
    stored.adopted = [row for point, row in rows.items() if point not in stored.rows]
    for point, row in stored.rows.items():
        if point in rows or is_cut or point not in stored.shown:
            rows[point] = row
        else:
            stored.deleted.append(point)
    stored.rows = rows
    return stored


def _read_journal(path: Path) -> StoredSweep:
    """Replays the journal, whose lines are JSON objects with a `version` and any of these.

    `keys` are the grid's, `rows` were measured or adopted, `shown` lists the points whose rows have
    reached the CSV file, and `removed` those whose rows were deleted or are being retried.
    """
    stored = StoredSweep()
    for line, text in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            entry = json.loads(text)
        except ValueError:
            continue  # a kill or a full disk cut it short, before anything relied on it
        try:
            _check_version(entry["version"], path)
            stored.keys = entry.get("keys", stored.keys)
            for row in entry.get("rows", ()):
                cells = dict.fromkeys(OPTIONAL_COLUMNS, "") | row
                stored.rows[row["point"]] = {name: cells[name] for name in ("target", *COLUMNS)}
                stored.shown.discard(row["point"])
            stored.shown.update(entry.get("shown", ()))
            for point in entry.get("removed", ()):
                stored.rows.pop(point, None)
        except (KeyError, TypeError) as error:
            raise InspectorError(
                f"{path} is damaged at line {line}. Move it away to go on from the CSV file's rows."
            ) from error
    return stored


def _check_version(version: int, path: Path) -> None:
    if version > VERSION:
        raise InspectorError(
            f"{path} has format version {version}, which is newer than the {VERSION} that this "
            "Inspector reads. Upgrade Inspector."
        )


def _read_csv(data: bytes, path: Path) -> tuple[list[str], dict[int, Row]]:
    """The header, and the rows that are not blank, by line number."""
    import pandas as pd

    try:
        table = pd.read_csv(
            io.BytesIO(data),
            encoding="utf-8-sig",
            sep=None,
            engine="python",
            skipinitialspace=True,
            skip_blank_lines=False,
            index_col=False,
            usecols=lambda _: True,  # so that a row may be longer than the header
            dtype=object,
            na_filter=False,
        )
    except UnicodeDecodeError as error:
        raise InspectorError(
            f"{path} is not UTF-8 text, as a sweep's CSV file is. Choose another file or, if a "
            "spreadsheet saved it, save it as CSV UTF-8."
        ) from error
    except (ValueError, csv.Error) as error:
        raise InspectorError(
            f"{path} is not a sweep's CSV file, or is damaged: {error}. Choose another file, or "
            "save it as plain CSV with the columns' names in its first row."
        ) from error
    table = table.fillna("").rename(columns=lambda name: guarded(name.strip()))
    if not {"target", "point", "sweep_format"} <= set(table):
        raise InspectorError(
            f"{path} is not a sweep's CSV file: its first row does not name the columns target, "
            "point and sweep_format, in lower case. Choose another file, or put that row back."
        )
    header = list(table.columns)
    rows = (dict(zip(header, cells, strict=True)) for cells in table.to_numpy().tolist())
    return header, {line: row for line, row in enumerate(rows, 2) if "".join(row.values()).strip()}


def _adopted(saved: Row, path: Path) -> Row:
    """A row that only the CSV file has, as a sweep writes it. Raises ValueError if in doubt."""
    row = {name: guarded(saved.get(name, "").strip()) for name in ("target", *COLUMNS)}
    if not POINT_ID.fullmatch(row["point"].encode()):
        raise ValueError("it has no id in the column point, so it is not a row that a sweep wrote")
    if row["sweep_format"].isdecimal():
        _check_version(int(row["sweep_format"]), path)
    if missing := [name for name in COLUMNS if name not in saved and name not in OPTIONAL_COLUMNS]:
        raise ValueError(f"the file has lost its column {missing[0]!r}")
    if not row["values"].startswith("{") or point_of(row).id != row["point"]:
        raise ValueError("its target and values are not those of its point")
    row |= {"estimated": row["estimated"].lower(), "sweep_format": str(VERSION)}
    for name, allowed in (("status", STATUSES), ("estimated", ("true", "false", ""))):
        if row[name] not in allowed:
            raise ValueError(f"{name} is {row[name]!r}, not {' or '.join(filter(None, allowed))}")
    for name, text in row.items():
        is_needed = name == "peak_bytes" and row["status"] == "ok"
        if name.endswith(("_bytes", "threads")) and (text or is_needed):
            # pandas writes 1024.0 in a column with gaps. A spreadsheet's 1.23E+11 has lost digits.
            if not (match := re.fullmatch(r"(\d+)([.,]0)?", text)):
                raise ValueError(f"{name} is {text!r}, which is not a whole number in plain digits")
            row[name] = match[1]
        elif name.endswith(("_ms", "_s")) and text:
            if not re.fullmatch(r"\d+([.,]\d+)?([eE][+-]?\d+)?", text):
                raise ValueError(f"{name} is {text!r}, which is not a number in plain digits")
            row[name] = text.replace(",", ".")
    return row
