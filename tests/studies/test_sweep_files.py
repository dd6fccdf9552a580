"""A sweep's files: the grid, and rows that outlive kills, full disks and other programs."""

import contextlib
import csv
import errno
import io
import os
import random
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inspector import InspectorError
from inspector.results import files, sweep_table
from inspector.results.files import csv_text
from inspector.results.sweep_table import PointResult, journal_path, read_results
from inspector.studies.sweep import row_file
from inspector.studies.sweep.grid import Point, read_grid
from inspector.studies.sweep.row_file import RowFile
from inspector.studies.sweep.tasks import PointMeasurement, PointOutcome
from tests.support.paths import DATA
from tests.support.sweeps import held, rows_of, write_sweep

PINNED = DATA / "sweep-v1.csv"
VALUES = {"batch": 2, "act": "=é", "widths": [16, 16], "checkpointing": False}
SIZES = {"held_bytes": 2**40, "peak_bytes": 2**41}
TEXTS = st.text(st.sampled_from("=+-@\t\r\n,\"' aé€1"), max_size=5)


def test_scalars_duplicates_and_dotted_keys(tmp_path):
    text = "targets = 'hf:x'\r\n[grid]\r\na = [1, 1.0, true, 1]\r\ntext_config.sizes = [[1, 2]]\r\n"
    (tmp_path / "grid.toml").write_text(text, encoding="utf-8-sig")
    grid = read_grid(tmp_path / "grid.toml")
    points = list(grid.points("hf:x", grid.axes))
    assert grid.targets == ["hf:x"] and len({point.id for point in points}) == 3
    assert [repr(point.values) for point in points] == [
        repr({"a": a, "text_config.sizes": [1, 2]}) for a in (1, 1.0, True)
    ]


def test_a_file_of_version_1_opens():
    ok, oom = read_results(PINNED)
    assert ok == PointResult(
        "m.py:build", VALUES, "ok", None, held(2, 1), ok.peak_bytes, False, None
    )
    assert (oom.status, oom.held_bytes, oom.peak_bytes) == ("oom", None, None)
    assert ok.peak_bytes > ok.held_bytes and "MemoryError" in oom.error


def test_a_journal_of_version_1_gives_its_csv_file(tmp_path):
    path = tmp_path / "out.csv"
    journal_path(path).parent.mkdir()
    shutil.copy(DATA / "sweep-rows-v1.jsonl", journal_path(path))
    RowFile(path, VALUES).open()
    assert read_results(path) == read_results(PINNED)
    for row, pinned in zip(rows_of(path), rows_of(PINNED), strict=True):
        assert row.items() >= pinned.items()


def opened(path, keys, say=lambda _: None, **options):
    with row_file.locked(path):
        store = RowFile(path, keys, say)
        store.open(**options)
    return store


def measured(peak):
    return PointOutcome("ok", None, PointMeasurement({"held_bytes": 1, "peak_bytes": peak}, b""))


def copies(path):
    return [copy.read_bytes() for copy in journal_path(path).parent.glob("saved-*.csv")]


@given(st.lists(TEXTS, min_size=1, max_size=4, unique=True), TEXTS, st.booleans(), st.data())
def test_a_file_cut_at_any_byte_goes_on_with_no_row_torn_or_repeated(values, error, alone, data):
    points = [Point("@m.py:f", {"-key": value}) for value in values]
    outcomes = [
        PointOutcome("error", error),
        PointOutcome("ok", None, PointMeasurement(SIZES, b"profile")),
    ] * 2

    def go_on(path):
        store = opened(path, ["-key"])
        kept = len(store.rows)
        for point, outcome in zip(points, outcomes, strict=False):
            if point.id not in store.rows:
                store.add(point, outcome, None)
        return kept

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out.csv")
        go_on(path)
        whole = path.read_bytes()
        near_the_ends = [i + d for i, byte in enumerate(whole) if byte == 10 for d in range(-3, 2)]
        cut = data.draw(st.integers(0, len(whole)) | st.sampled_from(near_the_ends))
        path.write_bytes(whole[:cut])
        if alone and b"\n" in whole[:cut]:
            shutil.rmtree(journal_path(path).parent)
        assert go_on(path) >= whole[:cut].count(b"\n") - 1
        assert path.read_bytes() == whole
        assert [Point(r.target, r.values) for r in read_results(path)] == points
    cells = [cell for row in csv.reader(io.StringIO(whole.decode())) for cell in row]
    assert not any(cell.startswith(tuple("=+-@\t\r")) for cell in cells)


