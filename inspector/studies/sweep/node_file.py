"""The CSV file of every point's nodes. It is written from the stored profiles when a run ends."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from inspector.loading import load
from inspector.results import sweep_table as results
from inspector.results.errors import InspectorError
from inspector.results.files import check_writable, csv_text
from inspector.results.sweep_table import COLUMNS, cell, key_column
from inspector.studies.sweep.row_file import RowFile, Say, replace_keeping_copy

_START = b"point,target,"
_HEAD_BYTES = 2**16


def check_node_file(path: Path, row_file: RowFile) -> None:
    """Refuses a path that cannot be written, or that holds anything but this sweep's nodes."""
    if path.resolve() == row_file.path.resolve():
        raise InspectorError("--nodes and --out name the same file. Give each its own.")
    check_writable(path.resolve().parent)
    # A row that the user has deleted, to have it measured again, still has its profile.
    stored = {
        each.name.partition(".")[0] for each in results.profile_folder(row_file.path).iterdir()
    }
    if path.exists() and not _holds_only(path, {*row_file.rows, *stored}):
        raise InspectorError(
            f"{path} is there already, and is not this sweep's file of nodes. Delete it, or "
            "choose another --nodes."
        )


def write_node_file(path: Path, row_file: RowFile, keys: Collection[str], say: Say) -> None:
    def parts() -> Iterator[str]:
        measured = (row for row in row_file.rows.values() if row["status"] == "ok")
        for index, row in enumerate(measured):
            nodes = load(results.profile_path(row_file.path, row["point"])).nodes
            target, values = results.point_of(row)
            first = {"point": row["point"], "target": target} | {
                key_column(key, {*COLUMNS, *nodes.columns}): cell(values.get(key)) for key in keys
            }
            yield csv_text(nodes.assign(**first)[[*first, *nodes.columns]], index == 0)

    replace_keeping_copy(path, parts(), results.profile_folder(row_file.path), say)


def _holds_only(path: Path, ids: set[str]) -> bool:
    """Whether the file starts as one of nodes does, with no points but those in `ids`."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    is_cut = b"\n" not in head and _START.startswith(head[: len(_START)])
    has_header = re.match(rb"\W*point\W+target\W.*mem_held", head, re.IGNORECASE) is not None
    return (is_cut or has_header) and {*map(bytes.decode, results.POINT_ID.findall(head))} <= ids
