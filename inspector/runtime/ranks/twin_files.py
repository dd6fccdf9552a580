"""The file of a rank that is not played is a copy of this rank's, made when the script opens it.

Evaluation often ends so: each rank writes `part-RANK.pkl`, and after a barrier rank 0 reads all.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from inspector.jobs.launching.meeting import current_meeting
from inspector.jobs.placement import Placement

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CLOCK_SECONDS = 0.02  # by which a file's time may lag


class TwinFiles:
    def __init__(self, placement: Placement) -> None:
        self._placement, self._since = placement, time.time() - _CLOCK_SECONDS

    def supply(self, path: str) -> None:
        meeting = current_meeting()  # its files are named by rank too, and must stay missing
        if os.path.lexists(path) or (meeting and path.startswith(f"{meeting.folder}{os.sep}")):
            return
        for own in own_paths(path, self._placement):
            with contextlib.suppress(OSError):
                if os.path.isfile(own) and os.stat(own).st_mtime >= self._since:
                    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                    shutil.copyfile(own, path)
                    return


def own_paths(path: str, placement: Placement) -> Iterator[str]:
    """The path with this rank's number in the place of another's, in its name or its folder's.

    A step's or an epoch's number is no rank's, and a script may probe for such a file.
    """
    start = len(os.path.dirname(os.path.dirname(path)))
    for number in re.compile(r"\d+").finditer(path, start):
        before, after = path[: number.start()], path[number.end() :]
        is_count = re.search(r"(?i)(epoch|step|iter\w*|checkpoint|ckpt|version|fold)\W?_?$", before)
        if placement.rank != int(number[0]) < placement.ranks and not is_count:
            width = len(number[0]) if number[0].startswith("0") else 1
            yield f"{before}{placement.rank:0{width}}{after}"


@functools.cache
def listen(current: Callable[[], TwinFiles | None]) -> None:
    """Python cannot take this hook out again. It does nothing while `current` gives None."""

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        is_read = event == "open" and not args[2] & _WRITES
        if is_read and isinstance(args[0], str | os.PathLike) and (files := current()):
            files.supply(os.fsdecode(args[0]))

    sys.addaudithook(on_event)
