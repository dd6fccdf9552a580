"""A command replaces the files that Inspector wrote, and no others."""

from pathlib import Path

import pytest

import inspector
from inspector.export import FORMATS
from inspector.results.fit import files_of
from inspector.results.ownership import is_ours
from tests.support import watching
from tests.support.paths import ROOT

COMMANDS = [
    "run mine.py:build --out a --html a/report.html",
    "track mine.py:build --out a",
    "audit mine.py:build --out a",
    "compare a/profile.json a/profile.json --out a",
    "validate a --out a",
    "plan a --budget 100% --out a/plan.json --frontier a/frontier.csv",
    "report a --out a/page.html",
    *(f"export a --format {name} --out a/{name}.export" for name in FORMATS),
    "export a --format snapshot --out a/snapshot.pickle.gz",
]
MINE = [
    b"step,loss\n1,0.5\n",
    b'{"format": "mine"}',
    b"<!doctype html><title>Me</title>",
    b"\x80\x04K\x01.",
]


@pytest.mark.slow
def test_each_command_replaces_its_own_files_and_refuses_the_users(run):
    for line in COMMANDS:
        command, *arguments = line.split()
        before = set(Path().glob("a/*"))
        assert run(*arguments, command=command)[0] == 0, line
        written = sorted(set(Path().glob("a/*")) - before - {Path("a/frontier.png")})
        assert written and run(*arguments, command=command)[0] == 0, line
        for number, path in enumerate(written):
            ours, mine = path.read_bytes(), MINE[number % len(MINE)]
            path.write_bytes(mine)
            others = {each: each.stat().st_mtime_ns for each in written}
            status, _, error = run(*arguments, command=command)
            assert (status, path.read_bytes()) == (1, mine), path
            assert others == {each: each.stat().st_mtime_ns for each in written}
            assert f"{path} is there already, and Inspector did not write it" in error
            path.write_bytes(ours)


def test_stored_files_of_every_release_are_known():
    stored = [*ROOT.glob("tests/data/*-v[0-9]*.json"), *ROOT.glob("tests/data/*-v[0-9]*.json.gz")]
    assert len(stored) > 8 and [path.name for path in stored if not is_ours(path)] == []


def test_the_files_that_fit_writes_today_are_known(tmp_path):
    for name, text in files_of(inspector.load(ROOT / "tests/data/fit-v1.json")).items():
        (tmp_path / name).write_text(text)
    assert {path.name: is_ours(path) for path in tmp_path.iterdir()} == {
        "remedies.csv": True,
        "fit.json": True,
    }


@pytest.mark.slow
def test_watch_refuses_before_the_script_runs_and_after_it_has_taken_a_name(tmp_path):
    script = "train(); open('out/steps.csv', 'w').write('mine'); print('ran')"
    (tmp_path / "out").mkdir()
    for has_run in (True, False):
        watched = watching.watch(tmp_path, script, "--steps", "all")
        assert (watched.status, "ran" in watched.stdout) == (1, has_run)
        assert "steps.csv is there already" in watched.stderr
        assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]
