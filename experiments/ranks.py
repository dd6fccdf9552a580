"""Writes results/ranks.csv: real ranks on gloo against their allocators, and played ones."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from experiments.common import write_table
from tests.support import expert_script, pipeline_script, rank_job, rank_script, whole_job

KINDS = {
    2: ("ddp", "fsdp", "fsdp2", "tp"),
    4: ("ddp", "fsdp", "fsdp2", "tp", "fsdp2+hybrid+bf16", "2d"),
}
PIPELINES = (
    "GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble", "GPipe+traced",
    "by_hand", "1F1B+fsdp",
)  # fmt: skip
EXPERTS = (
    "experts",
    "experts+gathered+checkpoint",
    "experts+padded",
    "experts+fixed",
    "experts+fsdp",
)
# On four ranks. These are compared over a whole job, from before the model is built.
WHOLE_JOBS = {pipeline_script: PIPELINES, expert_script: EXPERTS}


def row_of(kind: str, ranks: int, rank: int, real: int, played: int, **step: int) -> dict[str, Any]:
    return {
        "wrapping": kind,
        "ranks": ranks,
        "rank": rank,
        "allocator_peak_bytes": step.get("truth"),
        "tracked_peak_bytes": step.get("tracked"),
        "real_total_bytes": real,
        "played_total_bytes": played,
        "played_error_percent": round(100 * (played / real - 1), 4),
    }


def steady_steps(folder: Path, ranks: int, kinds: Sequence[str]) -> Iterator[dict[str, Any]]:
    for (kind, rank), (run, truth) in rank_job.measure(folder, ranks, kinds).items():
        played = whole_job.played_peaks(folder, ranks, rank_script, kind, rank)[rank]
        total = run.resident_bytes + truth
        yield row_of(kind, ranks, rank, total, played, truth=truth, tracked=run.peak_bytes)


def whole_jobs(folder: Path, script: ModuleType, kinds: Sequence[str]) -> Iterator[dict[str, Any]]:
    for kind, real in whole_job.real_peaks(folder, 4, script, kinds).items():
        played: dict[int, int] = {}
        for rank, peak in real.items():
            if rank not in played:
                played |= whole_job.played_peaks(folder, 4, script, kind, rank)
            yield row_of(kind, 4, rank, peak, played[rank])


def main() -> None:
    rows: list[dict[str, Any]] = []
    for ranks, kinds in KINDS.items():
        with tempfile.TemporaryDirectory() as name:
            rows += steady_steps(Path(name), ranks, kinds)
    for script, whole_kinds in WHOLE_JOBS.items():
        with tempfile.TemporaryDirectory() as name:
            rows += whole_jobs(Path(name), script, whole_kinds)
    write_table("ranks", rows)


if __name__ == "__main__":
    main()
