"""Reading a stranger's pickle in a child process, with limits on its memory and its time."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import sys
import time
import zlib
from concurrent import futures
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import psutil

from inspector.loading.snapshots import plain_data
from inspector.loading.snapshots.plain_data import UnreadableError
from inspector.results.errors import InspectorError
from inspector.results.sizes import format_size

MAX_BYTES = 512 * 2**20
# The limits grow with the pickle, so that a small one is refused quickly.
MIN_MEMORY, _MEMORY_PER_BYTE, _MAX_MEMORY = 256 * 2**20, 64, 4 * 2**30
MIN_SECONDS, _SECONDS_PER_MIB = 10, 2
_POLL_SECONDS = 0.02
_GZIP, _PROTOCOL = b"\x1f\x8b", b"\x80"


def is_pickle(path: Path) -> bool:
    """Whether the file begins, once unpacked, as a pickle of protocol 2 or later does."""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if path.is_file():  # a pipe can be read only once
            with _opened(path) as file:
                return file.read(1) == _PROTOCOL
    return False


def read_pickle(path: Path) -> dict[str, Any]:
    """What `plain_data` makes of the file."""
    try:
        with _opened(path) as file:
            content = file.read(MAX_BYTES + 1)
    except EOFError as error:
        raise UnreadableError("it is cut off") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableError(f"its compression is damaged ({error})") from error
    except OSError as error:
        raise UnreadableError(str(error.strerror)) from error
    if len(content) > MAX_BYTES:
        raise UnreadableError(f"it unpacks to more than the limit of {format_size(MAX_BYTES)}")
    data: dict[str, Any] = json.loads(_output_of_child(content))
    if "refusal" in data:
        raise UnreadableError(data["refusal"])
    return data


def _opened(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP
    return gzip.open(path) if is_compressed else path.open("rb")


def _output_of_child(content: bytes) -> bytes:
    """Run `plain_data`. Its memory is watched from here, as only Linux could enforce an rlimit."""
    memory = min(MIN_MEMORY + _MEMORY_PER_BYTE * len(content), _MAX_MEMORY)
    seconds = MIN_SECONDS + _SECONDS_PER_MIB * len(content) / 2**20
    # It finds pydantic where we did, and runs no site's start-up code.
    command = [sys.executable, "-S", "-P", plain_data.__file__, str(seconds)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
    start = time.monotonic()
    try:
        child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
    except OSError as error:
        raise InspectorError(
            f"Cannot start {sys.executable} to read a snapshot: {error.strerror}. Load it from a "
            "Python that can start processes."
        ) from error
    with child, futures.ThreadPoolExecutor(1) as pool:
        try:
            talk = pool.submit(child.communicate, content)
            while futures.wait([talk], _POLL_SECONDS).not_done:
                if _resident_bytes(child.pid) > memory:
                    raise UnreadableError(
                        f"it takes more than the limit of {format_size(memory)} of memory"
                    )
        finally:
            child.kill()
    output, errors = talk.result()
    if child.returncode and time.monotonic() - start > seconds:
        raise UnreadableError(f"it takes more than the limit of {seconds:.0f} seconds")
    if child.returncode:
        last = errors.decode(errors="replace").strip().rpartition("\n")[2]
        cause = plain_data.printable(last[:200]) or f"status {child.returncode}"
        raise UnreadableError(f"the process that reads it crashed ({cause})")
    return output


def _resident_bytes(pid: int) -> int:
    """A process's memory, and its children's: on Windows, a venv's Python starts the real one."""
    try:
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children()))
    except psutil.Error:  # it has just ended
        return 0
