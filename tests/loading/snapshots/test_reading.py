import gzip
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import inspector
from tests.support.paths import ROOT
from tests.support.snapshots import (
    BASE,
    MIB,
    STEP,
    TORCH,
    Recorder,
    backward,
    codes,
    forward,
    frames,
    loaded,
    training_step,
    write,
)


def by_size(run, column):
    return dict(zip(run.tensors["bytes"] / MIB, run.tensors[column], strict=True))


def entries(*rows):
    return [{"action": a, "addr": BASE + int(at * MIB), "size": int(n * MIB)} for a, at, n in rows]


def segment(*blocks, **fields):
    blocks = [{"size": int(size * MIB), "state": state} for size, state in blocks]
    total = sum(block["size"] for block in blocks)
    return {"address": BASE, "total_size": total, "blocks": blocks, **fields}


def test_a_step_gets_its_totals_lines_phases_and_categories(tmp_path):
    run = loaded(tmp_path, training_step().snapshot())
    assert (run.resident_bytes, run.peak_bytes, run.allocated_bytes) == (0, 42 * MIB, 42 * MIB)
    assert run.reserved_bytes == 45 * MIB + 512
    assert (run.gap["tensor_bytes"], run.gap["reserve_bytes"]) == (15 * MIB, 30 * MIB + 512)
    assert by_size(run, "category") == {
        1: "parameter",
        2: "unknown",
        3: "optimizer_state",
        **dict.fromkeys((4, 5, 6), "activation"),
        7: "activation_gradient",
        8: "gradient",
        9: "unknown",
        512 / MIB: "temporary",
    }
    lines = by_size(run, "source")
    assert [lines[size] for size in (1, 4, 7)] == ["train.py:3", "/envs/torch/net.py:20", None]
    phases = ["unknown"] * 3 + ["forward"] * 3 + ["backward"] * 6 + ["optimizer"] * 5
    assert list(run.timeline["phase"]) == phases
    assert run.out_of_memory is None and codes(run) == ["snapshot_inferred"]


def test_frames_of_cpp_give_ops_and_finer_categories(tmp_path):
    linear = (
        "at::_ops::addmm::call(at::Tensor const&)",
        "torch::autograd::THPVariable_linear(_object*)",
        f"{TORCH}/nn/modules/linear.py:134:forward",
    )
    node = "torch::autograd::generated::AddmmBackward0::"
    step = Recorder()
    step.alloc("scratch", 1 * MIB, forward(20, *linear))
    step.alloc("workspace", 2 * MIB, forward(20, "at::cuda::getNewWorkspace()", *linear))
    step.alloc("saved", 3 * MIB, forward(20, *linear))
    step.free("scratch", forward(20, *linear))
    step.alloc("gathered", 6 * MIB, forward(20, f"{TORCH}/distributed/fsdp/_a.py:1:gather"))
    step.free("gathered", forward(21))
    step.alloc("again", 4 * MIB, forward(20) + backward())
    step.alloc("added", 5 * MIB, backward(node + "apply(int)"))
    step.free("saved", backward(node + "release_variables()"))
    step.free("added", backward("torch::autograd::AccumulateGrad::apply(int)"))
    run = loaded(tmp_path, step.snapshot())
    assert list(run.tensors[["op", "category", "recomputed"]].itertuples(False, None))[::-1] == [
        ("linear", "temporary", False),
        ("linear", "temporary", False),
        ("linear", "activation", False),
        (None, "activation", True),
        ("AddmmBackward0", "gradient", False),
        (None, "unknown", False),
    ]


def test_torchs_frames_are_known_without_their_folders(tmp_path):
    step = Recorder()
    called = ("functional.py:3:einsum", "mine.py:7:mix", "module.py:1790:_call_impl")
    step.alloc("a", MIB, frames(*called))
    step.alloc("b", 2 * MIB, frames("optimizer.py:76:step", "optimizer.py:533:wrapper"))
    run = loaded(tmp_path, step.snapshot())
    assert by_size(run, "source") == {1: "mine.py:7", 2: "optimizer.py:76"}
    assert by_size(run, "category") == {1: "activation", 2: "optimizer_state"}


