"""Real ranks against played ones, over whole jobs: `whole_job.py FOLDER SCRIPT KIND...`.

A script is a module with `build(kind, device)`, whose last result is its step, and whose `main`
makes three. A real rank's peak is its allocator's, without Inspector.
"""

import gc
import importlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import oracle, rank_job, watching

TRIES = 3


def real_peaks(folder, ranks, script, kinds):
    """By kind and rank."""
    done = rank_job.torchrun(folder, ranks, __file__, folder, script.__name__, *kinds)
    assert done.returncode == 0, done.stderr
    peaks = [json.loads((folder / f"peaks-{rank}.json").read_text()) for rank in range(ranks)]
    return {kind: {rank: peaks[rank][kind] for rank in range(ranks)} for kind in kinds}


def played_peaks(folder, ranks, script, kind, rank=0):
    """Of this rank, and of all that are played with it."""
    flags = "--ranks", ranks, "--rank", rank, "--out", "out"
    done = watching.command(folder, *flags, script.__file__, kind)
    assert done.status == 0, done.stderr
    run = done.run
    return {rank: run.peak_bytes} | {row.rank: row.peak_bytes for row in run.ranks.itertuples()}


def main(folder, name, *kinds):
    script, peaks = importlib.import_module(name), {}
    dist.init_process_group("gloo")

    def peak_of(kind):
        def job():
            step = script.build(kind, torch.device("cpu"))[-1]
            rank_job.give_way_to_gloo()
            step(), step(), step()

        gc.collect()
        return oracle.watch(job).peak_bytes

    for kind in kinds:
        peaks[kind] = min(peak_of(kind) for _ in range(TRIES))
    Path(folder, f"peaks-{dist.get_rank()}.json").write_text(json.dumps(peaks))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
