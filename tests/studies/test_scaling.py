"""Laws from small runs, against plain steps at other sizes."""

import functools
import itertools
import pickle
import random
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import inspector
from inspector.studies.scaling.polynomials import interpolate
from tests.support import oracle
from tests.support.models import MODELS, Lambda, MeanSquare
from tests.support.steps import whole_device_bytes

pytestmark = pytest.mark.slow

SMALL = {"batch": [2, 3, 5], "seq": [16, 32, 64]}


def toy(body):
    """A factory whose model applies `body` to a projection of shape (batch, seq, 8)."""

    def factory(batch, seq):
        model = Lambda(lambda m, x: body(m.project(x)).sum(), project=nn.Linear(8, 8))
        return model, (torch.randn(batch, seq, 8),), {}

    return factory


attention = toy(lambda x: (x @ x.mT).softmax(-1) @ x)


def mlp(batch, width=64, layers=2):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers)]
    return MeanSquare(nn.Sequential(*blocks)), (torch.randn(batch, width),), {}


def assert_predicts(scaling, factory, **point):
    truth = oracle.step(*factory(**point))
    assert scaling.held_bytes(**point) == truth.held_bytes
    assert scaling.peak_bytes(**point) == truth.peak_bytes


@pytest.mark.filterwarnings("error:This prediction")
@pytest.mark.parametrize("name", ["gpt2", "llama", "encoder"])
def test_seven_small_runs_predict_a_larger_step(name):
    scaling = inspector.fit_scaling(MODELS[name], batch=[2, 3], seq=[16, 32, 64])
    assert_predicts(scaling, MODELS[name], batch=6, seq=200)
    assert not scaling.notices


def test_the_formula_is_printed_with_its_check():
    seen = []
    scaling = inspector.fit_scaling(lambda **at: seen.append(at) or attention(**at), **SMALL)
    # The softmax's result, the projection and the loss, in float32.
    assert "held_bytes = 4·batch·seq² + 32·batch·seq + 4\n" in str(scaling)
    assert "Checked on batch=4, seq=48" in str(scaling)
    assert len(seen) == 10 and seen[-1] == {"batch": 4, "seq": 48}


def test_with_four_values_the_largest_is_the_check():
    seen = []
    sizes = {"batch": range(2, 6), "seq": numpy.array([16, 32, 48, 64])}
    scaling = inspector.fit_scaling(lambda **at: seen.append(at) or attention(**at), **sizes)
    assert len(seen) == 16 and "Fitted to 9 " in str(scaling)
    assert_predicts(scaling, attention, batch=16, seq=512)


def test_the_peak_moves_from_the_weights_gradients_to_the_activations():
    factory = functools.partial(mlp, width=256)
    small, large = (oracle.step(*factory(batch)).peak_bytes for batch in (2, 3))
    scaling = inspector.fit_scaling(factory, batch=[2, 3, 5])
    assert scaling.peak_bytes(batch=4096) > 1.5 * (small + 4094 * (large - small))
    assert_predicts(scaling, factory, batch=4096)


def test_the_peak_moves_inside_a_kernel():
    def factory(batch, seq):
        layers = nn.Linear(16, 16), Lambda(lambda m, x: x.mT), nn.Conv1d(16, 16, 3, 2), nn.ReLU()
        return MeanSquare(nn.Sequential(*layers)), (torch.randn(batch, seq, 16),), {}

    assert_predicts(inspector.fit_scaling(factory, **SMALL), factory, batch=16, seq=256)


def test_a_peak_in_a_workspace_of_tiles_is_flagged():
    factory = toy(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3))
    with pytest.warns(UserWarning, match="approximate"):
        inspector.fit_scaling(factory, **SMALL).largest("seq", "2MiB", batch=4)


def test_widths_and_layers_are_sizes_too():
    scaling = inspector.fit_scaling(mlp, batch=4, width=[8, 16, 32], layers=[2, 3, 5])
    assert_predicts(scaling, mlp, batch=4, width=200, layers=9)


def test_a_loop_over_the_sequence():
    def recur(x):
        state = x[:, 0]
        for step in x.unbind(1):
            state = (state * step).tanh()
        return state

    scaling = inspector.fit_scaling(toy(recur), batch=[2, 3], seq=[4, 6, 10])
    assert_predicts(scaling, toy(recur), batch=7, seq=100)


def test_a_loop_inside_one_call():
    def factory(batch, seq):
        return MeanSquare(nn.GRU(8, 8)), (torch.randn(seq, batch, 8),), {}

    scaling = inspector.fit_scaling(factory, batch=[2, 3], seq=[8, 12, 20])
    assert_predicts(scaling, factory, batch=8, seq=100)


