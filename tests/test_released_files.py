"""A stored file opens whole: it gives what `figures` said of it in each release."""

import functools
import gzip
import json
import tempfile
import warnings
from pathlib import Path

import pytest

import inspector
from tests.support.paths import DATA
from tests.support.released.figures import SAVABLE, STORED, differences, figures, plain

FIGURES = {
    release: json.loads(gzip.decompress((DATA / f"figures-{release}.json.gz").read_bytes()))
    for release in ("cac215a", "0e87277")
}


@functools.cache
def figures_today(name, is_saved_again):
    with tempfile.TemporaryDirectory() as folder:
        path = DATA / name
        if is_saved_again:
            inspector.load(path).save(path := Path(folder, "again.json"))
        return plain(figures(name, path))


def parts(names):
    cases = [(r, n, p) for n in names for r in FIGURES for p in FIGURES[r].get(n, ())]
    return pytest.mark.parametrize(("release", "name", "part"), cases)


def with_backward_as_one(comparison):
    """cac215a had one row for all that the running call had allocated, or that backward had.

    These bytes now have their categories, so only their sum can be the same.
    """
    columns = {name: column["rows"] for name, column in comparison["at_peak"].items()}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    lasting = ("parameter", "buffer", "input", "activation")
    same = sorted((row for row in rows if row["category"] in lasting), key=str)
    sums = [sum(columns[side]) for side in ("before_bytes", "after_bytes")]
    return {**comparison, "at_peak": [same, sums]}


def changes(release, name, part, is_saved_again):
    sides = FIGURES[release][name][part], figures_today(name, is_saved_again)[part]
    if (release, part) == ("cac215a", "comparisons"):
        sides = ({key: with_backward_as_one(each) for key, each in s.items()} for s in sides)
    return list(differences(*sides))[:10]


@parts(STORED)
def test_a_stored_file_gives_what_it_gave(release, name, part):
    assert changes(release, name, part, is_saved_again=False) == []


@parts(SAVABLE)
def test_saving_it_again_loses_nothing(release, name, part):
    assert changes(release, name, part, is_saved_again=True) == []


@pytest.mark.parametrize("name", SAVABLE)
def test_a_stored_file_prints_and_displays_the_same_once_saved_again(name, tmp_path):
    loaded = inspector.load(DATA / name)
    loaded.save(tmp_path / "again.json")
    again = inspector.load(tmp_path / "again.json")
    assert loaded.summary() == again.summary() == repr(loaded) != ""
    assert loaded._repr_html_() == again._repr_html_() and "<table" in loaded._repr_html_()


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["profile-v1.json", "audit-v1.json"], "The saved mask f32[2,64] has two values"),
        (["profile-v2.json"], "body.2.3"),
        (["run-v1.json"], "optimizer_state"),
        (["run-v1-transformer.json.gz"], "blocks.1.mlp.2"),
        (
            ["profile-v2-transformer.json.gz", "run-v1-transformer.json.gz"],
            "scores.softmax(-1)",
        ),  # a line of the model's source
        (["run-v2-leaks.json.gz"], "a reference cycle"),
        (["run-v2-out-of-memory.json.gz"], "growing.py:9"),
        (["run-v2-ranks"], "communication"),
        (["fit-v1-not-enough.json.gz"], "checkpointing 2 of 4 blocks"),
    ],
)
def test_stored_files_make_a_report(names, shown, tmp_path):
    with warnings.catch_warnings(action="ignore"):  # that they are of different steps
        inspector.write_report([DATA / name for name in names], tmp_path / "report.html")
    assert shown in (tmp_path / "report.html").read_text(encoding="utf-8")
