"""This process's layer, and its requests to that layer's keeper."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inspector.results import files
from inspector.results.errors import InspectorError
from inspector.sandbox.layer import Layer

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

layer: Layer | None = None


def current() -> Layer | None:
    return layer


def outside(path: str) -> str:
    """What a path in a mirror stands for."""
    return layer.outside(path) if layer and path else path


def real_path(path: str | os.PathLike[str]) -> str:
    return outside(os.path.realpath(path))


def connect(address: str) -> Connection:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(address)
        return trusted(peer)


def trusted(peer: socket.socket) -> Connection:
    """Refuse another user: Linux's addresses are open to all, and what comes is unpickled."""
    from multiprocessing.connection import Connection

    if sys.platform == "linux":
        _, uid, _ = struct.unpack("3I", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != os.geteuid():
            raise PermissionError("another user is at the sandbox's address")
    peer.setblocking(True)  # whatever default the program has set
    return Connection(peer.detach())


def ask(*request: Any, connection: Connection | None = None) -> Any:
    """Call a method of the keeper's, by its name."""
    try:
        connection = connection or connect(layer.address if layer else "")
        connection.send(request)
        answer = connection.recv()
    except (OSError, EOFError) as error:
        raise InspectorError("The sandbox's process has ended. Run the program again.") from error
    if isinstance(answer, InspectorError):
        raise answer
    return answer


def deliver(write: files.Writer, contents: dict[Path, bytes]) -> None:
    """Inspector's own results go to the real folder, and the program sees them too."""
    assert layer
    real = {path: Path(real_path(path.parent), path.name) for path in contents}
    with contextlib.suppress(InspectorError):
        write({p: data for p, data in contents.items() if not layer.lets_through(str(real[p]))})
    ask("deliver", write, {real[path]: data for path, data in contents.items()})


def leave() -> None:
    """Say what was held back, if this process is the last of those that entered."""
    with contextlib.suppress(InspectorError, OSError, ValueError):
        sys.stdout.flush()
        print(ask("leave", os.getpid()), end="", file=sys.stderr, flush=True)
