"""The CSV file of every point's nodes. It is made from the stored profiles, anew on each run."""

from __future__ import annotations

import csv
import json
from collections.abc import Collection, Iterable
from pathlib import Path

from inspector.loading import load
from inspector.results.errors import InspectorError
from inspector.results.files import csv_text, unguarded
from inspector.results.sweep_table import (
    COLUMNS,
    Row,
    cell,
    key_column,
    profile_folder,
    profile_path,
    read_cells,
)
from inspector.studies.sweep.growing_file import GrowingFile
from inspector.studies.sweep.row_file import begins

_START = "point,target,"


class NodeFile:
    def __init__(self, path: Path, out: Path, keys: Collection[str], ids: Collection[str]) -> None:
        """Refuses a file that holds anything but nodes of this sweep, whose rows have the `ids`."""
        self._path, self._out, self._keys = path.resolve(), out, keys
        self._file, self._has_header = GrowingFile(self._path), False
        self._rows: list[Row] = []
        if self._path == out.resolve():
            raise InspectorError("--nodes and --out name the same file. Give each its own.")
        # A row that the user has deleted, to have it measured again, still has its profile.
        stored = {each.name.partition(".")[0] for each in profile_folder(out).iterdir()}
        if path.exists() and not begins(_START, path) and not _holds_only(path, {*ids, *stored}):
            raise InspectorError(
                f"{path} is there already, and is not this sweep's file of nodes. Delete it, or "
                "choose another --nodes."
            )

    def open(self, rows: Iterable[Row]) -> None:
        self._rows, self._has_header = list(rows), False
        self._file.write(map(self._text, self._rows))

    def add(self, row: Row) -> None:
        self.mend()
        self._file.append(self._text(row))
        self._rows.append(row)

    def mend(self) -> None:
        if self._file.was_changed():
            self.open(self._rows)

    def _text(self, row: Row) -> str:
        if row["status"] != "ok":
            return ""
        nodes = load(profile_path(self._out, row["point"])).nodes
        values = json.loads(row["values"])
        first = {"point": row["point"], "target": unguarded(row["target"])} | {
            key_column(key, {*COLUMNS, *nodes.columns}): cell(values.get(key)) for key in self._keys
        }
        text = csv_text(nodes.assign(**first)[[*first, *nodes.columns]], not self._has_header)
        self._has_header = True
        return text


def _holds_only(path: Path, ids: set[str]) -> bool:
    options = {"encoding": "utf-8-sig", "encoding_errors": "replace", "on_bad_lines": "skip"}
    try:
        with path.open("rb") as file:
            is_cut = not file.readline().endswith(b"\n")
        header = [
            str(name).strip().lower() for name in read_cells(path, nrows=1, **options).iloc[0]
        ]
        firsts = read_cells(path, usecols=[0, 1], **options)[1:].dropna()  # a cut id is alone
    except (OSError, ValueError, LookupError, csv.Error):
        return False
    points = {point.strip() for point in firsts[0]} - {""}
    return header[:2] == ["point", "target"] and (is_cut or "mem_held" in header) and points <= ids
