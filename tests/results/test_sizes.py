"""Sizes as people type them."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inspector
from inspector.emulation import choose_gpu
from inspector.results.budget import budget_bytes
from inspector.results.sizes import parse_size
from tests.support.paths import DATA

PROFILE = DATA / "profile-v2.json"


@given(st.integers(0, 2**30))
def test_any_count(count):
    assert parse_size(f" {count} ") == parse_size(f"{count}B") == parse_size(f"{count:_}") == count
    assert parse_size(f"{count}.5KiB") == parse_size(f"{count:,}.5 Ki") == 1024 * count + 512
    assert parse_size(f"{count} gb") == parse_size(f"{count}e9") == count * 10**9


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("24G", 24 * 1000**3),
        ("24Gi", 24 * 1024**3),
        ("512m", 512 * 1000**2),
        (".5\N{NO-BREAK SPACE}TiB", 2**39),
        ("1.5E+09", 15 * 10**8),
        ("2e3 MB", 2 * 1000**3),
        ("8,000,000 bytes", 8 * 1000**2),
        ("123456.7", 123456),
        (123456.7, 123456),
        (24e9, 24 * 1000**3),
        (numpy.float32(2048), 2048),
        (numpy.int64(1), 1),
        (0.0, 0),
    ],
)
def test_a_size(size, nbytes):
    assert budget_bytes(size) == nbytes


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("0.5", r"Did you mean 0.5GiB or 50%\?"),
        (0.5, r"Did you mean 0.5GiB or 50%\?"),
        (1.0, r"Did you mean 1.0GiB or 100%\?"),
        ("5e-1", "or 50%"),
        ("7.5", r"lacks its unit. Did you mean 7.5GiB\?"),
        ("1,024MiB", "with a point for decimals"),
        ("24iB", "Cannot read"),
        ("1e99", "more than any machine has"),
        ("-5%", "Cannot read the budget"),
        (float("nan"), "cannot be nan"),
    ],
)
def test_a_budget_that_is_unclear(budget, message):
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.plan(PROFILE, budget)


def test_a_percentage_is_of_the_unplanned_step(run):
    profile = inspector.load(PROFILE)
    budget = profile.peak_bytes * 75 // 100
    assert str(inspector.plan(profile, "75%")) == str(inspector.plan(profile, budget))
    assert (
        f'"budget_bytes": {budget},'
        in run(str(PROFILE), "--budget=75 %", "--json", command="plan")[1]
    )
    assert f"memlimit {budget}\n" in inspector.export.twremat(PROFILE, "75%")
    whole = inspector.plan(profile, "100%", total=True)
    assert whole.choices.empty and whole.needed_bytes == profile.peak_bytes + profile.resident_bytes
    assert not inspector.plan(profile, "99.9%", total=True).choices.empty
    assert (
        "no peak to take a percentage of"
        in run("mine.py:build", "--budget=50%", command="scale")[2]
    )


@pytest.mark.filterwarnings("ignore:The environments differ")
def test_other_sizes_are_read_in_the_same_way():
    assert choose_gpu("h100", "24Gi").memory_bytes == 24 * 1024**3
    assert choose_gpu("h100", 24e9).memory_bytes == 24 * 1000**3
    comparison = inspector.compare(DATA / "profile-v3.json", PROFILE)
    assert comparison.failures("1K") and not comparison.failures(1e9)
