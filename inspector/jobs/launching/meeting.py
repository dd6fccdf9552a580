"""How the played ranks of one job keep in step: through a folder, in the layer that they share.

They wait for each other at barriers, and get each other's broadcasts. A rank that has ended is
never waited for, and of two that wait, the one that has passed fewer barriers goes on. A stage is
a rank that exchanges messages with the watched one, or with another stage. It can be summoned at
any time, and then catches up.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from inspector.jobs.launching.deadlocks import DeadlockFinder, Wait

VARIABLE = "INSPECTOR_MEETING"
PATIENCE_SECONDS = 300  # for one barrier. Each rank's own run is bounded, unless it hangs
STAGE_PATIENCE_SECONDS = 1800  # as torch's own. A stage waits for the work of all the others
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.0005, 0.01
_MAX_KEPT, _MAX_KEPT_BYTES = 1000, 2**26  # of the broadcasts for ranks that may yet be summoned

_current: list[Meeting | None] = []
_waited = [0.0]


def own_seconds() -> float:
    """A clock that stands still while this process waits for another rank."""
    return time.monotonic() - _waited[0]


def current_meeting() -> Meeting | None:
    """This process's side of its job's meeting, while the job has several played ranks."""
    if not _current:
        text = os.environ.get(VARIABLE)
        _current.append(Meeting(*json.loads(text)) if text else None)
    meeting = _current[0]
    return meeting if meeting and meeting.process == os.getpid() else None


def attend(meeting: Meeting | None) -> None:
    _current[:] = [meeting]


class Meeting:
    """`ranks` are played from the start. The first is the watched one, and ends the others.

    A rank that `is_late` runs its script only once the first has joined its group.
    """

    def __init__(self, folder: str, rank: int, ranks: Sequence[int], is_late: bool = False) -> None:
        self.folder, self.rank, self.is_late = Path(folder), rank, is_late
        self.early_ranks = list(ranks)
        self.process, self.has_joined = os.getpid(), False
        self.while_waiting: Callable[[], object] = bool
        self.has_threads = False  # that send, so a wait of this rank's does not hold all of it up
        self._barriers = self._kept = self._kept_bytes = 0
        self._broadcasts: collections.Counter[str] = collections.Counter()

    @property
    def is_first(self) -> bool:
        return self.rank == self.early_ranks[0]

    @property
    def ranks(self) -> list[int]:
        """All that are played so far."""
        return list(dict.fromkeys([*self.early_ranks, *self.stages]))

    @property
    def stages(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(map(int, os.listdir(self.folder / "stages")))
        return []

    def add_stage(self, rank: int) -> bool:
        """Says whether it is new. Of several ranks that add it, only one is told so."""
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            (self.folder / "stages").mkdir(exist_ok=True)
            (self.folder / "stages" / str(rank)).touch(exist_ok=False)
            return True
        return False

    @property
    def others(self) -> list[int]:
        return [rank for rank in self.ranks if rank != self.rank]

    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps([str(self.folder), self.rank, self.early_ranks, self.is_late])}

    def path(self, rank: int, name: str) -> Path:
        return self.folder / f"{rank}.{name}"

    def hold_lock(self) -> int:
        """A descriptor, which shows the others that this rank lives for as long as it is open."""
        import fcntl  # Windows has none

        descriptor = os.open(draft := self.path(self.rank, "locking"), os.O_CREAT | os.O_WRONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        draft.rename(self.path(self.rank, "lock"))
        return descriptor

    def lives(self, rank: int) -> bool:
        """Whether its process does, or is yet to come."""
        import fcntl

        try:
            with self.path(rank, "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return self.folder.is_dir()
        except BlockingIOError:
            return True
        return False

    def has_left(self, rank: int) -> bool:
        return self.path(rank, "left").exists() or not self.lives(rank)

    def is_busy(self, rank: int) -> bool:
        """Whether it is played, and has neither left nor gone ahead to a barrier."""
        return rank in self.ranks and not self._is_past(rank, self._barriers + 1)

    def barriers_of(self, rank: int) -> int:
        """How many it has reached."""
        return int(self.read(self.path(rank, "barriers")) or 0)

    def _is_past(self, rank: int, barrier: int) -> bool:
        is_aside = self.path(rank, "aside").exists() and rank not in self.stages
        return is_aside or self.barriers_of(rank) >= barrier or self.has_left(rank)

    @contextlib.contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Hold up no other rank, unless one makes this a stage."""
        self.write(self.path(self.rank, "aside"))
        try:
            yield
        finally:
            self.path(self.rank, "aside").unlink(missing_ok=True)

    def leave(self, rank: int | None = None, ending: str = "") -> None:
        """From now on this rank, or that one, is not waited for."""
        if not (path := self.path(self.rank if rank is None else rank, "left")).exists():
            self.write(path, ending.encode())

    def ending_of(self, rank: int) -> str:
        """What it has said as it left, if anything."""
        return self.read(self.path(rank, "left")).decode()

    def dismiss(self) -> None:
        """End the other ranks."""
        self.write(self.folder / "dismissed")

    @property
    def is_dismissed(self) -> bool:
        return (self.folder / "dismissed").exists() or not self.lives(self.early_ranks[0])

    def barrier(self, line: str = "") -> None:
        self._barriers += 1
        self.write(self.path(self.rank, "barriers"), str(self._barriers).encode())
        # A rank that is failing must get past a barrier in `finally`, to show its own error.
        text, is_failing = f"{line} waits at a barrier", sys.exc_info()[1] is not None
        while not self.path(self.rank, "left").exists():
            rank = next((r for r in self.others if not self._is_past(r, self._barriers)), None)
            if rank is None:
                return
            if not self._wait_at_barrier(Wait([rank], text, is_failing)):
                if is_failing:
                    return
                self.leave(rank)

    def _wait_at_barrier(self, wait: Wait) -> bool:
        (rank,) = wait.ranks
        seconds = STAGE_PATIENCE_SECONDS if self.stages else PATIENCE_SECONDS
        return self.wait(lambda: self._is_past(rank, self._barriers), seconds, wait)

    def send(
        self, make: Callable[[], bytes], group: str = "", members: Iterable[int] | None = None
    ) -> None:
        """This rank's side of a broadcast. The first are kept for ranks that may be summoned."""
        path = self._next_broadcast(self.rank, group)
        others = self.others if members is None else {*self.others}.intersection(members)
        if not all(map(self.has_left, others)):
            self.write(path, make())
        elif self._kept < _MAX_KEPT and self._kept_bytes < _MAX_KEPT_BYTES:
            data = make()
            self._kept, self._kept_bytes = self._kept + 1, self._kept_bytes + len(data)
            self.write(path, data if self._kept_bytes < _MAX_KEPT_BYTES else b"")

    def receive(self, source: int = 0, group: str = "") -> bytes:
        """What rank 0 or a stage has sent. Nothing from another, or if it has gone another way."""
        path = self._next_broadcast(source, group)
        if source and not {source, self.rank} <= {*self.stages}:
            return b""
        wait = Wait([source], may_give_up=True)
        self.wait(lambda: path.exists() or not self.is_busy(source), wait=wait)
        return self.read(path)

    def _next_broadcast(self, source: int, group: str) -> Path:
        self._broadcasts[route := f"{source}.broadcast.{group}"] += 1
        return self.folder / f"{route}.{self._broadcasts[route]}"

    def deliver(self, result: Any, ending: str = "") -> None:
        self.write(self.path(self.rank, "result"), json.dumps(result).encode())
        self.leave(ending=ending)

    def result_of(self, rank: int) -> Any:
        return json.loads(self.read(self.path(rank, "result")) or "null")

    def wait(
        self,
        is_over: Callable[[], bool],
        seconds: float = PATIENCE_SECONDS,
        wait: Wait | None = None,
    ) -> bool:
        """Says whether it is over. With `wait`, ranks that wait for each other are an error."""
        latest, pause, finder = time.monotonic(), _FIRST_POLL_SECONDS, None
        deadline = latest + seconds
        self.has_threads |= threading.current_thread() is not threading.main_thread()
        if wait and not self.has_threads:
            finder = DeadlockFinder(self.rank, wait, lambda rank: self.path(rank, "waiting"))
        try:
            while not is_over():
                if latest > deadline or (finder and not self.has_threads and finder.must_give_up()):
                    return False
                self.while_waiting()
                select.select([], [], [], pause)  # `time.sleep` is watched
                before, latest = latest, time.monotonic()
                _waited[0] += latest - before
                pause = min(2 * pause, _POLL_SECONDS)
        finally:
            if finder:
                finder.close()
        return True

    def read(self, path: Path) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return b""

    def write(self, path: Path, *parts: bytes | bytearray) -> None:
        """Another rank finds all of it or nothing."""
        draft = path.with_name(f"{path.name}.{self.rank}.draft")
        with contextlib.suppress(FileNotFoundError):  # the root has gone
            with draft.open("wb") as file:
                file.writelines(parts)
            draft.rename(path)