def test_a_header_stays_text():
    assert csv_text(pd.DataFrame({"=a": [-1]})) == "'=a\r\n-1\r\n"


def as_spreadsheet(text, separator=";", quoting=csv.QUOTE_MINIMAL):
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows(csv.reader(io.StringIO(text, newline="")))
    return saved.getvalue()


def table_of(text):
    return pd.read_csv(io.StringIO(text))


@pytest.mark.parametrize("has_folder", [False, True])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\r\n", "\n").replace(",false,", ",FALSE,").rstrip(),
        lambda text: text.replace("'=", "=") + ",,,\r\n",
        lambda text: table_of(text).assign(mine="kept").to_csv(index=False),
        lambda text: table_of(text).to_csv(index=False, sep=";", decimal=","),
        lambda text: table_of(text).assign(mine="kept").iloc[:, ::-1].to_csv(index=False),
        lambda text: text.replace(",1\r\n", ",1,a note\r\n\r\n"),
        as_spreadsheet,
        lambda text: as_spreadsheet(text, "\t"),
        lambda text: "\ufeff" + as_spreadsheet(text, ";", csv.QUOTE_ALL),
    ],
)
def test_a_file_that_was_saved_again_is_read_and_added_to(tmp_path, save, has_folder):
    path, saved = Path(shutil.copy(PINNED, tmp_path)), save(PINNED.read_bytes().decode()).encode()
    if has_folder:
        opened(path, VALUES)
    path.write_bytes(saved)
    assert read_results(path) == read_results(PINNED)
    store = opened(path, VALUES)
    store.add(Point("m.py:build", VALUES | {"batch": 8}), PointOutcome("timeout", "-late"), None)
    *earlier, added = read_results(path)
    assert earlier == read_results(PINNED) and added.error == "-late"
    assert [row["act"] for row in rows_of(path)] == ["'=é"] * 3
    assert rows_of(path)[0].get("mine") == ("kept" if b"mine" in saved else None)
    assert rows_of(path)[0].items() >= rows_of(PINNED)[0].items()
    assert saved in copies(path)


def test_a_key_that_is_one_of_our_columns_in_another_case(tmp_path):
    path, point = tmp_path / "out.csv", Point("m.py:f", {"Device": "mine"})
    outcome = PointOutcome("ok", None, PointMeasurement(SIZES | {"device": "cpu"}, b""))
    opened(path, ["Device"]).add(point, outcome, None)
    opened(path, ["Device"])
    assert [(row["Device"], row["device"]) for row in rows_of(path)] == [("mine", "cpu")]


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_tracked_step_has_no_held_bytes(tmp_path, has_folder):
    path, point = tmp_path / "out.csv", Point("m.py:f", {"ranks": 2})
    outcome = PointOutcome("ok", None, PointMeasurement({"peak_bytes": 7}, b""))
    opened(path, ["ranks"]).add(point, outcome, None)
    if not has_folder:
        shutil.rmtree(journal_path(path).parent)
    assert [(result.held_bytes, result.peak_bytes) for result in read_results(path)] == [(None, 7)]


@pytest.mark.parametrize("has_folder", [False, True])
def test_stored_rows_may_lack_a_new_column(tmp_path, monkeypatch, has_folder):
    path = Path(shutil.copy(PINNED, tmp_path))
    if has_folder:
        opened(path, VALUES)
    monkeypatch.setattr(sweep_table, "OPTIONAL_COLUMNS", ("new_bytes",))
    for module in (sweep_table, row_file):
        monkeypatch.setattr(module, "COLUMNS", ("new_bytes", *module.COLUMNS))
    outcome = PointOutcome("ok", None, PointMeasurement(SIZES | {"new_bytes": 5}, b""))
    opened(path, VALUES).add(Point("m.py:build", VALUES | {"batch": 8}), outcome, None)
    assert [row["new_bytes"] for row in rows_of(path)] == ["", "", "5"]


def test_the_folder_outranks_a_figure_that_a_spreadsheet_or_a_user_changed(tmp_path):
    path = Path(shutil.copy(PINNED, tmp_path))
    opened(path, VALUES)
    ours = path.read_bytes()
    path.write_bytes(ours.replace(b",1224,", b",1.22E+03,"))
    assert read_results(path) == read_results(PINNED)
    path.write_bytes(edited := ours.replace(b",1224,", b",1220,"))
    with pytest.raises(InspectorError, match=r"peak_bytes 1220 .* its folder has 1224"):
        read_results(path)
    opened(path, VALUES)
    assert path.read_bytes() == ours and edited in copies(path)


