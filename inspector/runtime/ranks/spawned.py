"""A further rank of a script that calls `torch.multiprocessing.spawn`, as a program."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from typing import Any


def words_for(
    function: Callable[..., object], index: str, args: tuple[Any, ...], folder: Path
) -> list[str]:
    """The command that makes this call, after it has imported the script as `spawn` does."""
    file = folder / "call"
    preparation = spawn.get_preparation_data("rank")
    del preparation["authkey"]  # it refuses to be pickled
    file.write_bytes(pickle.dumps(preparation) + pickle.dumps((function, args)))
    return [sys.executable, "-m", __name__, str(file), index]


def _main(path: str, index: str) -> None:
    with open(path, "rb") as file:
        spawn.prepare(pickle.load(file))
        function, args = pickle.load(file)
    function(int(index), *args)


if __name__ == "__main__":
    _main(*sys.argv[1:])
