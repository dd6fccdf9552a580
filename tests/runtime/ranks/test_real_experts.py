"""Experts on real processes of torchrun's, on gloo."""

import sys

import pytest

from tests.support import expert_script, rank_job, whole_job
from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the oracle needs Linux's scheduler"),
]


@pytest.mark.parametrize(("ranks", "kind"), [(4, "fsdp"), (2, "gathered+checkpoint")])
def test_each_played_rank_needs_what_the_real_one_does(tmp_path, ranks, kind):
    real = whole_job.real_peaks(tmp_path, ranks, expert_script, [kind])[kind]
    played = whole_job.played_peaks(tmp_path, ranks, expert_script, kind)
    assert played == pytest.approx(real, rel=0.01)
    assert max(real.values()) > 1.05 * min(real.values())  # so twins would not do


def test_a_targets_split_experts_compute_what_whole_ones_do(tmp_path):
    done = rank_job.torchrun(tmp_path, 2, ROOT / "tests/support/split_experts_job.py")
    assert done.returncode == 0, done.stderr
