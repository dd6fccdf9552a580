"""A sweep file: its targets, its grid, and the points that they make."""

from __future__ import annotations

import itertools
import math
import tomllib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError, suggestion
from inspector.results.sweep_table import Point, canonical

MAX_POINTS = 10_000
_LAYOUT = 'Write targets = ["models.py:build"], then [grid] with lines such as batch = [2, 4].'


class Grid(NamedTuple):
    targets: list[str]
    axes: dict[str, list[Any]]

    def points(self, target: str, keys: Collection[str]) -> Iterator[Point]:
        """Every combination of the axes in `keys`. The last varies fastest."""
        axes = {key: values for key, values in self.axes.items() if key in keys}
        for values in itertools.product(*axes.values()):
            yield Point(target, dict(zip(axes, values, strict=True)))


def read_grid(path: Path) -> Grid:
    document = _parse(path)
    for key in document:
        if key not in ("targets", "grid"):
            raise InspectorError(
                f"{path} has the unknown key {key!r}.{suggestion(key.lower(), ('targets', 'grid'))}"
                f" {_LAYOUT}"
            )
    targets, table = _listed(document.get("targets", [])), document.get("grid", {})
    if not isinstance(table, dict):
        raise InspectorError(f"The grid in {path} is not a table. {_LAYOUT}")
    if not targets:
        place = " above [grid]" if "targets" in table else ""
        raise InspectorError(f"{path} names no targets{place}. {_LAYOUT}")
    for target in targets:
        if not (isinstance(target, str) and target.isprintable() and ":" in target):
            raise InspectorError(
                f"Cannot tell what the target {target!r} in {path} names. Write file.py:function, "
                "package.module:function, hf:NAME, timm:NAME or torchvision:NAME, with / in paths."
            )
    grid = Grid(_distinct(targets), dict(_axes(table, "", path)))
    count = len(grid.targets) * math.prod(map(len, grid.axes.values()))
    if count > MAX_POINTS:
        raise InspectorError(
            f"{path} makes {count:,} points, and the limit is {MAX_POINTS:,}. Give fewer values, "
            "or split it into several sweeps."
        )
    return grid


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise InspectorError(
            f"Cannot read {path}: {error.strerror}. Give the path of a sweep's TOML file."
        ) from error
    except UnicodeDecodeError as error:
        raise InspectorError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        cause = str(error).replace("end of document", f"line {len(text.splitlines())}, the last")
        raise InspectorError(f"{path} is not valid TOML: {cause}. {_LAYOUT}") from error


def _axes(table: dict[str, Any], prefix: str, path: Path) -> Iterator[tuple[str, list[Any]]]:
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and value:  # how TOML reads text_config.hidden_size = ...
            yield from _axes(value, f"{key}.", path)
            continue
        if not name or not name.isprintable():
            raise InspectorError(f"The grid key {key!r} in {path} is not a name. Rename it.")
        if value in ([], {}):
            raise InspectorError(
                f"The grid key {key!r} in {path} has no values. Give it some, or leave it out."
            )
        try:
            yield key, _distinct(_listed(value))
        except TypeError as error:
            raise InspectorError(
                f"The grid key {key!r} in {path} has a date or a time. Put it in quotes."
            ) from error


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _distinct(values: Iterable[Any]) -> list[Any]:
    """Drops repeats by their text: Python takes 1, 1.0 and True for equal, and a model may not."""
    return list({canonical(value): value for value in values}.values())
