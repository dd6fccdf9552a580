"""The files of several ranks."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import inspector
from inspector.results.rank_tables import runs_of


def save_rank(folder, rank, rows, ranks=4):
    model = torch.nn.Linear(256, 256, bias=False)
    with inspector.track(model) as run:
        model(torch.ones(rows, 256))
    run.save(path := folder / f"run-{rank}.json")
    document = json.loads(path.read_text())
    document["environment"] |= {"rank": rank, "ranks": ranks}
    path.write_text(json.dumps(document))


def test_a_folder_gives_its_worst_rank_and_says_which_are_missing(tmp_path):
    for rank, rows in enumerate([8, 8, 24]):
        save_rank(tmp_path, rank, rows)
    run = inspector.load(tmp_path)
    assert run.environment["rank"] == 2
    assert run.ranks["peak_bytes"].tolist() == [1024 * (256 + 2 * rows) for rows in (8, 8, 24)]
    assert "may be the worst: 3." in run.notices[-1]
    lines = [" ".join(line.split()) for line in run.summary().splitlines()]
    assert {"2 304.0 KiB +16.0 KiB input, +16.0 KiB activation", "0-1 272.0 KiB"} <= set(lines)
    run.save(tmp_path / "worst.json")
    assert inspector.load(tmp_path / "worst.json").ranks.equals(run.ranks)
    inspector.write_report(tmp_path, tmp_path / "report.html")


def test_files_of_two_jobs_are_not_mixed(tmp_path):
    save_rank(tmp_path, 0, 8, ranks=2)
    save_rank(tmp_path, 3, 8, ranks=4)
    with pytest.raises(inspector.InspectorError, match="jobs of different sizes"):
        inspector.load(tmp_path)


def test_a_run_on_one_device(tmp_path):
    save_rank(tmp_path, 0, 8)
    run = inspector.load(tmp_path / "run-0.json")
    assert run.devices[["device", "peak_bytes"]].values.tolist() == [["cpu", 1024 * 272]]
    assert run.on_device(torch.device("cpu")).at_peak == run.at_peak
    with pytest.raises(inspector.InspectorError, match=r"no figures for 'cuda:1'\. It has cpu"):
        run.on_device("cuda:1")


@given(st.sets(st.integers(0, 40), min_size=1))
def test_runs_name_each_number_once(numbers):
    ends = [list(map(int, run.split("-"))) for run in runs_of(numbers).split(", ")]
    assert [n for run in ends for n in range(run[0], run[-1] + 1)] == sorted(numbers)
    assert all(run[0] - 1 not in numbers for run in ends)
