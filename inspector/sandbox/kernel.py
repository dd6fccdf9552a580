"""The Linux system calls that Python lacks: namespaces, mounts and Landlock."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

# These numbers are the same on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_CLONE_NEWNS, _CLONE_NEWUSER, _MS_REC, _MS_PRIVATE = 0x20000, 0x10000000, 0x4000, 0x40000
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE, _OPEN_TREE_CLONE, _FROM_FD = -100, 0x1000, 0x8000, 1, 4
_PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION, _RESTRICT_ALL_THREADS = 38, 0x20080522, 8
_WRITE_FILE, _MAKE_AND_REMOVE, _REFER, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000


def _call(name: str, *arguments: int | str | bytes | None) -> int:
    encoded = (os.fsencode(each) if isinstance(each, str) else each for each in arguments)
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in encoded]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), name)(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def unshare() -> None:
    """Give this process mounts of its own. Only root needs no user namespace for that."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)


def join_namespaces(paths: Iterable[str]) -> None:
    for file in [open(path, "rb") for path in paths]:  # noqa: SIM115 - the first hides the rest
        with file:
            _call("setns", file.fileno(), 0)
    if os.geteuid():  # a new user namespace gives every capability, which the program never had
        _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def mount_overlay(target: str, **folders: str) -> None:
    """Mount an overlay, by its folders' descriptors: a comma in a path would end the option."""
    opened = {name: os.open(path, os.O_PATH) for name, path in folders.items()}
    options = "".join(f"{name}=/proc/self/fd/{number}," for name, number in opened.items())
    try:
        _call("mount", "overlay", target, "overlay", 0, f"{options}userxattr,index=off")
    finally:
        for number in opened.values():
            os.close(number)


def bind(source: str, target: str, read_only: bool = False) -> None:
    """Bind a path with the mounts below it. If it cannot be made read-only, it is not mounted."""
    tree = _call("syscall", _OPEN_TREE, _AT_FDCWD, source, _OPEN_TREE_CLONE | _AT_RECURSIVE)
    attributes = struct.pack("4Q", read_only, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, 32)
    _call("syscall", _MOVE_MOUNT, tree, "", _AT_FDCWD, target, _FROM_FD)
    os.close(tree)


def deny_writes_outside(paths: Iterable[str]) -> None:
    """Deny writes for good, to children too. Before Linux 7.0, not to threads that exist now."""
    version = _call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1)
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _MAKE_AND_REMOVE | (_REFER if version >= 2 else 0)
    rules = _call("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("Q", on_folders), 8, 0)
    for path in paths:
        if os.path.isdir(path) or os.path.isfile(path):
            number = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", on_folders if os.path.isdir(path) else on_files, number)
            _call("syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
            os.close(number)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, rules, _RESTRICT_ALL_THREADS if version >= 8 else 0)
    os.close(rules)
