"""Storing a sweep's rows in its folder, and writing its CSV file from them.

A row goes to the journal, then to the CSV file, and then the journal records that it got there. So
a sweep can stop at any moment, and only a row that the user could see can count as deleted.
"""

from __future__ import annotations

import contextlib
import io
import json
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from inspector.results import sweep_table as results
from inspector.results.errors import InspectorError
from inspector.results.files import append_text, encoded, guarded, write_files
from inspector.results.sweep_table import COLUMNS, Point, Row, key_column, lines_of, text_of
from inspector.studies.sweep.tasks import PointOutcome

Say = Callable[[str], None]
_LONGEST_MESSAGE = 2000


class RowFile:
    """A sweep's rows. Making one writes nothing, and refuses files that are not this sweep's."""

    def __init__(self, path: Path, keys: Collection[str], say: Say = lambda _: None) -> None:
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise InspectorError(f"--out needs a file that ends in .csv, not {path}. Choose one.")
        self.path, self._folder, self._say = path, results.profile_folder(path), say
        self._stored = stored = results.read_sweep(path)
        self.rows = stored.rows  # by point id
        self._columns = {key: guarded(key_column(key)) for key in keys}
        self._check_keys()
        ours = {name.strip(): name for name in self._columns.values()}
        in_order = dict.fromkeys(ours[name] for name in (*stored.header, *ours) if name in ours)
        users = [name for name in stored.header if name not in ("target", *ours, *COLUMNS)]
        self._header = ["target", *in_order, *COLUMNS, *users]
        self._size = 0  # of the CSV file, unless another program has saved it
        self._environment: dict[str, str] = {}
        for row in self.rows.values():
            for name in results.ENVIRONMENT:
                if row[name] or (name == "gpu_name" and row["torch"]):  # there, empty means none
                    self._environment.setdefault(name, row[name])

    def admit(self, outcome: PointOutcome) -> None:
        """Refuses an outcome from another environment than those before it."""
        for name, value in outcome.environment.items():
            if name in results.LIBRARIES and value is None:
                continue  # it is not installed, so nothing was measured with it
            if (first := self._environment.setdefault(name, text_of(value))) != text_of(value):
                raise InspectorError(
                    f"Rows from different environments are not mixed: {self.path} has {name} "
                    f"{first or 'none'!r}, but {outcome.host} has {value or 'none'!r}. Go on with "
                    "the same options, software and kind of machine, choose another --out, or "
                    f"delete both the file and {self._folder}."
                )

    def open(self, drop: Callable[[Row], bool] = lambda row: False) -> None:
        """Brings the journal and the CSV file into agreement, without the rows to `drop`."""
        stored, journal = self._stored, results.journal_path(self.path)
        if stored.deleted:
            self._say(
                f"note: the rows that {self.path} no longer has ({len(stored.deleted):,}) count as "
                f"deleted. Their figures stay in {journal}."
            )
        if restored := len(self.rows) - len(stored.saved):
            self._say(
                f"note: {self.path} gets rows back from its folder ({restored:,}). To start "
                f"afresh, delete both it and {self._folder}."
            )
        for draft in self._folder.glob(".*.tmp"):
            draft.unlink()
        self._record(keys=list(self._columns), rows=stored.adopted)
        dropped = [point for point, row in self.rows.items() if drop(row)]
        for point in dropped:
            del self.rows[point]
            stored.saved.pop(point, None)
        self._write()
        self._record(shown=list(self.rows), removed=stored.deleted + dropped)

    def add(self, point: Point, outcome: PointOutcome, source_hash: str | None) -> Row:
        self.admit(outcome)
        profile = results.profile_path(self.path, point.id)
        beside = {
            profile: outcome.value and outcome.value.profile,
            profile.with_name(f"{point.id}.log"): outcome.output,
        }
        for path in beside:
            path.unlink(missing_ok=True)  # an earlier attempt's
        write_files({path: content for path, content in beside.items() if content})
        cells: dict[str, Any] = {
            "target": point.target,
            "status": outcome.status,
            "error": outcome.error,
            "wall_s": outcome.seconds,
            "host": outcome.host,
            **outcome.environment,
            **(outcome.value.cells if outcome.value else {}),
            "source_hash": source_hash,
            "values": json.dumps(point.values),
            "point": point.id,
            "sweep_format": results.VERSION,
        }
        for name in ("error", "notices"):
            cells[name] = _one_line(cells.get(name) or "")
        row = {name: text_of(cells.get(name)) for name in ("target", *COLUMNS)}
        self._record(rows=[row])
        self.rows[point.id] = row
        if self.path.exists() and self.path.stat().st_size == self._size:
            line = lines_of([self._cells(row)])
            append_text(self.path, line)
            self._size += len(encoded(line))
        else:
            self.restore()
        self._record(shown=[point.id])
        return row

    def restore(self) -> None:
        """Undoes what another program has saved since `open`, and keeps that in a copy."""
        if self._write():
            self._say(f"note: {self.path} is restored from its folder. Edit it only between runs.")

    def _write(self) -> bool:
        """Writes the whole CSV file if it differs from the rows, and returns whether it did."""
        text = lines_of([self._header, *map(self._cells, self.rows.values())])
        self._size = len(encoded(text))
        if self.path.exists() and self.path.read_bytes() == encoded(text):
            return False
        replace_keeping_copy(self.path, [text], self._folder, self._say)
        return True

    def _record(self, **entry: Any) -> None:
        # The line break comes first, to end a line that a kill or a full disk cut short.
        line = "\n" + json.dumps({"version": results.VERSION, **entry})
        append_text(results.journal_path(self.path), line)

    def _cells(self, row: Row) -> list[str]:
        values = results.point_of(row).values
        keys = {name: text_of(values.get(key)) for key, name in self._columns.items()}
        cells = self._stored.saved.get(row["point"], {}) | keys | row
        return [cells.get(name, "") for name in self._header]

    def _check_keys(self) -> None:
        stored = self._stored
        if stored.keys is None and not stored.header:
            return
        in_header = [key for key, name in self._columns.items() if name.strip() in stored.header]
        found = {*(in_header if stored.keys is None else stored.keys)}
        found.update(*(results.point_of(row).values for row in self.rows.values()))
        if found != self._columns.keys():
            theirs, ours = (", ".join(sorted(keys)) or "none" for keys in (found, self._columns))
            raise InspectorError(
                f"{self.path} holds a sweep over other keys ({theirs}) than this one's ({ours}). "
                f"Choose another --out, or delete both it and {self._folder}."
            )


def replace_keeping_copy(path: Path, parts: Iterable[str], folder: Path, say: Say) -> None:
    """Writes a file. What it held is copied to `folder`, unless the new content starts with it."""

    def compared() -> Iterator[str]:
        is_kept = True
        with path.open("rb") if path.exists() else io.BytesIO() as old:
            for part in parts:
                is_kept = is_kept and encoded(part).startswith(old.read(len(encoded(part))))
                yield part
            is_kept = is_kept and not old.read(1)
        if not is_kept:
            copy = folder / f"saved-{time.time_ns()}.csv"
            write_files({copy: path.read_bytes()})
            say(f"note: {path} is written anew. What it held is now {copy}.")

    write_files({path.resolve(): compared()})


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other sweeps off `out`. The system releases the lock however this process ends."""
    path = results.profile_folder(out) / ".lock"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InspectorError(
            f"Another sweep is writing {out}. Wait for it or stop it, or choose another --out."
        ) from error
    except OSError as error:
        raise InspectorError(
            f"Cannot write {path.parent}: {error.strerror}. Choose another --out."
        ) from error
    with lock:
        yield


def _one_line(message: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in message[:_LONGEST_MESSAGE])
    return " ".join(printable.split())
