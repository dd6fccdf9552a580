"""Which layouts `--shard auto` considers, and which it runs. The trials here are made up."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from inspector.cli.fit_layouts import with_global_batch
from inspector.jobs.job import Job
from inspector.jobs.layout import Layout, check_pipeline, parse_layout
from inspector.results.errors import InspectorError
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.layouts.candidate import LayoutCandidate
from inspector.studies.fit.layouts.costs import ModelFacts
from inspector.studies.fit.layouts.formulas import LayoutEstimate
from inspector.studies.fit.layouts.search import LISTED, LayoutSearch
from inspector.studies.fit.layouts.space import Wishes, candidates_for

CAPACITY, LIMIT, BLOCKS = 10**6, 950_000, 8


def facts_of(blocks=BLOCKS, experts=0, heads=4, length=1024):
    tensor_ranks = [n for n in range(1, heads + 1) if heads % n == 0]
    paths = [f"blocks.{n}" for n in range(blocks)]
    return ModelFacts("Model", None, paths, experts, tensor_ranks, length, 2, 2)


@pytest.mark.parametrize("seed", range(20))
def test_each_candidate_runs_the_global_batch_on_all_ranks(seed):
    draw = random.Random(seed).choice
    ranks, blocks, experts = draw([1, 6, 8, 24, 64]), draw([0, 3, 12]), draw([0, 6])
    facts = facts_of(blocks, experts, draw([1, 12, 32]), draw([0, 1000, 32768]))
    wishes = Wishes(ranks, ranks * draw([1, 3, 16]), schedule=draw([None, "gpipe", "interleaved"]))
    candidates = candidates_for(wishes, facts, is_wide=draw([False, True]))
    assert LayoutCandidate(Layout(ddp=ranks), 1, wishes.global_batch // ranks) in candidates
    assert len(set(candidates)) == len(candidates)
    for each in candidates:
        pp, ddp, fsdp, ep, cp, tp = parse_layout(str(each.layout), ranks)
        assert each.batch * each.accumulate * ddp * fsdp * ep == wishes.global_batch
        assert tp in facts.tensor_ranks and (experts or 1) % ep == 0
        assert cp == 1 or facts.length % (2 * cp) == 0
        if pp > 1:
            assert each.stages <= blocks and wishes.schedule in (None, each.schedule)
            job = Job(ranks=ranks, shard=str(each.layout), schedule=each.schedule)
            check_pipeline(job.changed(accumulate=each.accumulate))


def test_the_meshes_of_four_ranks():
    meshes = {str(each.layout) for each in candidates_for(Wishes(4, 16, batch=2), facts_of())}
    pairs = {f"{a}=2,{b}=2" for a, b in itertools.combinations(["ddp", "fsdp", "tp", "pp"], 2)}
    assert meshes == {"ddp=4", "fsdp=4", "tp=4", "pp=4"} | pairs - {"ddp=2,fsdp=2"}


class World:
    """Each candidate has a true need and time, and estimates that are off by up to `error`."""

    def __init__(self, seed, error=0.0, least_need=0.3, fails=lambda candidate: False):
        self.candidates = candidates_for(Wishes(16, 32, schedule="1f1b"), facts_of())
        draw, self._fails = random.Random(seed).uniform, fails
        self._figures = {
            each: [draw(least_need, least_need + 3) * CAPACITY, draw(1, 2)]
            + [draw(1 - error, 1 + error) for _ in range(2)]
            for each in self.candidates
        }

    def truth(self, candidate):
        need, seconds, *_ = self._figures[candidate.plain]
        share = candidate.checkpointed / BLOCKS
        return int(need * (1 - share / 2)), seconds * (1 + share / 3)

    def estimate(self, candidate):
        errors = self._figures[candidate.plain][2:]
        return LayoutEstimate(*(a * b for a, b in zip(self.truth(candidate), errors, strict=True)))

    def most_checkpointed(self, candidate):
        return BLOCKS

    def measure(self, candidate):
        if self._fails(candidate):
            raise InspectorError("It cannot be cut.")
        need, seconds = self.truth(candidate)
        return JobOutcome(need <= CAPACITY, 0, CAPACITY, reserved_bytes=need, seconds=seconds)

    def searched(self, threads=1, checkpointed=None):
        search = LayoutSearch(self, self.measure, LIMIT, checkpointed)
        search.candidates = self.candidates
        with ThreadPoolExecutor(threads) as pool:
            search.run(pool)
        return search

    def quickest(self):
        ways = (c._replace(checkpointed=n) for c in self.candidates for n in range(BLOCKS + 1))
        return min(seconds for need, seconds in map(self.truth, ways) if need <= LIMIT)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("error, within", [(0, 1.05), (0.04, 1.15)])
def test_it_lists_trials_that_fit_and_the_first_is_near_the_best(seed, error, within):
    world = World(seed, error)
    search = world.searched()
    ranked = search.ranked()
    assert len({each.candidate.layout for each in ranked}) == len(ranked) >= LISTED
    figures = [(each.needed_bytes, each.seconds) for each in ranked]
    assert figures == sorted((world.truth(each.candidate) for each in ranked), key=lambda f: f[1])
    assert max(need for need, _ in figures) <= LIMIT
    assert ranked[0].seconds <= within * world.quickest()
    assert len(search.tried) <= 12 < len(world.candidates) / 4
    assert world.searched(threads=4).tried == search.tried


def test_a_given_count_of_checkpoints_is_kept():
    assert {each.candidate.checkpointed for each in World(0).searched(1, 3).tried} == {3}


def test_a_kind_that_fails_is_given_up():
    searches = [World(n, fails=lambda each: each.layout.pp > 1).searched() for n in range(8)]
    assert all(len(each.failures) <= 6 and len(each.ranked()) >= LISTED for each in searches)
    assert any(each.failures for each in searches)


def test_a_long_pipeline_that_fails_leaves_the_short_ones():
    world = World(0, fails=lambda each: each.layout.pp > 2)
    world.candidates = [each for each in world.candidates if each.layout.pp > 1]
    search = world.searched()
    assert search.failures and {each.candidate.layout.pp for each in search.ranked()} == {2}


def test_if_nothing_can_fit_only_the_smallest_are_run():
    world = World(2, least_need=5)
    search = world.searched()
    least = min(world.truth(each._replace(checkpointed=BLOCKS))[0] for each in world.candidates)
    assert not search.ranked() and len(search.tried) == 2
    assert search.tried[0].needed_bytes == least


@pytest.mark.parametrize(
    "shard, keywords, accumulate, expected",
    [
        ("fsdp=4,tp=2", {}, 1, (1, 16)),
        ("ddp=2,ep=2,pp=2", {"batch": 2}, 1, (2, 8)),
        ("cp=8", {}, 4, (16, 4)),
        ("fsdp", {"batch": 2}, 4, (2, 4)),
    ],
)
def test_a_global_batch_completes_a_given_layout(shard, keywords, accumulate, expected):
    job = with_global_batch(Job("x:y", keywords, ranks=8, shard=shard, accumulate=accumulate), 64)
    assert (job.keywords["batch"], job.accumulate) == expected


@pytest.mark.parametrize(
    "command, flags, words",
    [
        ("fit", "--gpu h100 --shard auto", "needs a number of ranks"),
        ("track", "--ranks 4 --shard auto", "Only `inspector fit` takes --shard auto"),
        ("fit", "--gpu h100,l4 --ranks 4 --shard auto", "one kind of GPU"),
        ("fit", "--gpu h100 --ranks 4 --shard auto --largest seq", "name a layout"),
        ("fit", "--gpu h100 --ranks 4 --shard auto --generate 4", "is for training"),
        ("fit", "--gpu h100 --ranks 4 --shard auto --shard-set replicas=2", "chooses the replicas"),
        ("fit", "--gpu h100 --ranks 4 --shard auto --shard-set x=2", "auto takes no --shard-set x"),
        ("fit", "--gpu h100 --ranks 4 --shard fsdp --global-batch 6", "Give a multiple of 4"),
        ("fit", "--gpu h100 --batch 2 --accumulate 2 --global-batch 8", "Leave --accumulate out"),
    ],
)
def test_errors(run, command, flags, words):
    status, _, error = run("mine.py:build", *flags.split(), command=command)
    assert status and words in " ".join(error.split()) and "Traceback" not in error
