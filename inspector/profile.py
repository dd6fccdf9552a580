"""The result of an inspection: its totals and tables, and how it is saved and loaded."""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic

from inspector import schema
from inspector.errors import InspectorError
from inspector.files import csv_text, write_files
from inspector.summary import summary_text


class Profile:
    """What one training step keeps in memory. Made by `inspect` or `load`.

    Sizes are in bytes. An unknown value is missing, never zero.
    """

    def __init__(self, document: schema.Document) -> None:
        self._document = document

    @property
    def held_bytes(self) -> int:
        """Allocated during forward and alive at its end, with only the loss kept."""
        self._warn_if_estimated()
        return self._document["held_bytes"]

    @property
    def peak_bytes(self) -> int:
        """The most bytes allocated during the step that are alive at one time."""
        self._warn_if_estimated()
        return self._document["peak_bytes"]

    @property
    def resident_bytes(self) -> int:
        """Weights, buffers and inputs: what was there before the step."""
        return self._document["resident_bytes"]

    @functools.cached_property
    def nodes(self) -> pd.DataFrame:
        """A row per call, in execution order."""
        return _table(self._document["nodes"], schema.NodeRow)

    @functools.cached_property
    def saved(self) -> pd.DataFrame:
        """A row per storage that backward keeps, largest first."""
        return _table(self._document["saved"], schema.SavedRow)

    @functools.cached_property
    def modules(self) -> pd.DataFrame:
        """A row per module, children included."""
        return _table(self._document["modules"], schema.ModuleRow)

    @property
    def meter(self) -> str:
        """'cpu-allocator', 'cuda-allocator' or 'process'."""
        return self._document["meter"]

    @property
    def resolution_bytes(self) -> int:
        """The smallest difference that the meter can tell."""
        return self._document["resolution_bytes"]

    @property
    def environment(self) -> dict[str, str | int | None]:
        """The device and the software versions."""
        return dict(self._document["environment"])

    @property
    def verification(self) -> schema.Verification | None:
        """`held_bytes` and `peak_bytes` of a plain step, if `verify=True` ran one."""
        return self._document["verification"]

    @property
    def unmeasured(self) -> list[str]:
        """Each region that could not be measured, and why. If any, the totals are estimates."""
        return list(self._document["unmeasured"])

    @property
    def notices(self) -> list[str]:
        """Other things that limit the figures."""
        return list(self._document["notices"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile as JSON, for `inspector.load`."""
        write_files({Path(path): _json_text(self._document)})

    def summary(self, width: int = 120) -> str:
        """The totals, the largest saved tensors and the modules, as `print` shows them."""
        return summary_text(self._document, width)

    def __repr__(self) -> str:
        return self.summary()

    def _warn_if_estimated(self) -> None:
        if unmeasured := self._document["unmeasured"]:
            warnings.warn(
                f"This total is an estimate. Not measured: {unmeasured[0]} See profile.unmeasured.",
                stacklevel=3,
            )


def _table(rows: Sequence[Mapping[str, Any]], row_type: type) -> pd.DataFrame:
    dtypes = {schema.Bytes: "int64", schema.Bytes | None: "Int64", float | None: "float64"}
    return pd.DataFrame(
        {
            name: pd.Series([row[name] for row in rows], dtype=dtypes.get(kind, object))
            for name, kind in row_type.__annotations__.items()
        }
    )


def _json_text(document: schema.Document) -> str:
    return json.dumps(document, allow_nan=False) + "\n"


def write_folder(profile: Profile, folder: Path) -> None:
    write_files(
        {
            folder / "nodes.csv": csv_text(profile.nodes),
            folder / "saved.csv": csv_text(profile.saved),
            folder / "modules.csv": csv_text(profile.modules),
            folder / "profile.json": _json_text(profile._document),
        }
    )


def load(path: str | os.PathLike[str]) -> Profile:
    """Read a profile that `Profile.save` or `inspector run --out` wrote."""
    remedy = "Restore it from a copy, or run the inspection again."
    try:
        data = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InspectorError(
            f"Cannot read {path}: {error.strerror}. Give the path of a profile's JSON file."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InspectorError(f"{path} is damaged, or is not JSON ({error}). {remedy}") from error
    if not isinstance(data, dict) or data.get("format") != schema.FORMAT:
        raise InspectorError(
            f"{path} is not an Inspector profile. Give a file written by Profile.save, or the "
            "profile.json of 'inspector run --out'."
        )
    version = data.get("version")
    if isinstance(version, int) and version > schema.VERSION:
        raise InspectorError(
            f"{path} has format version {version}, which is newer than the {schema.VERSION} that "
            "this Inspector reads. Upgrade Inspector."
        )
    try:
        document = pydantic.TypeAdapter(schema.Document).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InspectorError(f"{path} is damaged at {place}: {first['msg']}. {remedy}") from error
    if sum(node["mem_held"] for node in document["nodes"]) != document["held_bytes"]:
        raise InspectorError(f"{path} is damaged: its nodes do not add up to held_bytes. {remedy}")
    return Profile(document)
