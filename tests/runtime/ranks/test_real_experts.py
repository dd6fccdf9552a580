"""Experts on real processes of torchrun's, on gloo."""

import pytest

import inspector
from tests.support import expert_script, rank_job, watching
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


def peaks(folder, ranks, kind):
    """Each rank's, of real processes and of played ones."""
    words = expert_script.__file__, kind
    done = rank_job.torchrun(folder, ranks, "-m", "inspector", "watch", "--out", "real", *words)
    assert done.returncode == 0, done.stderr
    played = watching.command(folder, "--ranks", ranks, "--out", "out", *words).run
    runs = inspector.load(folder / "real"), played
    return [list(run.ranks.sort_values("rank")["peak_bytes"]) for run in runs]


@pytest.mark.parametrize(("ranks", "kind"), [(4, "plain"), (2, "gathered+checkpoint")])
def test_each_played_rank_needs_what_the_real_one_does(tmp_path, ranks, kind):
    real, played = peaks(tmp_path, ranks, kind)
    assert played == pytest.approx(real, rel=0.001)
    assert max(real) > 1.05 * min(real)  # so twins would not do


def test_a_targets_split_experts_compute_what_whole_ones_do(tmp_path):
    done = rank_job.torchrun(tmp_path, 2, ROOT / "tests/support/split_experts_job.py")
    assert done.returncode == 0, done.stderr
