import contextlib
import gzip
import os
import pickle
import struct
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inspector
from inspector.loading.snapshots import records, unpickling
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
    "empty": (b"", "it is empty"),
    "text": (b"hello", "not a pickle"),
    "code": (pickle.dumps({"segments": MakesFolder()}), "could run code"),
    "code in protocol 2": (pickle.dumps(MakesFolder(), 2), "could run code"),
    "code in protocol 0": (pickle.dumps(MakesFolder(), 0), "not a pickle of protocol 2"),
    "extension code": (b"\x80\x02\x82\x01.", "could run code"),
    "other data": (pickle.dumps({"weights": [1.0]}), "no 'segments'"),
    "nothing allocated": (with_history(), "no allocation"),
    "cut gzip": (gzip.compress(WHOLE)[:-20], "cut off"),
    "damaged gzip": (gzip.compress(WHOLE)[:-8] + bytes(8), "compression is damaged"),
    "huge memo": (b"\x80\x02Nr\xff\xff\xff\x7f.", "damaged near byte"),
    "huge text": (b"\x80\x04\x8d" + struct.pack("<Q", 2**62) + b".", "cut off"),
    "huge bytes": (b"\x80\x05\x96" + struct.pack("<Q", 2**40) + b".", "byte 2 begins nothing"),
    "shared key": (DOUBLED + b"Ns.", "no 'segments'"),
    "deep key": (b"\x80\x04})" + b"\x85" * 20_000 + b"Ns.", "no 'segments'"),
    "deep marks": (b"\x80\x04" + b"(" * 100, "nested more deeply"),
    "shared entries": (with_history(ALLOC, ALLOC), "[0][1] is the same object"),
    "wrong entry": (with_history(7), "device_traces[0][0] is not a dict"),
    "negative size": (with_history({**ALLOC, "size": -1}), "no valid 'size'"),
    "wrong frames": (with_history({**ALLOC, "frames": [{"line": 1}]}), "no valid 'filename'"),
    "overflow": (with_history({**ALLOC, "size": 2**63}), "more than any device has"),
    "devices": (pickle.dumps({"segments": [], "device_traces": [[]] * 2000}), "1,024 devices"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_file_gets_one_line(run, case):
    content, reason = CASES[case]
    Path("bad.pickle").write_bytes(content)
    status, _, error = run("bad.pickle", command="report")
    assert status == 1 and error.count("\n") == 1
    assert (
        error.startswith("error: Cannot read bad.pickle as a memory snapshot") and reason in error
    )
    assert not Path("ran").exists()


def test_a_file_is_cut_off_wherever_it_ends(path):
    for end in [*range(1, 80), *range(80, len(WHOLE), 97), len(WHOLE) - 1]:
        path.write_bytes(WHOLE[:end])
        with pytest.raises(inspector.InspectorError, match="cut off"):
            inspector.load(path)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"N" * 2 * MIB, "limit of 1.0 MiB"),
        (b"}" * 2000, "limit of 5,000 values"),
        (b"]\x94" + (b"(" + b"h\x00" * 1000 + b"e") * 50, "limit of 5,000 values"),
    ],
    ids=["bytes", "containers", "references"],
)
def test_what_it_unpacks_to_is_limited(path, monkeypatch, content, reason):
    monkeypatch.setattr(unpickling, "MAX_BYTES", MIB)
    monkeypatch.setattr(unpickling, "MAX_VALUES", 5000)
    path.write_bytes(gzip.compress(b"\x80\x04" + content + b"."))
    with pytest.raises(inspector.InspectorError, match=reason):
        inspector.load(path)


def test_different_frames_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_FRAMES", 3)
    with pytest.raises(inspector.InspectorError, match="more than 3 different frames"):
        loaded(tmp_path, training_step().snapshot())


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_long_stack_in_many_entries_is_read_once_and_its_text_is_cut(tmp_path):
    step, stack = Recorder(), frames("x" * MIB + ".py:1:forward") * 100_000
    for number in range(1000):
        step.alloc(number, 512)
        step.history[-1]["frames"] = stack
    assert set(loaded(tmp_path, step.snapshot()).tensors["source"]) == {"x" * 397 + ".py:1"}


@pytest.mark.slow
@settings(max_examples=50)
@given(DATA, st.sampled_from([2, 4]))
def test_plain_data_is_read_as_pickle_reads_it(path, data, protocol):
    shared = [[data] * 20, [data] * 20, [data] * 1200]
    path.write_bytes(pickle.dumps(shared, protocol))
    assert unpickling.read_pickle(path) == shared


def places(data):
    for key, inner in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(inner, dict | list):
            yield from places(inner)


@pytest.mark.slow
@settings(max_examples=300)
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
