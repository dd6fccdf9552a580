"""A new root, in which every folder is an overlay over the real one, or else is read-only."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from site import getsitepackages

from inspector.sandbox import kernel
from inspector.sandbox.layer import Layer, is_within, temporary_folder

_KERNEL = ("/proc", "/sys", "/dev")
_SYSTEM = (*_KERNEL, "/usr", "/etc", "/snap", "/run")
# These installed packages are read-only: their many files import more slowly from an overlay.
_LARGE = "torch transformers triton nvidia numpy scipy sympy pandas pyarrow torchvision".split()
_UNLIKELY = ("/tmp", "/var/lib", "/var/cache", "/opt")  # their folders count only if named
_MAX_ENTRIES, _MAX_FOLDER_ENTRIES, _MAX_COPY_BYTES = 3_000, 500, 2**20


def build(layer: Layer) -> None:
    """Move this process into the new root. Raises OSError where the system does not allow it."""
    root, here = f"{layer.folder}/root", layer.working_folder
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    mounts = {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), x.split(" ")[4]) for x in lines}
    named = [here, os.path.expanduser("~"), temporary_folder(), *_named_paths()]
    _claim_foreign(layer, named, sorted(each for each in mounts if not is_within(each, _SYSTEM)))
    kernel.unshare()
    for name in ("root", "work"):
        os.mkdir(f"{layer.folder}/{name}")
    _cover(layer, "/", mounts)
    for path in _KERNEL:
        kernel.bind(path, root + path, read_only=path == "/sys")
    for data in filter(Path.is_dir, Path("/dev/shm").glob("*")):  # shared memory is only files
        with contextlib.suppress(OSError):
            _cover(layer, str(data), mounts)
    # A socket cannot be reached through an overlay.
    for path in set(re.findall(r" (/.*)", os.fsdecode(Path("/proc/net/unix").read_bytes()))):
        with contextlib.suppress(OSError):
            if Path(path).is_socket():
                kernel.bind(path, root + os.path.realpath(path))
    for folder, name in itertools.product(map(os.path.realpath, getsitepackages()), _LARGE):
        if os.path.isdir(path := f"{folder}/{name}") and not os.path.islink(path):
            kernel.bind(path, root + path, read_only=True)
    for path in filter(os.path.isdir, [*layer.writable, layer.cache]):
        kernel.bind(path, root + path)
    # This hides all layers, and gives a run inside this one a real disk for its own.
    kernel.bind(f"{layer.folder}/inner", root + os.path.dirname(layer.folder))
    for path in (here, temporary_folder()):
        if os.access(path, os.W_OK) and not os.access(root + path, os.W_OK):
            raise OSError(errno.EROFS, "no overlay", path)
    kernel.bind(root, "/")


def _cover(layer: Layer, path: str, mounts: set[str]) -> None:
    """Show a real path in the new root, with the mounts below it."""
    target, upper = f"{layer.folder}/root{path}", layer.files + path
    below = {each for each in mounts if each != path and is_within(each, [path])}
    inner = {each for each in below if below.isdisjoint(map(str, Path(each).parents))}
    try:
        work = tempfile.mkdtemp(dir=f"{layer.folder}/work")
        kernel.mount_overlay(target, lowerdir=path, upperdir=_claim(layer, path), workdir=work)
    except OSError:
        if not below:
            kernel.bind(path, target, read_only=True)
            return
        # An ordinary user may not lay an overlay over a mount, so each entry gets its own.
        kernel.bind(upper, target)
        names = os.listdir(path if os.access(path, os.R_OK) else upper)
        inner = {os.path.join(path, name) for name in names}
    for each in sorted(inner):
        with contextlib.suppress(OSError):  # it may be another user's, or a disk that is gone
            if not os.path.lexists(shown := f"{layer.folder}/root{each}"):
                if _copy_if_small(layer, each):
                    continue
                os.mkdir(shown) if os.path.isdir(each) else Path(shown).touch()
            if each not in _KERNEL and (each in mounts or not _copy_if_small(layer, each)):
                _cover(layer, each, mounts)


def _claim_foreign(layer: Layer, named: list[str], mounts: list[str]) -> None:
    """Put in the layer what the user may change but does not own, as in a lab's shared folder.

    In a user namespace the kernel copies up only what has the user's own id and group. The search
    is bounded, so it begins at the paths that the program is known to name.
    """
    existing = (next(filter(os.path.isdir, [Path(p), *Path(p).parents])) for p in named)
    queue = collections.deque(dict.fromkeys([*map(os.path.realpath, existing), *mounts]))
    owns_all = os.geteuid() == 0 and "4294967295" in Path("/proc/self/uid_map").read_text()
    budget, seen, user = 0 if owns_all else _MAX_ENTRIES, set(queue), (os.geteuid(), os.getegid())
    while queue:
        with contextlib.suppress(OSError):
            if is_within(folder := queue.popleft(), _SYSTEM):
                continue
            if is_writable := os.access(folder, os.W_OK):
                _claim(layer, folder)
            for entry in itertools.islice(os.scandir(folder), min(budget, _MAX_FOLDER_ENTRIES)):
                is_folder = entry.is_dir(follow_symlinks=False)
                if not (is_folder or (is_writable and entry.is_file(follow_symlinks=False))):
                    continue
                budget, status = budget - 1, entry.stat()
                if (status.st_uid, status.st_gid) == user:
                    _claim(layer, folder)
                elif not is_folder:
                    _copy_if_small(layer, entry.path)
                elif entry.path not in seen and folder not in _UNLIKELY:
                    queue.append(entry.path)


def _named_paths() -> list[str]:
    """The paths in the command line, the environment, and small files that the command names."""
    words = [word.rpartition("=")[2] for word in sys.argv]
    for word in filter(os.path.isfile, words[:]):
        with contextlib.suppress(OSError), open(word, errors="replace") as file:
            words += re.findall(r"(?<![\w/:.])[~/][\w.@+/-]+", file.read(2**16))
    paths = map(os.path.expanduser, [*words, *os.environ.values()])
    return [os.path.abspath(path) for path in paths if "/" in path]


def _claim(layer: Layer, folder: str) -> str:
    if not os.path.isdir(upper := layer.files + folder):
        if not os.path.isdir(folder):
            raise NotADirectoryError(folder)
        _claim(layer, os.path.dirname(folder))
        os.mkdir(upper)
        os.chmod(upper, os.stat(folder).st_mode | 0o700)
    return upper


def _copy_if_small(layer: Layer, path: str) -> bool:
    """Copy a link, or a small file that the user may change. Says whether it is one."""
    is_small = os.path.isfile(path) and os.path.getsize(path) <= _MAX_COPY_BYTES
    is_copied = os.path.islink(path) or (is_small and os.access(path, os.R_OK | os.W_OK))
    if is_copied and not os.path.lexists(layer.files + path):
        shutil.copy2(path, _claim(layer, os.path.dirname(path)), follow_symlinks=False)
    return is_copied
