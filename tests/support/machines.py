"""Running a command as an ordinary user, on a machine that allows more or less.

As a program, this file enters a user namespace as user 1000, takes away what the kind of machine
lacks, and becomes the command, which has no capabilities.
"""

import ctypes
import errno
import functools
import os
import struct
import subprocess
import sys
from pathlib import Path

# As on a desktop, in Docker, and on macOS.
NAMESPACES, LANDLOCK, NOTHING = "namespaces", "landlock", "nothing"
_LANDLOCK_CREATE_RULESET = 444


def on(machine, *command, disks=()):
    """The words that run a command there. Each of `disks` is a folder that becomes a mount."""
    words = [sys.executable, "-IS", __file__, machine, os.pathsep.join(map(str, disks))]
    return [*words, *map(str, command)]


@functools.cache
def can_pretend():
    has_landlock = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) > 0
    return has_landlock and subprocess.run(on(NOTHING, "true")).returncode == 0


def _become(machine, disks):
    libc, uid, gid = ctypes.CDLL(None), os.geteuid(), os.getegid()
    assert libc.unshare(0x10000000 | 0x20000) == 0
    for name, text in [("setgroups", "deny"), ("uid_map", f"1000 {uid} 1")]:
        Path("/proc/self", name).write_text(text)
    Path("/proc/self/gid_map").write_text(f"1000 {gid} 1")
    for disk in map(os.fsencode, filter(None, disks)):
        assert libc.mount(disk, disk, None, 0x1000, None) == 0
    os.chdir(os.getcwd())
    if machine != NAMESPACES:
        Path("/proc/sys/user/max_user_namespaces").write_text("0")
    if machine == NOTHING:
        # A seccomp filter: load the call's number, refuse it if it is Landlock's, else allow it.
        steps = [(0x20, 0, 0, 0), (0x15, 0, 1, _LANDLOCK_CREATE_RULESET)]
        steps += [(0x06, 0, 0, 0x50000 | errno.ENOSYS), (0x06, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
        assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    _, _machine, _disks, *_command = sys.argv
    _become(_machine, _disks.split(os.pathsep))
    os.execvp(_command[0], _command)
