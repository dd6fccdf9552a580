"""Writing results, whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inspector.results.errors import InspectorError

if TYPE_CHECKING:
    import pandas as pd

STDOUT, STDERR = 1, 2
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Text = str | bytes | Iterable[str]
Writer = Callable[[Mapping[Path, Text]], None]
# A sandbox sets this, to have the writing done by a process outside it.
courier: Callable[[Writer, dict[Path, bytes]], None] | None = None


def write_files(texts: Mapping[Path, Text]) -> None:
    """Write all these files, or replace none. A long text can come in parts."""
    write_with(replace_files, texts)


def write_with(writer: Writer, texts: Mapping[Path, Text]) -> None:
    """Let `writer` write these files in the user's real folders, also from inside a sandbox."""
    if courier:
        courier(writer, {path: b"".join(_parts(text)) for path, text in texts.items()})
    else:
        writer(texts)


def _parts(text: Text) -> Iterable[bytes]:
    return map(encoded, [text] if isinstance(text, str | bytes) else text)


def replace_files(texts: Mapping[Path, Text]) -> None:
    drafts: dict[Path, Path] = {}
    try:
        for path, text in texts.items():
            if path.is_dir():
                raise InspectorError(f"Cannot write {path}: it is a folder. Choose another path.")
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{uuid.uuid4().hex}.tmp")
            with drafts[path].open("xb") as file:
                file.writelines(_parts(text))
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def redirected(descriptor: int, target: int) -> Iterator[None]:
    """Redirect a descriptor, for what extensions and children print past `redirect_stdout`."""
    stream = sys.stdout if descriptor == STDOUT else sys.stderr
    stream.flush()
    original = os.dup(descriptor)
    try:
        os.dup2(target, descriptor)
        yield
    finally:
        stream.flush()
        os.dup2(original, descriptor)
        os.close(original)


def check_page(path: Path | None) -> None:
    """Refuse a path that is no HTML file's, lest a report take a profile's place by a slip."""
    if path is not None and (path.suffix.lower() not in (".html", ".htm") or path.is_dir()):
        raise InspectorError(f"Cannot write a report to {path}. Name a file that ends in .html.")


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written, before long work. It need not exist yet."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InspectorError(f"Cannot write in {folder}. Choose a folder that you can write to.")


def append_text(path: Path, text: str) -> None:
    """Append a text, and wait until it is on the disk. A crash can leave a beginning of it."""
    write_with(_append_to_files, {path: text})


def _append_to_files(texts: Mapping[Path, Text]) -> None:
    try:
        for path, text in texts.items():
            with path.open("ab") as file:
                file.writelines(_parts(text))
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: Path, error: OSError) -> InspectorError:
    return InspectorError(
        f"Cannot write {path}: {error.strerror}. Choose a folder that you can write to and that "
        "has room."
    )


def encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="backslashreplace")


def json_text(document: Mapping[str, Any]) -> str:
    if "format" in document:  # a file is known by its first key, which loading may have moved
        document = {"format": document["format"], **document}
    return json.dumps(document, allow_nan=False) + "\n"


def csv_text(table: pd.DataFrame, header: bool = True) -> str:
    cells = table.copy()
    for name in table.select_dtypes(exclude="number"):
        cells[name] = table[name].map(_as_text, na_action="ignore")
    return cells.rename(columns=_as_text).to_csv(index=False, header=header, lineterminator="\r\n")


def csv_files(tables: Mapping[str, pd.DataFrame]) -> dict[str, str]:
    return {f"{name}.csv": csv_text(table) for name, table in tables.items()}


def _as_text(cell: Any) -> str:
    names = isinstance(cell, tuple) and cell and isinstance(cell[0], str)
    return guarded(" ".join(cell) if names else str(cell))


def guarded(text: str) -> str:
    """A cell's text, with an apostrophe first if a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def unguarded(text: str) -> str:
    return text[1:] if text == guarded(text[1:]) else text


@contextlib.contextmanager
def without_stderr() -> Iterator[None]:
    """Discard all that is written to stderr in the block, by C++ too."""
    with open(os.devnull, "wb") as nowhere, redirected(STDERR, nowhere.fileno()):
        yield