def test_a_deleted_file_comes_back_and_still_refuses_other_keys(tmp_path):
    path, said = Path(shutil.copy(PINNED, tmp_path)), []
    opened(path, VALUES)
    path.unlink()
    with pytest.raises(InspectorError, match=r"other keys .* delete both"):
        RowFile(path, [*VALUES, "seq"])
    opened(path, VALUES, said.append)
    assert read_results(path) == read_results(PINNED) and "To start afresh" in said[0]


def test_adding_a_row_neither_reads_nor_rewrites_the_others(tmp_path, monkeypatch):
    store = opened(tmp_path / "out.csv", ["batch"])
    monkeypatch.setattr(RowFile, "_write", None)
    monkeypatch.setattr(sweep_table, "read_sweep", None)
    sizes = []
    for batch in range(10, 30):
        store.add(Point("m.py:f", {"batch": batch}), measured(1), None)
        sizes.append(journal_path(store.path).stat().st_size)
    assert sizes[-1] - sizes[-2] == sizes[1] - sizes[0]


def by_renaming(path, text):
    path.with_suffix(".swp").write_text(text)
    path.with_suffix(".swp").replace(path)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    "save",
    [
        Path.write_text,
        by_renaming,
        lambda path, text: path.write_text(as_spreadsheet(text)),
        lambda path, text: path.write_text("my notes"),
        lambda path, text: path.write_bytes(path.read_bytes().replace(b",no,", b",NO,")),
        lambda path, text: path.unlink(),
    ],
)
def test_a_file_that_is_saved_while_the_sweep_runs_is_set_aside(tmp_path, save, is_last):
    path, points = tmp_path / "out.csv", [Point("m.py:f", {"batch": n}) for n in range(5)]
    store = opened(path, ["batch"])
    for number, point in enumerate(points):
        store.add(point, PointOutcome("error", "no"), None)
        if number == 1:
            text = path.read_text()
        if number == 3 + is_last:
            save(path, text)
            saved = [path.read_bytes()] if path.exists() else []
    store.restore()
    assert [(row["batch"], row["error"]) for row in rows_of(path)] == [(n, "no") for n in "01234"]
    assert len(copies(path)) == len(saved) and all(map(bytes.startswith, copies(path), saved))


def test_a_retried_row_stays_away_until_it_is_measured_again(tmp_path):
    path = Path(shutil.copy(PINNED, tmp_path))
    opened(path, VALUES, drop=lambda row: row["status"] == "oom")
    path.unlink()
    assert [row["status"] for row in opened(path, VALUES).rows.values()] == ["ok"]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def failing_write(number, rng):
    """Kills the run before, in or after its write of that `number`."""
    append, replace = files._append_to_files, files.replace_files
    left = [number]

    def failing(write):
        def wrapper(texts):
            left[0] -= 1
            if left[0]:
                return write(texts)
            if (moment := rng.choice(["before", "in", "after"])) == "after":
                write(texts)
            elif moment == "in" and write is append:
                write({path: text[: rng.randrange(len(text))] for path, text in texts.items()})
            raise Killed

        return wrapper

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(files, "_append_to_files", failing(append))
        patch.setattr(files, "replace_files", failing(replace))
        yield