def test_a_closure_is_not_part_of_the_update(tmp_path):
    step = Recorder()
    step.alloc("output", MIB, forward(20) + STEP)
    step.alloc("loss", 2 * MIB, frames("train.py:5:closure") + STEP)
    step.alloc("gradient", 3 * MIB)
    assert list(loaded(tmp_path, step.snapshot()).timeline["phase"])[2:] == ["forward", "backward"]


@pytest.mark.parametrize(
    ("requested", "fields", "settings", "block"),
    [
        (11, {}, {}, 12),
        (10.5, {}, {}, 10.5),
        (11, {"is_expandable": True}, {}, 11),
        (10.5, {}, {"max_split_size": 10 * MIB}, 12),
        (8.5, {}, {"roundup_power2_divisions": {"8": 4}}, 10),
        (1 / MIB, {}, {}, 512 / MIB),
    ],
)
def test_sizes_are_whole_blocks(tmp_path, requested, fields, settings, block):
    history = entries(*((a, 0, requested) for a in ("alloc", "free_requested", "free_completed")))
    snapshot = {"segments": [segment((12, "inactive"), **fields)], "device_traces": [history]}
    run = loaded(tmp_path, {**snapshot, "allocator_settings": settings})
    assert run.allocated_bytes == block * MIB


def test_an_older_blocks_remainder_shows_by_its_later_neighbour(tmp_path):
    history = entries(("alloc", 4, 16), ("free_requested", 0, 3.5), ("free_completed", 0, 3.5))
    final = segment((4, "inactive"), (16, "active_allocated"))
    run = loaded(tmp_path, {"segments": [final], "device_traces": [history]})
    assert (run.resident_bytes, run.allocated_bytes) == (4 * MIB, 20 * MIB)
    assert codes(run) == ["snapshot_older_blocks", "snapshot_without_frames"]
    assert set(run.tensors["category"]) == set(run.timeline["phase"]) == {"unknown"}


def test_a_block_that_waits_for_a_stream_is_not_allocated(tmp_path):
    history = entries(("free_completed", 8, 4), ("alloc", 0, 4), ("free_requested", 0, 4))
    final = segment((4, "active_pending_free"), (16, "inactive"))
    run = loaded(tmp_path, {"segments": [final], "device_traces": [history]})
    assert list(run.timeline["total"]) == [0, 4 * MIB, 0]
    assert "snapshot_incomplete" not in codes(run)


@pytest.mark.parametrize("start", range(2, 32, 3))
def test_a_truncated_history_says_so_and_keeps_the_later_totals(tmp_path, start):
    snapshot = training_step().snapshot()
    whole = list(loaded(tmp_path, snapshot).timeline["total"])
    del snapshot["device_traces"][0][:start]
    run = loaded(tmp_path, snapshot)
    assert list(run.timeline["total"]) == whole[-len(run.timeline) :]
    assert codes(run) == ["snapshot_truncated", "snapshot_inferred"]
    assert (by_size(run, "category")[1], by_size(run, "source")[1]) == ("parameter", "train.py:3")


@pytest.mark.parametrize("form", ["dict", "list", "torch 2.0"])
def test_without_a_history_no_peak_is_claimed(tmp_path, form):
    segments = training_step().snapshot()["segments"]
    for block in (each["blocks"][0] for each in segments if form == "torch 2.0"):
        block["history"] = [{"frames": block.pop("frames")}]
    run = loaded(tmp_path, segments if form == "list" else {"segments": segments})
    assert (run.resident_bytes, run.allocated_bytes, run.reserved_bytes) == (15 * MIB, None, None)
    assert run.peak_event["phase"] == "unknown" and run.at_peak["optimizer_state"] == 3 * MIB
    assert "has no history" in run.notices[0] and "\n  peak" not in run.summary()


