"""Which rank of how many this process is. It needs no torch, because a script comes first."""

from __future__ import annotations

import os
from typing import NamedTuple

from inspector.results.errors import InspectorError

MAX_RANKS = 65_536
_GPUS_PER_NODE = 8


class Placement(NamedTuple):
    rank: int
    ranks: int
    per_node: int = 1

    @property
    def local_rank(self) -> int:
        return self.rank % self.per_node

    def variables(self) -> dict[str, str]:
        """The environment variables that torchrun sets, and that scripts and trainers read."""
        numbers = {
            "RANK": self.rank,
            "WORLD_SIZE": self.ranks,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.per_node,
            "GROUP_RANK": self.rank // self.per_node,
            "GROUP_WORLD_SIZE": self.ranks // self.per_node,
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": self.ranks,
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RESTART_COUNT": 0,
        }
        names = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "none"}
        return {name: str(number) for name, number in numbers.items()} | names


def launched() -> Placement | None:
    """The placement that torchrun or srun has given this process, if there are other ranks."""
    for names in (
        ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE"),
    ):
        rank, ranks, per_node = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and ranks.isdecimal() and int(ranks) > 1:
            return Placement(int(rank), int(ranks), int(per_node) if per_node.isdecimal() else 1)
    return None


def choose_placement(ranks: int | None, rank: int | None, gpus: int | None) -> Placement | None:
    """Check --ranks and --rank. A node has as many ranks as divide the job, up to `gpus` or 8."""
    if ranks is None:
        if rank is not None:
            raise InspectorError("--rank is one of several. Say how many, as in --ranks 8.")
        return None
    if launched():
        raise InspectorError(
            "--ranks plays one rank in one process, but a launcher has started several, or RANK "
            "and WORLD_SIZE are set. Leave out either --ranks or the launcher."
        )
    if not 1 <= ranks <= MAX_RANKS:
        raise InspectorError(f"Cannot play {ranks} ranks. Give --ranks from 1 to {MAX_RANKS:,}.")
    if not 0 <= (rank or 0) < ranks:
        raise InspectorError(
            f"There is no rank {rank} in a world of {ranks} ranks. Give --rank from 0 to "
            f"{ranks - 1}, or more --ranks."
        )
    return Placement(rank or 0, ranks, ranks_per_node(ranks, gpus))


def ranks_per_node(ranks: int, gpus: int | None = None) -> int:
    return max(n for n in range(1, (gpus or _GPUS_PER_NODE) + 1) if ranks % n == 0)


def spans_nodes() -> bool:
    """Whether a launcher has started this job's ranks on more than one machine."""
    placement = launched()
    if placement and "LOCAL_WORLD_SIZE" in os.environ:
        return placement.ranks > placement.per_node
    return bool(placement) and os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"