@pytest.mark.parametrize("seed", range(40))
def test_random_runs_kills_and_edits_agree_with_a_model(tmp_path, monkeypatch, seed):
    """Each measurement has a peak of its own, so a row that was measured again is told apart."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, path, serial = random.Random(seed), tmp_path / "out.csv", iter(range(1000, 9999))
    peaks, notes = {}, {}  # the model: by batch, the measured peak and the user's own cell
    unsure = {}  # what was being added when a run died, which may or may not have been stored

    def edit(change):
        table = change(pd.read_csv(path, dtype=str, na_filter=False))
        table.to_csv(path, index=False, sep=rng.choice(",;"))

    def run(is_edited=False):
        store = opened(path, ["batch"])
        found = {result.values["batch"]: result.peak_bytes for result in read_results(path)}
        peaks.update(unsure.items() & found.items())
        unsure.clear()
        assert found == peaks
        for batch in sorted(set(range(rng.randrange(12))) - peaks.keys()):
            unsure[batch] = next(serial)
            store.add(Point("m.py:f", {"batch": batch}), measured(unsure[batch]), None)
            peaks[batch] = unsure.pop(batch)
            if is_edited and rng.random() < 0.5:
                edit(lambda table: table[1:].assign(late="x"))
                saved.append(path.read_bytes())
        store.restore()

    def check():
        rows = rows_of(path)
        assert sorted((int(r["batch"]), int(r["peak_bytes"])) for r in rows) == sorted(
            peaks.items()
        )
        assert {int(row["batch"]): row["mine"] for row in rows if row.get("mine")} == notes
        assert not any("late" in row for row in rows)
        assert all(any(copy.startswith(each) for copy in copies(path)) for each in saved)

    saved = []  # what was saved during runs
    run()
    for action in rng.choices(["run", "edit", "delete", "annotate", "lose"], k=12):
        if action == "delete" and peaks:
            gone = rng.choice(sorted(peaks))
            edit(lambda table, gone=gone: table[table["batch"] != str(gone)])
            del peaks[gone]
            notes.pop(gone, None)
        elif action == "annotate":
            edit(lambda table: table.assign(mine="a, " + table["batch"])[::-1])
            notes = {batch: f"a, {batch}" for batch in peaks}
        elif action == "lose":
            path.unlink()
            notes = {}
        while rng.random() < 0.6:
            with failing_write(rng.randint(1, 12), rng):
                run()
        run(is_edited=action == "edit")
        check()


def test_a_row_that_never_reached_the_file_is_not_taken_for_deleted(tmp_path, monkeypatch):
    path = tmp_path / "out.csv"
    store = opened(path, ["batch"])
    for batch in (1, 2):
        store.add(Point("m.py:f", {"batch": batch}), measured(batch), None)

    def full(file, mode="r", *others, open_file=Path.open, **options):
        if file == path and mode == "ab":
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(file, mode, *others, **options)

    with monkeypatch.context() as patch, pytest.raises(InspectorError, match="No space left"):
        patch.setattr(Path, "open", full)
        store.add(Point("m.py:f", {"batch": 3}), measured(3), None)
    header, first, _ = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(header + first)
    opened(path, ["batch"])
    assert [row["peak_bytes"] for row in rows_of(path)] == ["1", "3"]


@pytest.mark.parametrize(
    ("line", "message"), [('{"version": 2}', "Upgrade Inspector"), ("[]", "damaged at line 1")]
)
def test_a_journal_that_cannot_be_used_is_refused_with_the_cause(tmp_path, line, message):
    path = Path(shutil.copy(PINNED, tmp_path))
    journal_path(path).parent.mkdir()
    journal_path(path).write_text(line)
    with pytest.raises(InspectorError, match=message):
        read_results(path)


@pytest.mark.slow
def test_both_files_are_whole_when_an_editor_has_saved_them(run):
    arguments = [*write_sweep("edits.py:build", "batch = [1, 2, 3, 4]"), "--nodes", "nodes.csv"]
    Path("study/edits.py").write_text(
        "import shutil, nets\n"
        "def build(batch):\n"
        "    if batch in (2, 4):\n"
        "        shutil.copy(*('out.csv', 'old')[:: 1 if batch == 2 else -1])\n"
        "        open('nodes.csv', 'w').write('my notes')\n"
        "    return nets.build(batch)\n"
    )
    for _ in range(2):
        assert run(*arguments, command="sweep")[0] == 0
        assert [row["held_bytes"] for row in rows_of()] == [str(held(n)) for n in (1, 2, 3, 4)]
        assert [row["batch"] for row in rows_of("nodes.csv") if row["op"] == "tanh"] == list("1234")
        for path in map(Path, ("out.csv", "nodes.csv")):
            path.write_text(as_spreadsheet(path.read_text()))
    assert b"my notes" in copies(Path("out.csv"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'""batch"": 2', b'""batch": 2', "is damaged"),
        ("é".encode(), b"\xe9", "not UTF-8"),
        (b",%d," % held(2, 1), b",1.32E+02,", "line 2 .*: held_bytes is '1.32E[+]02'"),
        (b'""batch"": 4', b'""batch"": 5', "line 3 .*: its target and values"),
        (b",1224,", b",,", "line 2 .*: peak_bytes is ''"),
        (b",false,0.1467", b",WAHR,0.1467", "estimated is 'wahr', not true or false"),
        (b",0.1467,", b',"1,000.5",', "time_fwd_ms is '1,000.5'"),
        (b"p3bbba85ca55e811f,1", b"total,2", "line 3 .*: it has no id"),
        (b"target,", b"TARGET,", "in lower case"),
        (b",1\r\n", b",2\r\n", "Upgrade Inspector"),
        (b"peak_bytes", b"peak", "lost its column 'peak_bytes'"),
        (b"sweep_format", b"other", "not a sweep's CSV file"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, old, new, message):
    path = Path(shutil.copy(PINNED, tmp_path))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InspectorError, match=message):
        read_results(path)
