"""The parts of `fit` that need no GPU."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import inspector
from inspector import InspectorError
from inspector.results.notices import Notice
from inspector.results.optimizers import find_optimizer
from inspector.runtime.workloads.optimizers import make_optimizer
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.largest import find_largest
from tests.support.paths import DATA

CAPACITY = 10**9


def trial_of(peak, waste=1.0):
    """As a run that is cut short by the capacity, it shows its peak only if it fits."""
    fits = peak * waste <= CAPACITY
    return JobOutcome(fits, 0, CAPACITY, lasting_bytes=1000, pass_bytes=peak if fits else None)


@given(
    each=st.integers(100, 2 * CAPACITY),
    square=st.sampled_from([0, 1, 500]),
    waste=st.floats(1, 1.5),
    start=st.integers(1, 100_000),
    share=st.sampled_from([1.0, 1.01, 1.03]),
)
def test_the_largest_fits_and_the_next_does_not(each, square, waste, start, share):
    tried = []

    def attempt(size):
        tried.append(size)
        return trial_of(1000 + each * size + square * size**2, waste)

    size = find_largest(attempt, {start: attempt(start)}, CAPACITY, share).size
    assert len(tried) == len(set(tried)) < 45
    assert size == 0 or attempt(size).fits
    assert not attempt(max(size + 1, math.ceil(size * share))).fits


@given(each=st.integers(10**5, CAPACITY), waste=st.floats(1, 1.5), percent=st.integers(1, 50))
def test_the_recommended_size_leaves_the_margin_and_the_next_does_not(each, waste, percent):
    def attempt(size):
        reserved = int(each * size * waste)
        return JobOutcome(reserved <= CAPACITY, 0, CAPACITY, each * size, reserved, 0, each * size)

    size = find_largest(attempt, {1: attempt(1)}, CAPACITY, 1.0, percent / 100).size
    room = (1 - percent / 100) * CAPACITY
    assert int(each * size * waste) <= room < int(each * (size + 1) * waste)


@pytest.mark.parametrize(
    ("reserved", "lasting", "missing", "verdict"),
    [
        (900, 100, 100, True),
        (900, 100, 101, None),
        (900, 100, None, None),
        (1001, 100, 100, False),
        (1001, 100, None, None),
        (2000, 1001, None, False),
    ],
)
def test_no_verdict_where_a_missing_part_could_decide(reserved, lasting, missing, verdict):
    doubt = Notice("any", (("missing_bytes", missing),), "")
    trial = JobOutcome(reserved <= 1000, 0, 1000, reserved, reserved, lasting, notices=(doubt,))
    assert trial.verdict is verdict


def test_an_exact_law_takes_that_size_and_the_next():
    tried = []

    def attempt(size):
        tried.append(size)
        return trial_of(1000 + 47_000_000 * size)

    assert find_largest(attempt, {2: trial_of(94_001_000)}, CAPACITY, 1.002) == (21, None)
    assert tried == [21, 22]


def test_a_size_that_the_model_refuses_is_found_exactly():
    def attempt(size):
        if size > 1024:
            raise InspectorError("too long")
        return trial_of(1000 + size)

    assert find_largest(attempt, {100: attempt(100)}, CAPACITY, 1.01) == (1024, "too long")


def test_a_size_that_memory_does_not_depend_on_ends():
    flat = trial_of(1000)
    assert find_largest(lambda _: flat, {1: flat}, CAPACITY, 1.01).obstacle


@pytest.mark.parametrize("typed", ["adamw-fused", "adamw_torch_fused", "FusedAdamW"])
def test_an_optimizer_as_users_name_it(typed):
    optimizer = make_optimizer(find_optimizer(typed), torch.nn.Linear(2, 2))
    assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpu", "h101"], "Did you mean 'h100'"),
        (["--margin", "0.05"], "Write a percentage with its sign"),
        (["--margin", "100"], "Give less than 100%"),
        (["--largest", "width"], "Use --largest batch or seq"),
        (["--device", "cpu"], "For the CPU, use `inspector scale`"),
        (["--shard", "fsdp"], "--shard needs a number of ranks"),
        (["--generate", "8", "--accumulate", "2"], "--generate does not train"),
    ],
)
def test_bad_flags(run, flags, words):
    status, _, error = run("mine.py:build", *flags, command="fit")
    assert status == 2 and words in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu(run):
    status, _, error = run("mine.py:build", command="fit")
    assert status == 2 and "as in --gpu rtx4090" in error


def test_a_stored_answer_opens(tmp_path):
    stored = json.loads((DATA / "fit-v1.json").read_text())
    answer = inspector.load(DATA / "fit-v1.json")
    assert (answer.fits, answer.needed_bytes, answer.largest) == (False, stored["needed_bytes"], 6)
    assert answer.remedies["code"].tolist() == [row["code"] for row in stored["remedies"]]
    assert "batch 4 with accumulation over 8" in answer.summary()
    (tmp_path / "fit.json").write_text(json.dumps(stored | {"fits": True}))
    with pytest.raises(InspectorError, match="its verdict contradicts its figures"):
        inspector.load(tmp_path / "fit.json")