def test_batch_one_has_a_law_of_its_own():
    factory = toy(lambda x: x.transpose(0, 1).contiguous().sin() * x.sin().transpose(0, 1))
    scaling = inspector.fit_scaling(factory, batch=[1, 3, 4], seq=[4, 8])
    assert "batch=1 takes another code path" in str(scaling) and "contiguous" in str(scaling)
    for batch in (1, 2, 9):
        assert_predicts(scaling, factory, batch=batch, seq=50)
    with pytest.warns(UserWarning, match="batch=1 was not measured"):
        inspector.fit_scaling(factory, batch=[2, 3], seq=[4, 8]).held_bytes(batch=1, seq=50)


def test_a_branch_on_the_length_is_not_smoothed_over():
    factory = toy(lambda x: x.exp().exp() if x.shape[1] > 20 else x.relu())
    scaling = inspector.fit_scaling(factory, batch=[2, 3], seq=[4, 8, 16, 32, 40, 64])
    assert "seq=4, 8, 16 takes another code path than seq=32" in scaling.notices[0]
    assert_predicts(scaling, factory, batch=9, seq=500)
    assert_predicts(scaling, factory, batch=3, seq=10)
    with pytest.raises(inspector.InspectorError, match="changes between seq=16 and seq=32"):
        scaling.held_bytes(batch=2, seq=20)
    scaling = inspector.fit_scaling(factory, batch=[2, 3], seq=[4, 8, 16, 32])
    with pytest.raises(inspector.InspectorError, match="only seq=32"):
        scaling.peak_bytes(batch=2, seq=500)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 40)).tanh(),
        lambda x: (x[..., :1, None] * x[:, None, :, :1] * x[:, None, None, :, 0]).tanh(),
    ],
    ids=["padded", "cubic"],
)
def test_what_the_values_cannot_show_is_refused(body):
    with pytest.raises(inspector.InspectorError, match=r"not a polynomial.*at test_scaling.py"):
        inspector.fit_scaling(toy(body), **SMALL)


def test_a_workspace_in_whole_pages_is_only_approximate():
    """At these sizes a curve through the pages happens to meet the first check."""
    scaling = inspector.fit_scaling(MODELS["lstm"], batch=[2, 3], seq=[16, 32, 64])
    with pytest.warns(UserWarning, match="not an exact polynomial, through lstm"):
        held = scaling.held_bytes(batch=8, seq=256)
    assert held == pytest.approx(oracle.step(*MODELS["lstm"](8, 256)).held_bytes, rel=0.004)


def test_sizes_that_a_stride_rounds_are_flagged_and_never_chosen():
    def factory(side):
        return MeanSquare(nn.Conv2d(3, 16, 4, 4)), (torch.randn(2, 3, side, side),), {}

    scaling = inspector.fit_scaling(factory, side=[16, 32, 64])
    assert scaling.held_bytes(side=100) == 2 * 16 * 25 * 25 * 4 + 4
    with pytest.warns(UserWarning, match="rounds some shapes"):
        scaling.held_bytes(side=102)
    assert all(scaling.largest("side", f"{size}MiB") % 4 == 0 for size in (1, 2, 3, 5))


def test_a_check_that_cannot_be_built_falls_back_on_the_given_values():
    def factory(batch):
        assert batch <= 4
        return mlp(batch)

    assert_predicts(inspector.fit_scaling(factory, batch=[2, 3, 4]), mlp, batch=50)


@pytest.mark.parametrize("optimizer", [None, "sgd", "sgd-momentum", "adamw"])
@pytest.mark.parametrize("room", [1.02, 3])
def test_the_largest_batch_fits_a_whole_device_and_the_next_does_not(optimizer, room):
    """With little room, the optimizer's scratch space sets the peak."""
    factory = functools.partial(mlp, width=256)
    budget = int(room * whole_device_bytes(*factory(2), optimizer))
    scaling = inspector.fit_scaling(factory, batch=[2, 3])
    batch = scaling.largest("batch", budget, total=True, optimizer=optimizer)
    fits, too_large = (whole_device_bytes(*factory(n), optimizer) for n in (batch, batch + 1))
    assert fits <= budget < too_large


