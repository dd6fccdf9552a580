"""Finding played ranks that wait for each other.

A rank that waits says so in a file, and counts there how often it has looked in vain. Ranks are
stuck if each waits only for others of them, and has looked again since all were seen waiting.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from inspector.results.errors import InspectorError

_LOOK_SECONDS = 0.1


class Wait(NamedTuple):
    ranks: Sequence[int]  # any of them can end it
    text: str = ""  # as in "train.py:7 waits for a message from rank 1"
    may_give_up: bool = False


class _Record(NamedTuple):
    wait: Wait
    began: int
    looks: int


class DeadlockFinder:
    """For one wait of one rank."""

    def __init__(self, rank: int, wait: Wait, path_of: Callable[[int], Path]) -> None:
        self._rank, self._path_of = rank, path_of
        self._own = _Record(wait, time.monotonic_ns(), 0)
        self._looked_at = time.monotonic()
        self._suspects: dict[int, _Record] = {}

    def must_give_up(self) -> bool:
        """Call it after each look in vain. It raises if the ranks are stuck and none can go on."""
        if time.monotonic() < self._looked_at + _LOOK_SECONDS:
            return False
        self._looked_at, self._own = time.monotonic(), self._own._replace(looks=self._own.looks + 1)
        (draft := self._path_of(self._rank).with_suffix(".draft")).write_text(json.dumps(self._own))
        draft.rename(self._path_of(self._rank))
        records = self._waiting_ranks()
        if _beginnings(records) != _beginnings(self._suspects):
            self._suspects = records
        # A record is written after its look, so only the second new one is of a later look.
        if not records or any(
            records[r].looks < was.looks + 2 for r, was in self._suspects.items()
        ):
            return False
        if any(each.wait.may_give_up for each in records.values()):
            return self._own.wait.may_give_up
        waits = "".join(f"\n  rank {rank}: {records[rank].wait.text}" for rank in sorted(records))
        raise InspectorError(
            f"The ranks wait for each other, so the job would hang:{waits}\nPut their calls in "
            "an order that matches, or post a send and a receive together with batch_isend_irecv."
        )

    def close(self) -> None:
        if self._own.looks:
            self._path_of(self._rank).unlink(missing_ok=True)

    def _waiting_ranks(self) -> dict[int, _Record]:
        """This rank and all on which it depends, or none if any of them is at work."""
        records, ranks = {self._rank: self._own}, list(self._own.wait.ranks)
        for rank in ranks:  # it grows
            if rank not in records:
                try:
                    wait, *counts = json.loads(self._path_of(rank).read_bytes())
                except FileNotFoundError:
                    return {}
                records[rank] = _Record(Wait(*wait), *counts)
                ranks += records[rank].wait.ranks
        return records


def _beginnings(records: dict[int, _Record]) -> dict[int, int]:
    return {rank: each.began for rank, each in records.items()}
