"""Ranks that wait for each other are found, and no others."""

import random

import pytest

from inspector.jobs.launching import deadlocks
from inspector.jobs.launching.deadlocks import DeadlockFinder, Wait
from inspector.jobs.launching.launch import LOCAL_RANK, Launch, torchrun_variables
from inspector.jobs.placement import Placement
from inspector.results.errors import InspectorError


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(deadlocks, "_LOOK_SECONDS", 0)


def finder_of(folder, rank, *others, may_give_up=False):
    wait = Wait(others, f"line {rank}", may_give_up)
    return DeadlockFinder(rank, wait, lambda each: folder / f"{each}.waiting")


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_is_stuck_if_no_working_rank_could_free_it(tmp_path, seed):
    draws, ranks = random.Random(seed), range(5)
    waits = {
        rank: draws.sample([each for each in ranks if each != rank], draws.choice([1, 1, 1, 2]))
        for rank in ranks
        if draws.random() < 0.85
    }
    free = {*ranks} - waits.keys()
    for _ in ranks:
        free |= {rank for rank, others in waits.items() if free.intersection(others)}
    finders, stuck = {r: finder_of(tmp_path, r, *others) for r, others in waits.items()}, set()
    for rank in [*finders] * 6:
        try:
            assert not finders[rank].must_give_up()
        except InspectorError as error:
            assert all(f"rank {each}: line {each}" in str(error) for each in [rank, *waits[rank]])
            stuck.add(rank)
    assert stuck == {*ranks} - free


def test_a_rank_that_has_yet_to_look_again_is_not_stuck(tmp_path):
    """Its message may have come since, while it waited for a core."""
    first, second = finder_of(tmp_path, 0, 1), finder_of(tmp_path, 1, 0)
    second.must_give_up()
    assert not any(first.must_give_up() for _ in range(10))


def test_a_rank_that_may_give_up_does_so_for_all(tmp_path):
    first, second = finder_of(tmp_path, 0, 1), finder_of(tmp_path, 1, 0, may_give_up=True)
    assert [(first.must_give_up(), second.must_give_up()) for _ in range(6)][-1] == (False, True)


def test_any_rank_can_be_started_from_one_ranks_launch():
    own, other = Placement(0, 16, 8), Placement(11, 16, 8)
    launch = Launch(["x.py", f"--local_rank={LOCAL_RANK}", "${rank}"], torchrun_variables(own), ".")
    words, variables = launch.of(other)
    assert words == ["x.py", "--local_rank=3", "${rank}"]
    assert variables.items() >= other.variables().items()