def test_the_largest_of_one_size_at_another():
    scaling = inspector.fit_scaling(attention, **SMALL)
    seq = scaling.largest("seq", "8MiB", batch=4)
    fits, too_large = (oracle.step(*attention(4, n)).peak_bytes for n in (seq, seq + 1))
    assert fits <= 8 * 2**20 < too_large
    with pytest.raises(inspector.BudgetError, match="Not even batch=1") as error:
        scaling.largest("batch", "1KiB", seq=100)
    copy = pickle.loads(pickle.dumps(error.value))
    assert copy.minimum_bytes == oracle.step(*attention(1, 100)).peak_bytes


def test_the_random_generators_are_left_alone():
    before = torch.get_rng_state(), random.getstate()
    inspector.fit_scaling(lambda batch: mlp(batch + 0 * random.randrange(9)), batch=[2, 3])
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: inspector.fit_scaling(mlp, batch=4), "nothing to vary"),
        (lambda s: inspector.fit_scaling(mlp, batch=[2.5, 3]), "whole numbers"),
        (lambda s: inspector.fit_scaling(mlp, batch=[0, 3]), "from 1 up"),
        (lambda s: inspector.fit_scaling(mlp, batch=range(1, 999)), "limit is 256"),
        (lambda s: inspector.fit_scaling(mlp, bach=[2, 3]), "At bach=2: The factory raised"),
        (lambda s: inspector.fit_scaling(nn.ReLU(), batch=[2, 3]), "builds the model"),
        (lambda s: s.held_bytes(), "batch is missing"),
        (lambda s: s.held_bytes(bach=2), "Did you mean 'batch'"),
        (lambda s: s.held_bytes(batch=2, width=9), "width was 8 in every"),
        (lambda s: s.largest("width", "1GiB"), "sizes that were varied"),
        (lambda s: s.largest("batch", "8X"), "Cannot read the size"),
        (lambda s: s.largest("batch", -1), "budget cannot be"),
        (lambda s: s.largest("batch", "1GiB", optimizer="lion"), "Unknown optimizer 'lion'"),
    ],
)
def test_bad_input(use, message):
    scaling = inspector.fit_scaling(mlp, batch=[2, 3], width=8)
    with pytest.raises(inspector.InspectorError, match=message):
        use(scaling)


@given(
    st.lists(st.sets(st.integers(1, 500), min_size=3, max_size=4), min_size=2, max_size=2),
    st.lists(st.integers(-(10**9), 10**9), min_size=9, max_size=9),
    st.tuples(st.integers(1, 10**6), st.integers(1, 10**6)),
)
def test_interpolation_recovers_any_polynomial_exactly(axes, factors, far):
    def value(x, y):
        return sum(f * x ** (n // 3) * y ** (n % 3) for n, f in enumerate(factors))

    axes = [sorted(axis) for axis in axes]
    values = numpy.array([[value(*point)] for point in itertools.product(*axes)], dtype=object)
    assert interpolate(axes, values).at(far).tolist() == [value(*far)]


def test_the_command_answers_what_fits(run):
    status, out, _ = run("mine.py:build", "--seq", "512", "--budget", "1MiB", command="scale")
    # Tanh's result, the gradient through it, and the weights' gradients: 64 KiB a sample and a bit.
    assert status == 0 and "held_bytes = 64·batch·seq + 4" in out
    assert "The largest batch that fits 1.0 MiB is 15." in out and "leaves out weights" in out
    options = "--vary", "seq=2,4", "--seq", "1024", "--optimizer", "adamw"
    status, out, _ = run("mine.py:build", *options, command="scale")
    assert status == 0 and "128.0 KiB  alive" in out and "inputs and adamw" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--largest batch", "needs a --budget"),
        ("--vary batch=2", "two or more"),
        ("--batch 4 --budget 1GiB", "Leave its value out"),
        ("--vary seq=2,4 --budget 1GiB", "Add --seq N"),
        ("--largest width --budget 1GiB", "--vary width="),
    ],
)
def test_the_command_explains_bad_options(run, options, message):
    status, _, err = run("mine.py:build", *options.split(), command="scale")
    assert status == 1 and message in err


def test_verify_finds_what_only_a_larger_size_shows(run):
    Path("late.py").write_text(
        "import torch\n"
        "def build(batch):\n"
        "    layers = [torch.nn.Tanh() for _ in range(2 if batch < 16 else 8)]\n"
        "    return torch.nn.Sequential(*layers), torch.ones(batch, 256, requires_grad=True)\n"
    )
    assert "Check with --verify" in run("late.py:build", "--budget=1MiB", command="scale")[1]
    status, output, error = run("late.py:build", "--budget=1MiB", "--verify", command="scale")
    assert status == 1 and "Measured" in output and "over the budget" in error
    assert run("late.py:build", "--budget=32KiB", "--verify", command="scale")[0] == 0
