"""Where a target is, and the files of the user's that another machine needs to build it."""

from __future__ import annotations

import ast
import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from inspector.jobs.importing import is_file
from inspector.results.sweep_table import LIBRARIES

_LIBRARY_OF = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}


@dataclass(frozen=True)
class TargetSource:
    prefix: str  # the target is prefix + the path of `entry` + suffix
    entry: str | None  # a file or folder in `folder`, if the target names one
    suffix: str
    folder: str
    libraries: frozenset[str]  # those of LIBRARIES that it imports
    files: dict[str, bytes] = field(repr=False)  # by path within `folder`

    def target(self, folder: str) -> str:
        return self.prefix + (os.path.join(folder, self.entry) if self.entry else "") + self.suffix

    @functools.cached_property
    def digest(self) -> str | None:
        contents = repr(sorted(self.files.items())).encode()
        return "s" + hashlib.sha256(contents).hexdigest()[:12] if self.files else None

    def unpack(self, folder: str) -> None:
        for name, content in self.files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)


def find_source(target: str, home: Path) -> TargetSource:
    """Find a target's files, from the sweep file's folder. A missing one fails when built."""
    prefix, _, name = target.partition(":")
    if prefix in _LIBRARY_OF:
        libraries, path = frozenset({_LIBRARY_OF[prefix]}), _path(home, name)
        if prefix != "hf" or not (name.startswith((".", "~")) or os.path.exists(path)):
            return TargetSource(target, None, "", str(home), libraries, {})
        configs = [path] if path.is_file() else path.glob("config*.json")
        files = {each.relative_to(path.parent).as_posix(): _read(each) for each in configs}
        return TargetSource("hf:", path.name, "", str(path.parent), libraries, files)
    place, _, function = target.rpartition(":")
    if is_file(place):
        path = _path(home, place)
        return TargetSource("", path.name, f":{function}", *_with_imports(path.parent, [path]))
    package = place.partition(".")[0]
    folder = home if _files_of(package, home) else Path.cwd()
    return TargetSource(target, None, "", *_with_imports(folder, _files_of(package, folder)))


def _path(home: Path, name: str) -> Path:
    return Path(os.path.realpath(home / os.path.expanduser(name)))


def _with_imports(folder: Path, paths: list[Path]) -> tuple[str, frozenset[str], dict[str, bytes]]:
    """The files that these import, read from the code: running it would miss a function's."""
    files: dict[str, bytes] = {}
    imported: set[str] = set()
    while paths:
        if os.path.isfile(path := paths.pop()):
            code = files[path.relative_to(folder).as_posix()] = _read(path)
            for name in set(_imports(code)) - imported:
                imported.add(name)
                paths += _files_of(name, folder)
    return str(folder), frozenset(imported.intersection(LIBRARIES)), files


def _files_of(name: str, folder: Path) -> list[Path]:
    if not name.isidentifier():
        return []
    return [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")]


def _imports(code: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError):
        return  # importing it will say so
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _read(path: Path) -> bytes:
    return path.read_bytes() if os.access(path, os.R_OK) else b""
