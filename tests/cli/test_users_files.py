"""Files that were written as scripts: they change directory, exit, and parse the command line."""

import json
import sys
from pathlib import Path

import pytest
import torch

import inspector
from tests.support.models import Lambda
from tests.support.paths import DATA
from tests.support.sweeps import rows_of

SCRIPT = """
import argparse, os, sys, torch

def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=8)
    return parser.parse_args()

{on_import}

class Net(torch.nn.Linear):
    def forward(self, x):
        {in_forward}
        y = super().forward(x).tanh()
        y.register_hook(lambda _: {in_backward})
        return y

def build(batch=2):
    {in_factory}
    return Net(8, 8), torch.ones(batch, 8)

def estimate():
    {in_factory}
    return 1
"""
PLACES = ("on_import", "in_factory", "in_forward", "in_backward")


def write_script(**lines):
    Path("script.py").write_text(SCRIPT.format_map(dict.fromkeys(PLACES, "None") | lines))


@pytest.mark.parametrize(
    ("place", "command", "options", "written"),
    [
        ("on_import", "run", "--out o --html o/r.html", ["o/profile.json", "o/r.html"]),
        ("in_factory", "track", "--out o", ["o/run.json"]),
        ("in_forward", "audit", "--out o", ["o/audit.json"]),
        ("in_forward", "plan", "--budget 1G --out p.json --verify", ["p.json"]),
        ("on_import", "plan", "--frontier f.csv", ["f.csv", "f.png"]),
        ("on_import", "scale", "--batch 8", []),
        ("in_factory", "scale", "--batch 8", []),
    ],
)
def test_paths_mean_what_they_did_at_the_start(run, tmp_path, place, command, options, written):
    # A forward runs many times, so it cannot go down by a relative path.
    folder = str(tmp_path / "empty") if place == "in_forward" else "empty"
    write_script(**{place: f"os.chdir({folder!r})"})
    status, _, error = run("script.py:build", *options.split(), command=command)
    assert status == 0, error
    assert command == "track" or Path.cwd() == tmp_path / "empty"  # its job has its own process
    assert not list((tmp_path / "empty").iterdir())
    assert all((tmp_path / name).is_file() for name in written)


@pytest.mark.parametrize("place", PLACES[:2])
def test_an_estimator_that_changes_directory(run, tmp_path, place):
    write_script(**{place: "os.chdir('empty')"})
    Path("profile.json").write_bytes((DATA / "profile-v3.json").read_bytes())
    twice = ["--estimator", "script.py:estimate"] * 2
    status, output, _ = run("profile.json", *twice, "--out", "o", "--json", command="validate")
    assert status == 0 and (tmp_path / "o/points.csv").is_file()
    assert [row["estimate_bytes"] for row in json.loads(output)["points"]] == [1, 1]


@pytest.mark.parametrize(
    ("command", "place"),
    [
        *(("run", place) for place in PLACES[:3]),
        ("audit", "in_forward"),
        ("scale", "in_forward"),
        ("track", "in_forward"),
        ("track", "in_backward"),
    ],
)
def test_an_exit_is_an_error(run, command, place):
    write_script(**{place: "sys.exit(0)"})
    line = next(n for n, text in enumerate(SCRIPT.splitlines(), 1) if place in text)
    status, output, error = run("script.py:build", command=command)
    assert (status, output) == (1, "")
    assert "tried to end the program (SystemExit: 0)" in error and f"script.py:{line}." in error


def test_an_exit_is_an_error_in_python_too():
    with pytest.raises(inspector.InspectorError, match="The forward tried to end the program"):
        inspector.inspect(Lambda(lambda m, x: sys.exit()), torch.ones(1))
    with pytest.raises(inspector.InspectorError, match="The factory tried to end the program"):
        inspector.fit_scaling(lambda batch: sys.exit(0), batch=[2, 3])


def test_a_file_sees_none_of_our_arguments(run):
    write_script(**dict.fromkeys(PLACES, "parse()"))
    status, output, error = run("script.py:build", "--batch", "4", "--json")
    assert status == 0, error
    assert json.loads(output)["held_bytes"] == 4 * 8 * 4 + 4 and "--batch" in sys.argv


def test_a_file_that_requires_arguments(run):
    write_script(on_import="p = argparse.ArgumentParser(); p.add_argument('data'); p.parse_args()")
    status, _, error = run("script.py:build")
    assert status == 1 and "script.py:9. It is given no command-line arguments" in error


@pytest.mark.slow
def test_a_script_in_a_sweep(run):
    write_script(on_import="parse(); os.chdir('empty')", in_forward="parse(); len(x) < 3 or exit()")
    Path("grid.toml").write_text("targets = 'script.py:build'\n[grid]\nbatch = [2, 3]")
    assert (
        run("grid.toml", "--out", "out.csv", "--no-timing", "--device=cpu", command="sweep")[0] == 0
    )
    ok, failed = rows_of()
    assert ok["held_bytes"] == str(2 * 8 * 4 + 4) and "tried to end the program" in failed["error"]
