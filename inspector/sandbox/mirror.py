"""A mirror of the real folders for the program to run in, where there can be no overlay.

It begins as links to the real files, and the working folder's small ones are copied. Any other link
becomes a copy when Python announces a change to it. A change that is not announced meets Landlock.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from os.path import realpath  # as it was before `install_hooks`
from pathlib import Path
from typing import Any

from inspector.patching import Function, replace
from inspector.sandbox import kernel
from inspector.sandbox.layer import Layer, is_within, library_caches, temporary_folder

_OURS = "/././."  # begins the target of each of our links, and does not change where it leads
_MAX_ENTRIES, _MAX_COPY_BYTES = 3_000, 2**27
# Python's audit events, each with the positions of the paths that it changes.
_ON_NAMES = {"os.remove": [0], "os.rename": [0, 1], "os.symlink": [1], "os.link": [1]}
_ON_CONTENTS = "mkdir rmdir truncate chmod chown utime setxattr removexattr".split()
_EVENTS = {"open", "shutil.rmtree", "sqlite3.connect", "os.scandir", *_ON_NAMES}
_EVENTS |= {f"os.{name}" for name in _ON_CONTENTS}
_REFUSAL = (
    "Inspector holds back this program's writes, and here it can do so only by a path relative to "
    "the working folder. Give such a path, or --writable FOLDER to change the real files"
)
_thread = threading.local()


def build(layer: Layer) -> None:
    _fill(layer, layer.files, "/")
    caches, here = library_caches(), layer.working_folder
    hub = caches.get("HF_HOME", f"{caches.get('XDG_CACHE_HOME', here)}/huggingface")
    # Libraries resolve the paths of their caches, which must not lead them out of the mirror.
    for real in [here, temporary_folder(), *caches.values(), f"{hub}/hub", f"{hub}/datasets"]:
        for each in filter(os.path.exists, map(str, [*reversed(Path(real).parents), real])):
            if not os.path.lexists(path := layer.inside(each)):  # its folder cannot be listed
                os.symlink(link_target(layer, each), path)
            own(layer, path)
    with contextlib.suppress(OSError):
        os.symlink(layer.inside(temporary_folder()), layer.temporary_link)
        for path in layer.writable:  # Landlock can allow only what exists
            if not (is_within(path, [here]) or os.path.exists(path)):
                Path(path).touch()
    scale = 1 if layer.kind == "mirror" else 16  # without Landlock, only a copy is safe
    entries, room, files = _MAX_ENTRIES * scale, _MAX_COPY_BYTES * scale, []
    links = filter(_is_ours, Path(layer.inside(here)).iterdir())
    trees = [list(itertools.islice(_tree(str(link)), entries + 1)) for link in links]
    for tree in sorted(trees, key=len):
        if (entries := entries - len(tree)) >= 0:  # else it is a data set, and stays one link
            files += [own(layer, path, follow=False) for path in tree]
    if "IPython" in sys.modules:  # where people edit a module and reload it
        files = [path for path in files if not path.endswith(".py")]
    for path in sorted(filter(os.path.isfile, filter(_is_ours, files)), key=os.path.getsize):
        if (room := room - os.path.getsize(path)) >= 0 and os.access(path, os.R_OK):
            own(layer, path)


def enter(layer: Layer) -> None:
    if layer.kind == "mirror":
        kernel.deny_writes_outside([*allowed_paths(layer), "/dev/stdout", "/dev/stderr"])
    os.environ.update({name: layer.inside(path) for name, path in library_caches().items()})
    os.environ["HF_XET_CACHE"] = f"{layer.folder}/xet"  # compiled code writes there
    link = layer.temporary_link
    temporary = link if os.path.islink(link) else layer.inside(temporary_folder())
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    for name in sys.modules.keys() & {"huggingface_hub.constants", "datasets.config"}:
        importlib.reload(sys.modules[name])  # it has read those variables already


def allowed_paths(layer: Layer) -> list[str]:
    history = os.environ.get("IPYTHONDIR", os.path.expanduser("~/.ipython"))
    notebook = [realpath(history)] if "IPython" in sys.modules else []
    return [layer.folder, layer.cache, *layer.writable, *notebook, "/dev", "/proc"]


def install_hooks(layer: Layer) -> None:
    """Keep in the mirror each path that a program resolves, goes to or changes."""
    mirrored = [layer.working_folder, *map(layer.outside, library_caches().values())]

    def resolve(original: Function, filename: Any, **options: Any) -> Any:
        path = original(filename, **options)
        if not isinstance(path, str) or is_within(path, [sys.prefix, "/dev", "/proc"]):
            return path
        is_mirrored = is_within(os.path.abspath(filename), [layer.files, *mirrored])
        return layer.inside(layer.outside(path)) if is_mirrored else path

    def chdir(original: Function, path: Any) -> None:
        original(path)
        original(own(layer, layer.inside(layer.outside(os.getcwd()))))

    replace(os.path, "realpath", resolve)
    replace(os, "chdir", chdir)
    sys.addaudithook(functools.partial(_on_audit_event, layer))


def _on_audit_event(layer: Layer, event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or getattr(_thread, "is_copying", False):
        return
    if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return
    has_dir_fd = event not in ("open", "os.truncate") and type(args[-1]) is int and args[-1] > 0
    args = (".",) if args == (None,) else args  # scandir's default
    for given in (args[index] for index in _ON_NAMES.get(event, [0])):
        if has_dir_fd or not isinstance(given, str | bytes | os.PathLike):
            continue
        if is_within(path := os.path.abspath(os.fsdecode(given)), ["/dev", "/proc"]):
            continue
        if event == "os.scandir":  # a recursive search would pass over a folder that is a link
            if is_within(path := realpath(path), [layer.files]) and os.path.isdir(path):
                for name in os.listdir(path):
                    own(layer, f"{path}/{name}", follow=False)
            continue
        path = own(layer, path, event not in _ON_NAMES, event == "open" and args[2] & os.O_TRUNC)
        may_not_write = event == "sqlite3.connect" or (event == "os.mkdir" and os.path.exists(path))
        if (
            layer.kind == "mirror"
            and not may_not_write
            and not is_within(path, allowed_paths(layer))
        ):
            raise PermissionError(errno.EACCES, _REFUSAL, path)


def own(layer: Layer, path: str, follow: bool = True, truncate: bool = False) -> str:
    """Resolve a path, and replace each of our links on the way by a copy. Without `follow`, a link
    at the end is left, unless it is ours and stands for a folder."""
    parent, name = os.path.split(path.rstrip("/"))
    path = os.path.normpath(os.path.join(own(layer, parent), name)) if name else "/"
    if _is_ours(path) and (follow or os.path.isdir(path)):
        _copy_in(layer, path, truncate)
    elif follow and os.path.islink(path) and not os.path.islink(realpath(path)):
        return own(layer, os.path.join(os.path.dirname(path), os.readlink(path)), True, truncate)
    return path


def _copy_in(layer: Layer, link: str, truncate: bool) -> None:
    import fcntl  # Windows has none

    draft, _thread.is_copying = f"{layer.folder}/draft", True
    try:
        with open(f"{layer.folder}/draft.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another rank or thread may be at the same link
            if _is_ours(link) and os.path.isdir(link):
                shutil.rmtree(draft, ignore_errors=True)
                os.mkdir(draft)
                _fill(layer, draft, os.readlink(link).removeprefix(_OURS))
                os.unlink(link)
                os.rename(draft, link)
            elif _is_ours(link) and os.path.isfile(link):
                copy = f"{draft}.file"
                Path(copy).write_bytes(b"") if truncate else shutil.copy2(link, copy)
                os.rename(copy, link)
    finally:
        _thread.is_copying = False


def _fill(layer: Layer, folder: str, real: str) -> None:
    for name in os.listdir(real) if os.access(real, os.R_OK) else ():
        os.symlink(link_target(layer, os.path.join(real, name)), f"{folder}/{name}")


def link_target(layer: Layer, real: str) -> str:
    """What stands for a real path. The user's own links are made to stay in the mirror."""
    if os.path.islink(real):
        return layer.inside(target) if os.path.isabs(target := os.readlink(real)) else target
    return real if layer.lets_through(real) else _OURS + real


def _is_ours(path: str | Path) -> bool:
    return os.path.islink(path) and os.readlink(path).startswith(_OURS)


def _tree(path: str) -> Iterator[str]:
    yield path
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            yield from _tree(entry.path) if entry.is_dir(follow_symlinks=False) else [entry.path]
