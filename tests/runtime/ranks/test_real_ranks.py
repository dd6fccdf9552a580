"""Processes of torchrun's on gloo, against their allocators and against played ranks."""

import json
import sys

import pytest

import inspector
from tests.support import pipeline_script, rank_job, rank_script, watching, whole_job
from tests.support.paths import ROOT
from tests.support.rank_script import LAYERS, ROOT_BYTES, WEIGHT_BYTES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the oracle needs Linux's scheduler"),
]


def weights_of_a_rank(kind, ranks):
    if kind == "tp":
        return ROOT_BYTES + LAYERS * rank_script.BLOCK_BYTES // ranks
    return WEIGHT_BYTES // {"ddp": 1, "fsdp2+hybrid+bf16": ranks // 2}.get(kind, ranks)


@pytest.mark.parametrize(
    ("ranks", "kinds"),
    [(2, ["ddp", "fsdp", "fsdp2", "tp"]), (4, ["ddp", "fsdp2", "tp", "fsdp2+hybrid+bf16"])],
)
@pytest.mark.timeout(600)
def test_each_rank_equals_its_allocator_and_its_played_twin(tmp_path, ranks, kinds):
    measured = rank_job.measure(tmp_path, ranks, kinds)
    for (kind, rank), (run, truth) in measured.items():
        weights = weights_of_a_rank(kind, ranks)
        assert (kind, rank, run.peak_bytes) == (kind, rank, truth)
        assert run.at_peak["parameter"] == weights
        assert 0 < run.at_peak["optimizer_state"] - 2 * weights < 100  # its counts of steps
        assert run.environment.items() >= {"rank": rank, "ranks": ranks, "played": False}.items()
    for kind in kinds:
        flags = "--ranks", ranks, "--rank", ranks - 1, "--out", "out"
        played = watching.command(tmp_path, *flags, rank_script.__file__, kind).run
        run, truth = measured[kind, ranks - 1]
        assert played.peak_bytes == pytest.approx(run.resident_bytes + truth, rel=0.001), kind


@pytest.mark.parametrize(
    "kinds",
    [["1F1B+fsdp"], ["GPipe", "Interleaved1F1B", "ZBVZeroBubble"], ["by_hand", "GPipe+traced"]],
    ids=["fsdp", "schedules", "front ends"],
)
@pytest.mark.timeout(600)
def test_each_played_stage_has_its_real_ranks_peak(tmp_path, kinds):
    for kind, real in whole_job.real_peaks(tmp_path, 4, pipeline_script, kinds).items():
        played = whole_job.played_peaks(tmp_path, 4, pipeline_script, kind)
        expected = {rank: real[rank] for rank in ((0, 2) if "fsdp" in kind else real)}
        assert played == pytest.approx(expected, rel=0.01), kind


def test_watch_under_torchrun_shows_the_worst_rank_once(tmp_path):
    flags = "--out", "out", "--html", "worst.html"
    done = rank_job.torchrun(
        tmp_path, 2, "-m", "inspector", "watch", *flags, rank_script.__file__, "ddp"
    )
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "run-0.json",
        "run-1.json",
    ]
    assert done.stdout.count("Alive at the peak") == 1 and "on cpu, rank 1 of 2" in done.stdout
    assert "Ranks: the worst is 1" in done.stdout and "MiB activation" in done.stdout
    assert (tmp_path / "worst.html").exists()
    ranks = inspector.load(tmp_path / "out").ranks
    assert list(ranks["communication"]) == list(ranks["parameter"]) == [WEIGHT_BYTES] * 2
    # The last rank has three rows for two.
    assert ranks["activation"][1] == pytest.approx(1.5 * ranks["activation"][0], abs=8)


def test_track_under_torchrun(tmp_path):
    target = f"{ROOT}/examples/tiny_gpt.py:build"
    flags = "--set", "layers=2", "--seq", "32", "--shard", "fsdp", "--json"
    done = rank_job.torchrun(tmp_path, 2, "-m", "inspector", "track", target, *flags)
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)["ranks"]
    assert first["at_peak"] == second["at_peak"] and first["at_peak"]["communication"] > 0


def test_a_rank_that_fails_says_so_and_ends_the_job(tmp_path):
    (tmp_path / "train.py").write_text(
        watching.PRELUDE
        + "torch.distributed.init_process_group('gloo')\ntrain()\n"
        + "assert torch.distributed.get_rank() == 0, 'my fault'\ntorch.distributed.barrier()\n"
    )
    done = rank_job.torchrun(tmp_path, 2, "-m", "inspector", "watch", "--out", "out", "train.py")
    assert done.returncode == 1 and "rank 1 of 2: failed after 1 optimizer step" in done.stdout
    assert "my fault" in inspector.load(tmp_path / "out" / "run-1.json").notices[0]
