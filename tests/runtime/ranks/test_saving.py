"""Saving as a played rank: what it keeps on the GPU, against the sizes of the weights."""

import json
import os
import subprocess
import sys

import pytest

from inspector.emulation.pretrained.holes import is_hole
from inspector.jobs.launching.meeting import Meeting
from inspector.jobs.placement import Placement
from inspector.runtime.ranks import twin_files
from inspector.runtime.ranks.twin_files import TwinFiles, own_paths
from tests.support import saving_script, script_oracle
from tests.support.rank_script import WEIGHT_BYTES


@pytest.mark.slow
@pytest.mark.starts_emulation
@pytest.mark.parametrize("extent", ["--steps all", "--rank 1 --steps 9"], ids=["both", "alone"])
def test_each_way_keeps_what_it_gathers(tmp_path, extent):
    flags = f"--gpu h100 --ranks 4 {extent}".split()
    words = [sys.executable, "-m", "inspector", "watch", *flags, saving_script.__file__]
    variables = script_oracle.environment("h100")
    done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kept = json.loads(done.stdout.splitlines()[0])
    copies = {"full_tensor": 1, "fsdp2 gathered": 3, "fsdp2 gathered to the host": 0}
    for kind in ("fsdp", "fsdp+orig"):
        ways = {"full model": 1, "full optimizer": 2, "sharded model": 1 / 4, "gathered": 3}
        ways |= {"offloaded model": 0, "offloaded optimizer": 0, "gathered to the host": 0}
        copies |= {f"{kind} {way}": count for way, count in ways.items()}
    assert kept == {name: count * WEIGHT_BYTES for name, count in copies.items()}
    assert ("Not reached: the other ranks" in done.stdout) == ("--rank" in extent)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "own"),
    [
        ("out/part_3.pkl", ["out/part_1.pkl"]),
        ("out/rank002/scores.json", ["out/rank001/scores.json"]),
        ("out/epoch_2_rank_3.pt", ["out/epoch_2_rank_1.pt"]),
        ("run2/out/checkpoint-3/weights.pt", []),
        ("out/part_4.pkl", []),
        ("out/part_1.pkl", []),
    ],
)
def test_another_ranks_file_is_named_as_this_ranks(path, own):
    assert list(own_paths(path, Placement(1, 4))) == own


def test_only_a_file_of_this_run_stands_for_another_ranks(tmp_path):
    (tmp_path / "old_0").write_text("the user's")
    os.utime(tmp_path / "old_0", (0, 0))
    (tmp_path / "new_0").write_text("scores")
    (tmp_path / "new_1").write_text("its own")
    files = TwinFiles(Placement(0, 4))
    os.utime(tmp_path / "new_0", (2**32, 2**32))
    for name in ("old_2", "new_1", "new_2"):
        files.supply(str(tmp_path / name))
    texts = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert texts == {
        "old_0": "the user's",
        "new_0": "scores",
        "new_1": "its own",
        "new_2": "scores",
    }


def test_a_hole_is_told_from_data(tmp_path):
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        for offset in (9, 2**21, 2**22):
            file.seek(offset)
            file.write(b"x")
        file.seek(5)
        assert is_hole(file.fileno(), 10, 2**21) and is_hole(file.fileno(), 2**21 + 1, 2**22)
        assert not is_hole(file.fileno(), 9, 2**21) and not is_hole(file.fileno(), 10, 2**21 + 1)
        assert file.tell() == 5


def test_the_files_by_which_played_ranks_meet_get_no_twins(tmp_path, monkeypatch):
    """A copy would say that another rank waits, or has ended, when only this one has."""
    meeting, files = Meeting(str(tmp_path), 0, [0, 2]), TwinFiles(Placement(0, 4, 4))
    monkeypatch.setattr(twin_files, "current_meeting", lambda: meeting)
    meeting.write(meeting.path(0, "waiting"))
    files.supply(str(meeting.path(2, "waiting")))
    assert not meeting.path(2, "waiting").exists()
