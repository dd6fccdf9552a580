"""The few calls that need help to go in a layer as they would on the real disk."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from stat import S_IWUSR
from typing import Any

from inspector.patching import Function, replace, replace_on_import
from inspector.results.errors import InspectorError
from inspector.sandbox import client, mirror
from inspector.sandbox.layer import Layer, is_within


def install(has_writable: bool) -> None:
    if has_writable:
        replace(os, "mkdir", _on_empty_folder)
        replace(os, "rmdir", _on_empty_folder)
        replace(shutil, "rmtree", _rmtree)
    for name in ("rename", "replace"):
        replace(os, name, _rename)
    saving = dict.fromkeys(["torch.serialization:save", "safetensors.torch:save_file"], _save)
    replace_on_import({**saving, "huggingface_hub.file_download:hf_hub_download": _download})


def _is_writable_folder(path: Any) -> bool:
    """Whether --writable names it: a mount or a link, which can be emptied but not removed."""
    layer = client.current()
    return bool(layer and os.path.isdir(path) and client.real_path(path) in layer.writable)


def _on_empty_folder(original: Function, path: Any, *args: Any, **options: Any) -> None:
    if options.get("dir_fd") or not _is_writable_folder(os.fsdecode(path)) or os.listdir(path):
        original(path, *args, **options)


def _rmtree(original: Function, path: Any, *args: Any, **options: Any) -> None:
    is_whole = _is_writable_folder(os.fsdecode(path))
    original(client.real_path(os.fsdecode(path)) if is_whole else path, *args, **options)


def _rename(original: Function, src: Any, dst: Any, **folders: Any) -> None:
    """Rename, by copying where Linux refuses: between overlays, and for an older folder."""
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folders.values()):
            raise
        if os.path.islink(src) or not os.path.isdir(src):
            shutil.copy2(src, draft := tempfile.mktemp(dir=Path(dst).parent), follow_symlinks=False)
            original(draft, dst)
            os.unlink(src)
            return
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(dst)  # it fails where the rename would
        os.mkdir(dst, os.stat(src).st_mode)
        for name in os.listdir(src):
            _rename(original, os.path.join(src, name), os.path.join(dst, name))
        os.rmdir(src)


def _save(original: Function, /, *args: Any, **options: Any) -> Any:
    make_way(args[1] if len(args) > 1 else options.get("f", options.get("filename")))
    return original(*args, **options)


def make_way(file: Any) -> None:
    """Let compiled code replace a file, which in the layer may be a link or a colleague's."""
    if (layer := client.current()) and isinstance(file, str | os.PathLike):
        sys.audit("open", file, "w", os.O_WRONLY | os.O_TRUNC)
        path = os.path.realpath(file)
        if layer.kind == "overlay" and not layer.lets_through(path) and os.path.isfile(path):
            with contextlib.suppress(OSError):
                os.unlink(path)


def _download(original: Function, *args: Any, **options: Any) -> Any:
    """The keeper lets a download out at the end, unless the program has changed it since."""
    start, result = time.time() - 0.01, original(*args, **options)  # files' clocks lag
    if isinstance(result, str):
        paths = [Path(result)]
        while paths[-1].is_symlink():  # in the Hub's cache, to a blob
            paths.append(paths[-1].parent / paths[-1].readlink())
        if not options.get("local_dir"):
            repository = Path(result.rpartition("/snapshots/")[0])
            paths += [*repository.glob("refs/**/*"), *repository.glob(".no_exist/**/*")]
        with contextlib.suppress(InspectorError, OSError):
            new = [path for path in paths if path.lstat().st_ctime >= start]
            client.ask("note_downloads", [f"{client.real_path(p.parent)}/{p.name}" for p in new])
    return result


def files_open_for_writing() -> dict[int, str]:
    """The files open for writing, such as a notebook's log. Not stdout, which the user chose."""
    links = [link for link in Path("/proc/self/fd").glob("*") if link.is_file()]
    paths = {int(link.name): os.readlink(link) for link in links if link.lstat().st_mode & S_IWUSR}
    streams = {paths.get(1), paths.get(2)}
    return {number: path for number, path in paths.items() if path not in streams}


def reopen_in_layer(layer: Layer, opened: dict[int, str]) -> None:
    import fcntl  # Windows has none

    for number, path in opened.items():
        with contextlib.suppress(OSError):  # it may have been deleted
            if not is_within(path, mirror.allowed_paths(layer)):
                flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                diverted = os.open(layer.inside(path), flags)
                os.lseek(diverted, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(diverted, number, os.get_inheritable(number))
                os.close(diverted)
