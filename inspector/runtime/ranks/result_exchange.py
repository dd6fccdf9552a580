"""Bringing the ranks' results together, once the script has ended and its groups may be gone.

They meet in the store that torchrun keeps for its workers, so they need no folder in common.
"""

from __future__ import annotations

import datetime
import json
import os
import time
import zlib
from typing import Any

import torch.distributed as dist

from inspector.jobs.placement import Placement
from inspector.results import rank_tables, schema

_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.05
_PIECE_BYTES = 2**22  # the store refuses 8 MiB


class RankResultExchange:
    """One rank's side of the exchange. Its methods raise `RuntimeError` if the store is gone."""

    def __init__(self, placement: Placement, store: dist.Store) -> None:
        self._placement, self._store = placement, store

    @classmethod
    def join(cls, placement: Placement) -> RankResultExchange | None:
        """Connect to torchrun's store. None under another launcher."""
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*address, timeout=datetime.timedelta(seconds=_PATIENCE_SECONDS))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(placement, dist.PrefixStore(f"inspector/{attempt}", store))

    def report(self, document: schema.RunDocument | None) -> None:
        row = document and rank_tables.rank_row(document)
        self._store.set(f"row/{self._placement.rank}", json.dumps(row))
        self._store.add("rows", 1)

    def summary(self, own: schema.RunDocument) -> Any:
        """For rank 0, the worst rank's document and all rows. None for the others."""
        rank, ranks, _ = self._placement
        keys = [f"row/{each}" for each in range(ranks)]
        if self._wait_for("rows", ranks) < ranks:
            keys = [key for key in keys if self._store.check([key])]
        rows = list(filter(None, map(json.loads, self._store.multi_get(keys))))
        worst = rank_tables.worst_rank(rows)
        if rank == 0:
            return (self._receive(worst) if worst else None) or own, rows
        if rank == worst:
            self._send(own)
        return None

    def _send(self, document: schema.RunDocument) -> None:
        data, key = zlib.compress(json.dumps(document).encode(), 1), f"run/{self._placement.rank}"
        starts = range(0, len(data), _PIECE_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", data[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
        self._store.add(key, len(starts))

    def _receive(self, rank: int) -> Any:
        if not (count := self._wait_for(key := f"run/{rank}", 1)):
            return None
        pieces = (self._store.get(f"{key}/{number}") for number in range(count))
        return json.loads(zlib.decompress(b"".join(pieces)))

    def _wait_for(self, counter: str, least: int) -> int:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (count := self._store.add(counter, 0)) < least and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return count