@pytest.mark.parametrize(
    ("skipped", "has_gaps"),
    [
        (["free_requested"], False),
        (["free_completed"], False),
        (["free_requested", "free_completed"], True),
    ],
)
def test_skipped_actions(tmp_path, skipped, has_gaps):
    step = training_step()
    step.history = [entry for entry in step.history if entry["action"] not in skipped]
    run = loaded(tmp_path, step.snapshot())
    assert ("snapshot_incomplete" in codes(run)) == has_gaps
    assert (run.peak_bytes == 42 * MIB) != has_gaps


def test_a_failed_request(tmp_path):
    step = Recorder()
    step.alloc("cached", 3 * MIB, forward(20))
    step.alloc("saved", MIB, forward(20))
    step.free("cached", forward(21))
    step.alloc("made in backward", 2 * MIB)
    step.fail(2**40, forward(22))
    run = loaded(tmp_path, step.snapshot())
    assert run.out_of_memory == {
        "requested_bytes": 2**40,
        "source": "/envs/torch/net.py:22",
        "step": None,
        "reserved_unusable_bytes": 3 * MIB,
        "event": 4,  # three allocations and a free
    }
    assert "ran out of memory, with 3.0 MiB allocated and 6.0 MiB reserved" in run.notices[0]
    assert by_size(run, "category")[2] == "unknown"  # backward never got to its end


@pytest.mark.parametrize(("fails", "device", "other"), [(False, 2, "0 (1.0"), (True, 0, "2 (42.0")])
def test_of_several_devices_the_failed_or_the_fullest_is_read(tmp_path, fails, device, other):
    small, large = Recorder(), training_step()
    small.alloc("a", MIB)
    if fails:
        small.fail(2**40)
    segments = [*small.segments.values(), *({**s, "device": 2} for s in large.segments.values())]
    run = loaded(
        tmp_path, {"segments": segments, "device_traces": [small.history, [], large.history]}
    )
    assert run.environment["device"] == f"cuda:{device}"
    assert f"Their peaks: cuda:{other} MiB)." in " ".join(run.notices)


def test_it_is_called_emulated_only_if_the_frames_tell(tmp_path):
    step = training_step()
    run = loaded(tmp_path, step.snapshot())
    assert run.environment == {"device": "cuda:0", "emulated": None, "origin": "snapshot"}
    assert "from a snapshot; not known to be real or emulated" in run.summary()
    step.alloc("a", 10 * MIB, forward(30, "/lib/inspector/emulation/kernels.py:5:_run"))
    run = loaded(tmp_path, step.snapshot())
    assert "from a snapshot; emulated" in run.summary()
    assert by_size(run, "source")[10] == "/envs/torch/net.py:30"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_name_protocol_and_compression_will_do_and_it_can_be_saved(tmp_path, protocol):
    content = pickle.dumps(training_step().snapshot(), protocol)
    (tmp_path / "dump").write_bytes(gzip.compress(content) if protocol % 2 else content)
    run = inspector.load(tmp_path / "dump")
    run.save(tmp_path / "json.pickle")
    again = inspector.load(tmp_path / "json.pickle")
    assert again.peak_bytes == 42 * MIB and again.summary() == run.summary()


def test_compare_matches_by_line(run):
    write(Path("a.pickle"), training_step().snapshot())
    write(Path("b.pickle"), training_step(hidden=5 * MIB).snapshot())
    status, out, error = run("a.pickle", "b.pickle", "--json", command="compare")
    assert status == 0 and "matched by their lines" in error
    for table in ("saved", "at_peak"):
        changes = [(row["source"], row["change_bytes"]) for row in json.loads(out)[table]]
        assert [each for each in changes if each[1]] == [("/envs/torch/net.py:20", MIB)]
    shown = run("a.pickle", "b.pickle", command="compare")[1]
    assert "net.py:20" in shown and "(top level)" not in shown


