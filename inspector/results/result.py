"""What all results share: a summary for the screen and for notebooks, and a file."""

import abc
import gzip
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from inspector.present.screen.notebook import render_html
from inspector.present.screen.text import Parts, render
from inspector.results.files import json_text, write_files

_Document = TypeVar("_Document", bound=Mapping[str, Any])


class Result(abc.ABC):
    @abc.abstractmethod
    def _shown(self) -> Parts: ...

    @abc.abstractmethod
    def _as_json(self) -> Mapping[str, Any]: ...

    def __repr__(self) -> str:
        return render(self._shown(), 120)

    def _repr_html_(self) -> str:
        return render_html(self._shown())


class StoredResult(Result, Generic[_Document]):
    def __init__(self, document: _Document) -> None:
        self._document = document

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, for `inspector.load`. A name in .gz compresses it."""
        text, file = json_text(self._document), Path(path)
        write_files({file: gzip.compress(text.encode()) if file.suffix == ".gz" else text})

    def summary(self, width: int = 120) -> str:
        """What `print` shows."""
        return render(self._shown(), width)


class MeasuredResult(StoredResult[_Document]):
    @property
    def environment(self) -> dict[str, str | int | None]:
        """The device and the software versions."""
        return dict(self._document["environment"])

    @property
    def notices(self) -> list[str]:
        """Anything that limits the figures."""
        return list(self._document["notices"])


def document_of(result: StoredResult[_Document]) -> _Document:
    """The plain data that a result's readers work from."""
    return result._document


def output_of(result: Result) -> tuple[Parts, Mapping[str, Any]]:
    """What a command prints, without `--json` and with it."""
    return result._shown(), result._as_json()
