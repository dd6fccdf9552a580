"""The cores and the memory that this machine lets us use."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# A container's limit, usage and statistics under cgroup v2 and v1. psutil sees only the host's.
_CGROUPS = (
    ("/sys/fs/cgroup", "", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def free_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *_container_room()])


def _container_room() -> Iterator[int]:
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = dict(line.split(":", 2)[1:] for line in lines)
        for root, controller, limit, usage, reclaimable in _CGROUPS:
            group = Path(own.get(controller, "/").lstrip("/"))
            # A batch scheduler sets its limit on a parent group.
            for folder in (Path(root, each) for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit
                    words = (folder / "memory.stat").read_text().split()
                    cache = int(dict(zip(words[::2], words[1::2], strict=True))[reclaimable])
                    used = int((folder / usage).read_text()) - cache
                    yield int((folder / limit).read_text()) - used