def test_compare_with_a_tracked_run_reports_no_module_as_removed(tmp_path):
    snapshot = loaded(tmp_path, {"segments": training_step().snapshot()["segments"]})
    with pytest.warns(UserWarning) as warned:
        changes = inspector.compare(ROOT / "tests/data/run-v1.json", snapshot)
    assert changes.modules.empty and "from a snapshot" in repr(changes)
    assert any("later snapshot's history is missing" in str(each.message) for each in warned)


def test_a_strangers_text_stays_text(run):
    step = Recorder()
    step.alloc("a", MIB, frames("<script>alert(1)<!--\x1b[2J[red].py:1:forward"))
    step.fail(MIB, frames("</script><img src=x>.py:1:forward"))
    path = write(Path("<b>.pickle"), step.snapshot())
    assert "<!--?[2J[red].py:1" in inspector.load(path).summary(200)
    assert run(str(path), command="report")[0] == 0
    page = Path("report.html").read_text()
    assert "from a snapshot" in page and "&lt;img src=x&gt;" in page
    assert not any(text in page for text in ("<script>alert", "<img src=x", "<b>.pickle"))


@pytest.mark.slow
def test_it_needs_no_torch(tmp_path):
    code = """
import sys, inspector
run = inspector.load(sys.argv[1])
inspector.write_report(run, sys.argv[1] + ".html")
inspector.compare(run, run), inspector.export.snapshot(run)
assert "torch" not in sys.modules
"""
    path = write(tmp_path / "a.pickle", training_step().snapshot())
    subprocess.run([sys.executable, "-c", code, path], cwd=ROOT, check=True)


def test_failed_requests_that_were_caught_are_not_running_out(tmp_path):
    """As cuDNN's, which goes on with a smaller workspace."""
    step = Recorder()
    step.fail(2**40, forward(20))
    step.alloc("saved", MIB, forward(20))
    step.alloc("first gradient", 2 * MIB)
    step.fail(2**39)
    step.alloc("second gradient", 3 * MIB)
    step.free("saved")
    run = loaded(tmp_path, step.snapshot())
    assert run.out_of_memory is None and run.advice.empty
    assert codes(run)[0] == "snapshot_caught_failures" and ": 2." in run.notices[0]
    assert "out of memory" not in run.summary().lower()
    assert by_size(run, "category")[2] == "gradient"
    step.fail(2**38, forward(21))
    step.free("first gradient")  # as the error unwinds
    assert loaded(tmp_path, step.snapshot()).out_of_memory["requested_bytes"] == 2**38


def forward_of_layers(step, batch, kept):
    """An embedding, eight layers and a head. Only the results of the `kept` lines stay."""
    for layer, line in enumerate([20, *[21, 22] * 8, 23]):
        step.alloc((batch, layer), 4 * MIB, forward(line))
        if line not in kept:
            step.free((batch, layer), forward(line))


@pytest.mark.parametrize("ending", ["backward", "failure", "nothing"])
def test_what_layer_after_layer_keeps_is_not_called_collected(tmp_path, ending):
    forward_of_layers(step := Recorder(), 0, kept=[21])
    if ending == "backward":
        step.alloc("gradient", MIB)
    elif ending == "failure":
        step.fail(8 * MIB, forward(24))
    assert "collected_results" not in set(loaded(tmp_path, step.snapshot()).advice["cause"])


@pytest.mark.parametrize("trains", [False, True])
def test_what_batch_after_batch_keeps_is_called_collected(tmp_path, trains):
    step = Recorder()
    for batch in range(6):
        forward_of_layers(step, batch, kept=[23])
        if trains:
            step.alloc((batch, "flowing"), MIB)
            step.free((batch, "flowing"))
    for batch in range(6):
        step.free((batch, 17))
    sources = loaded(tmp_path, step.snapshot()).advice.set_index("cause")["source"]
    assert sources["collected_results"] == "/envs/torch/net.py:23"
