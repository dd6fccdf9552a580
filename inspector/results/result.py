"""What all results share: a summary for the screen and for notebooks, and a file."""

import abc
import gzip
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from inspector.results.files import json_text, write_files

_Document = TypeVar("_Document", bound=Mapping[str, Any])


class Result(abc.ABC):
    @abc.abstractmethod
    def _as_json(self) -> Mapping[str, Any]: ...

    def __repr__(self) -> str:
        from inspector.present.screen.summary import summary_text

        return summary_text(self, 120)

    def _repr_html_(self) -> str:
        from inspector.present.screen.summary import summary_html

        return summary_html(self)


class StoredResult(Result, Generic[_Document]):
    def __init__(self, document: _Document) -> None:
        self._document = document

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, for `inspector.load`. A name in .gz compresses it."""
        text, file = json_text(self._document), Path(path)
        write_files({file: gzip.compress(text.encode()) if file.suffix == ".gz" else text})

    def summary(self, width: int = 120) -> str:
        """What `print` shows."""
        from inspector.present.screen.summary import summary_text

        return summary_text(self, width)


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


def json_of(result: Result) -> Mapping[str, Any]:
    """What a command prints with `--json`."""
    return result._as_json()
