"""Reading `--shard` and `--schedule`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inspector.jobs.job import Job
from inspector.jobs.layout import (
    SCHEDULES,
    Layout,
    check_pipeline,
    find_schedule,
    parse_layout,
    schedule_of,
    stages_on,
)
from inspector.results.errors import InspectorError


@given(st.builds(Layout, *[st.integers(1, 5)] * len(Layout._fields)))
def test_a_layout_can_be_typed_back(layout):
    assert parse_layout(str(layout), layout.ranks) == layout
    assert [layout.stage_of(layout.rank_of(at)) for at in range(layout.pp)] == [*range(layout.pp)]
    assert layout.stage_of(layout.ranks - 1) == layout.pp - 1


@pytest.mark.parametrize(
    "text", ["fsdp=4,tp=2,pp=8", "PP = 8, TP=2, fsdp=4,", "tp=2 pp=8 fsdp=04", "fsdp,tp=2,pp=8"]
)
def test_a_mesh_as_users_type_it(text):
    assert parse_layout(text, 64) == Layout(pp=8, fsdp=4, tp=2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("fsdp=4,tp=2", "takes 4 × 2 = 8 ranks, and there are 64. Give --ranks 8"),
        ("pp=4,tp=2", "Add fsdp=8"),
        ("fsdp,tp=3", "there are 64"),
        ("fsdp,tp=128", "there are 64"),
        ("dp=64", "choose ddp or fsdp"),
        ("tp=8,tp=8", "names tp twice"),
        ("tp=0,fsdp=64", "a whole number from 1"),
        ("tp=2.0", "a whole number from 1"),
        ("fsdp,tp", "lacks sizes"),
        (",", "lacks sizes"),
    ],
)
def test_a_bad_mesh_is_named(text, words):
    with pytest.raises(InspectorError, match=words):
        parse_layout(text, 64)


def test_the_default_schedule_takes_any_number_of_micro_batches():
    jobs = [Job(ranks=4, shard="pp", accumulate=count) for count in (1, 3, 4, 9)]
    assert [schedule_of(each, Layout(pp=4)) for each in jobs] == ["gpipe", "gpipe", "1f1b", "1f1b"]


def test_a_schedule_may_have_torchs_or_torchtitans_name():
    typed = "1F1B", "GPipe", "Interleaved1F1B", "ScheduleInterleavedZeroBubble", "ZBVZeroBubble"
    names = "1f1b", "gpipe", "interleaved", "zero-bubble", "zero-bubble-v"
    assert tuple(map(find_schedule, typed)) == names


@given(st.integers(2, 16), st.sampled_from([*SCHEDULES]))
def test_each_stage_is_on_one_rank(pp, schedule):
    stages = sorted(each for place in range(pp) for each in stages_on(place, pp, schedule))
    assert stages == [*range(pp * SCHEDULES[schedule][1])]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"accumulate": 3, "schedule": "1f1b"}, "Give --accumulate 4 or more"),
        ({"accumulate": 9, "schedule": "interleaved"}, "a multiple of 4"),
        ({"accumulate": 4, "generate": 8}, "Leave --generate out"),
        ({"shard": "fsdp", "schedule": "gpipe"}, "has no pipeline"),
    ],
)
def test_what_a_schedule_cannot_run_is_refused(fields, words):
    with pytest.raises(InspectorError, match=words):
        check_pipeline(Job(ranks=4, shard="pp").changed(**fields))
