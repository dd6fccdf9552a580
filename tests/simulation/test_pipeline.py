"""A pipeline's time and its cuts, against the textbook's formulas and against trying all cuts."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inspector.simulation.pipeline import StageEvent, StageStep, step_seconds
from inspector.simulation.stage_cuts import Piece, even_cuts


def stage(index, count, order, seconds, transfer=0.0):
    """`order` has ("F" or "B", micro-batch). Receives are posted early, and sends not awaited."""
    events, now = [], 0.0
    for kind, batch in order:
        source, target = (index - 1, index + 1)[:: 1 if kind == "F" else -1]
        if 0 <= source < count:
            name = f"{kind}{batch}>{index}"
            events.insert(0, StageEvent("receive", name, 0, transfer))
            events.append(StageEvent("await_receive", name, now, transfer))
        now += seconds[kind]
        if 0 <= target < count:
            events.append(StageEvent("send", f"{kind}{batch}>{target}", now, transfer))
    return StageStep(events, now)


def one_forward_one_backward(index, count, batches):
    ahead = min(count - index, batches)
    order = [("F", each) for each in range(ahead)]
    for each in range(batches):
        order += [("B", each), *([("F", each + ahead)] if each + ahead < batches else [])]
    return order


@given(st.integers(2, 6), st.integers(1, 10), st.floats(0.1, 5), st.floats(0.1, 5))
def test_the_bubble_is_as_long_as_one_micro_batch_on_the_other_stages(count, batches, f, b):
    all_then_all = [(kind, each) for kind in "FB" for each in range(batches)]
    for order_of in (lambda *_: all_then_all, one_forward_one_backward):
        stages = [
            stage(at, count, order_of(at, count, batches), {"F": f, "B": b}) for at in range(count)
        ]
        assert step_seconds(stages) == pytest.approx((batches + count - 1) * (f + b))


def test_the_slowest_stage_sets_the_pace_and_each_hop_adds_its_transfer():
    order = [(kind, each) for kind in "FB" for each in range(8)]
    times = [{"F": 1, "B": 2}, {"F": 3, "B": 6}, {"F": 1, "B": 2}]
    stages = [stage(at, 3, order, each, transfer=0.25) for at, each in enumerate(times)]
    assert step_seconds(stages) == pytest.approx(8 * 9 + 2 * 3 + 4 * 0.25)


def test_sends_that_a_backend_has_buffered_do_not_hang_it():
    def sends_first(own, other):
        actions = [("send", own), ("await_send", own), ("receive", other), ("await_receive", other)]
        return StageStep([StageEvent(*each, 1, 0) for each in actions], 3)

    assert step_seconds([sends_first("a", "b"), sends_first("b", "a")]) == 3


@given(
    st.lists(st.builds(Piece, *[st.integers(0, 9)] * 3), min_size=2, max_size=9),
    st.integers(1, 4),
    st.sets(st.integers(1, 8), max_size=3),
)
def test_no_cuts_are_quicker_and_no_equally_quick_ones_hold_less(pieces, count, forbidden):
    blocks, held = len(pieces) - 1, [count - at for at in range(count)]

    def costs(cuts):
        spans = itertools.pairwise([*cuts[:-1], blocks + 1])
        totals = [Piece.total(pieces[start:stop]) for start, stop in spans]
        sizes = (4 * t.weight_bytes + n * t.saved_bytes for t, n in zip(totals, held, strict=True))
        return max(each.work for each in totals), max(sizes)

    forbidden -= {blocks}
    places = [at for at in range(1, blocks) if at not in forbidden]
    ways = [[0, *inner, blocks] for inner in itertools.combinations(places, count - 1)]
    cuts = even_cuts(pieces, held, forbidden)
    assert (cuts in ways and costs(cuts) == min(map(costs, ways))) if ways else cuts is None
