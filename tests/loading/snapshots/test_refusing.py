import _thread
import contextlib
import gzip
import os
import pickle
import struct
import threading
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inspector
from inspector.loading.snapshots import plain_data, unpickling
from tests.support.snapshots import MIB, Recorder, frames, loaded, training_step, write

WHOLE = pickle.dumps(training_step().snapshot())
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
DATA = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("snapshots") / "x.pickle"


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def with_history(*history):
    return pickle.dumps({"segments": [], "device_traces": [list(history)]})


ALLOC = {"action": "alloc", "addr": 0, "size": 1}
# Each level is a pair of the level below. As a key, Python would take 2**200 steps to hash it.
DOUBLED = b"\x80\x04})\x94" + b"".join(b"h%c\x86\x94" % level for level in range(200))
CASES = {
    "code": (pickle.dumps({"segments": MakesFolder()}), "could run code"),
    "code in protocol 2": (pickle.dumps(MakesFolder(), 2), "could run code"),
    "extension code": (b"\x80\x02\x82\x01.", "damaged"),
    "other data": (pickle.dumps({"weights": [1.0]}), "no 'segments'"),
    "nothing allocated": (with_history(), "no allocation"),
    "cut gzip": (gzip.compress(WHOLE)[:-20], "cut off"),
    "damaged gzip": (gzip.compress(WHOLE)[:-8] + bytes(8), "compression is damaged"),
    "huge memo": (b"\x80\x02Nr\xff\xff\xff\x03.", "limit of 256.0 MiB of memory"),
    "huge text": (b"\x80\x04\x8d" + struct.pack("<Q", 2**62) + b".", "cut off"),
    "huge bytes": (b"\x80\x05\x96" + struct.pack("<Q", 2**40) + b".", "cut off"),
    "shared key": (DOUBLED + b"Ns.", "limit of 2 seconds"),
    "deep key": (b"\x80\x04})" + b"\x85" * 20_000 + b"Ns.", "no 'segments'"),
    # Hashing it overflows a stack of the usual size.
    "deeper key": (b"\x80\x04})" + b"\x85" * 500_000 + b"Ns.", ""),
    "deep marks": (b"\x80\x04" + b"(" * 100, "cut off"),
    "shared entries": (
        with_history(ALLOC, ALLOC),
        "device_traces.0.1: Value error, it is the same object",
    ),
    "wrong entry": (with_history(7), "device_traces.0.0: Input should be a valid dict"),
    "negative size": (with_history({**ALLOC, "size": -1}), "0.size: Input should be greater"),
    "wrong frames": (
        with_history({**ALLOC, "frames": [{"line": 1}]}),
        "0.filename: Field required",
    ),
    "overflow": (with_history({**ALLOC, "size": 2**63}), "more than any device has"),
    "devices": (pickle.dumps({"segments": [], "device_traces": [[]] * 2000}), "at most 1024 items"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_file_gets_one_line(run, case, monkeypatch):
    if case == "shared key":
        monkeypatch.setattr(unpickling, "MIN_SECONDS", 2)
    content, reason = CASES[case]
    Path("bad.pickle").write_bytes(content)
    status, _, error = run("bad.pickle", command="report")
    assert status == 1 and error.count("\n") == 1
    assert (
        error.startswith("error: Cannot read bad.pickle as a memory snapshot") and reason in error
    )
    assert not Path("ran").exists()


@pytest.mark.parametrize("content", [b"", b"hello", pickle.dumps(MakesFolder(), 0)])
def test_what_does_not_begin_as_a_pickle_is_not_unpickled(run, content):
    Path("bad.pickle").write_bytes(content)
    status, _, error = run("bad.pickle", command="report")
    assert status == 1 and error.startswith("error: bad.pickle is") and error.count("\n") == 1
    assert not Path("ran").exists()


def test_a_file_is_cut_off_wherever_it_ends():
    for end in range(1, len(WHOLE)):
        with pytest.raises(plain_data.UnreadableError, match="cut off"):
            plain_data.plain_data(WHOLE[:end])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"N" * 9 * MIB, "limit of 8.0 MiB"),
        (b"\x8f" * 4 * MIB, "limit of 200.0 MiB of memory"),  # each byte is an empty set
    ],
    ids=["bytes", "containers"],
)
def test_what_it_unpacks_to_is_limited(path, monkeypatch, content, reason):
    monkeypatch.setattr(unpickling, "MAX_BYTES", 8 * MIB)
    monkeypatch.setattr(unpickling, "_MAX_MEMORY", 200 * MIB)
    path.write_bytes(gzip.compress(b"\x80\x04" + content + b"."))
    with pytest.raises(inspector.InspectorError, match=reason):
        inspector.load(path)


def test_lists_that_are_shared_at_every_level_are_not_copied(path):
    doubled = []
    for _ in range(200):
        doubled = [doubled, doubled]
    path.write_bytes(with_history({**ALLOC, "category": doubled, "user_metadata": doubled}))
    assert len(inspector.load(path).tensors) == 1
    path.write_bytes(with_history({**ALLOC, "frames": doubled}))
    with pytest.raises(inspector.InspectorError, match=r"frames\.0: Input should be"):
        inspector.load(path)


def test_ctrl_c_ends_the_reader(path):
    path.write_bytes(DOUBLED + b"Ns.")
    before = set(psutil.Process().children())
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        inspector.load(path)
    assert set(psutil.Process().children()) <= before


def test_different_frames_are_limited(monkeypatch):
    monkeypatch.setattr(plain_data, "MAX_FRAMES", 3)
    with pytest.raises(plain_data.UnreadableError, match="more than 3 different frames"):
        plain_data.plain_data(WHOLE)


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_long_stack_in_many_entries_is_read_once_and_its_text_is_cut(tmp_path):
    step, stack = Recorder(), frames("x" * MIB + ".py:1:forward") * 100_000
    for number in range(1000):
        step.alloc(number, 512)
        step.history[-1]["frames"] = stack
    assert set(loaded(tmp_path, step.snapshot()).tensors["source"]) == {"x" * 397 + ".py:1"}


def places(data):
    for key, inner in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(inner, dict | list):
            yield from places(inner)


@pytest.mark.slow
@settings(max_examples=100)
@given(st.data())
def test_no_change_to_a_file_raises_another_error(path, data):
    snapshot = pickle.loads(WHOLE)
    if data.draw(st.booleans()):
        snapshot = inspector.export.snapshot(loaded(path.parent, snapshot))
    snapshot["allocator_settings"] = {"max_split_size": -1, "roundup_power2_divisions": {"1": 0}}
    actions = st.sampled_from(["alloc", "oom", "free_requested", "segment_free", "segment_alloc"])
    all_places = list(places(snapshot))
    for _ in range(data.draw(st.integers(0, 3))):
        holder, key = all_places[data.draw(st.integers(0, len(all_places) - 1))]
        holder[key] = data.draw(actions | st.integers(0, 2**64) | DATA)
    content = bytearray(write(path, snapshot).read_bytes())
    if data.draw(st.booleans()):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    with contextlib.suppress(inspector.InspectorError):
        run = inspector.load(path)
        assert run.summary() and run.timeline["total"].max() == sum(run.at_peak.values())
