"""The category of every tensor in small steps, worked out by reasoning."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import inspector
from tests.support.models import Lambda

B, D = 8, 16
X, W, V, SCALAR = 4 * B * D, 4 * D * D, 4 * D, 4  # a batch, a matrix, a vector, a loss
SEED = ("activation_gradient", "backward", SCALAR, None)  # the 1.0 that backward starts from


def tracked(model, step, optimizer=None):
    with inspector.track(model, optimizer) as run:
        step()
    return run


def rows(run, *categories, fields=("category", "op", "bytes", "parameter")):
    table = run.tensors
    chosen = table[table["category"].isin(categories)] if categories else table
    return sorted(chosen[list(fields)].itertuples(index=False, name=None), key=repr)


def assert_every_tensor(run, expected, scratch_of=()):
    """Kernels differ in the scratch space that they take, so for that only the ops are given."""
    found = [row for row in rows(run) if not (row[0] == "temporary" and row[1] in scratch_of)]
    assert found == sorted(expected, key=repr)


def linear_rows(prefix=""):
    return [("parameter", None, W, f"{prefix}weight"), ("parameter", None, V, f"{prefix}bias")]


def gradient_rows(prefix=""):
    node = "AddmmBackward0"
    return [("gradient", node, W, f"{prefix}weight"), ("gradient", node, V, f"{prefix}bias")]


def test_two_products_into_a_binary_cross_entropy():
    def body(model, x, targets):
        z = torch.cat([x * model.w0, x * model.w1], 1)
        return F.binary_cross_entropy_with_logits(z, targets)

    model = Lambda(body, w0=nn.Parameter(torch.ones(D)), w1=nn.Parameter(torch.ones(D)))
    x, targets = torch.randn(B, D), torch.rand(B, 2 * D)
    run = tracked(model, lambda: model(x, targets).backward())
    loss, node = "binary_cross_entropy_with_logits", "BinaryCrossEntropyWithLogitsBackward0"
    expected = [
        ("parameter", None, V, "w0"),
        ("parameter", None, V, "w1"),
        ("input", None, X, None),
        ("input", None, 2 * X, None),
        *[("activation", "mul", X, None)] * 2,
        ("activation", "cat", 2 * X, None),
        ("activation", loss, SCALAR, None),
        SEED,
        ("activation_gradient", node, 2 * X, None),  # cat's backward only takes views of it
        *[("temporary", "MulBackward0", X, None)] * 2,  # before the sum over the batch
        ("gradient", "MulBackward0", V, "w0"),
        ("gradient", "MulBackward0", V, "w1"),
    ]
    assert_every_tensor(run, expected, scratch_of=(loss, node))


FORWARD = [
    *linear_rows(),
    ("input", None, X, None),
    ("activation", "linear", X, None),
    ("activation", "sum", SCALAR, None),
]
# The sum's gradient is the seed, expanded. A matrix product copies it to give it real strides.
BACKWARD = [*FORWARD, SEED, *gradient_rows(), ("temporary", "AddmmBackward0", X, None)]


def test_a_linear_with_forward_only():
    model, x = nn.Linear(D, D), torch.randn(B, D)
    run = tracked(model, lambda: model(x).sum())
    assert_every_tensor(run, FORWARD)
    assert set(run.timeline["phase"]) == {"forward"}


def test_a_linear_with_backward():
    model, x = nn.Linear(D, D), torch.randn(B, D)
    assert_every_tensor(tracked(model, lambda: model(x).sum().backward()), BACKWARD)


def test_a_linear_with_an_optimizer_step():
    model, x = nn.Linear(D, D), torch.randn(B, D)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = tracked(model, step, optimizer), tracked(model, step, optimizer)
    for run, op in ((first, "clone"), (second, None)):
        state = [("optimizer_state", op, W, "weight"), ("optimizer_state", op, V, "bias")]
        assert_every_tensor(run, BACKWARD + state, scratch_of=["mul_"])
        assert list(run.timeline["phase"].unique()) == ["forward", "backward", "optimizer"]
    assert second.resident_bytes == first.resident_bytes + W + V == X + 2 * (W + V)


def test_a_perceptron_with_a_squared_error():
    model = nn.Sequential(nn.Linear(D, D), nn.ReLU(), nn.Linear(D, D), nn.Softmax(1))
    x, targets = torch.randn(B, D), torch.rand(B, D)
    run = tracked(model, lambda: (model(x) - targets).pow(2).sum().backward())
    flowing = ("PowBackward0", "SoftmaxBackward0", "AddmmBackward0", "ReluBackward0")
    expected = [
        *linear_rows("0."),
        *linear_rows("2."),
        *[("input", None, X, None)] * 2,
        *[("activation", op, X, None) for op in "linear relu linear softmax sub pow".split()],
        ("activation", "sum", SCALAR, None),
        SEED,
        *[("activation_gradient", op, X, None) for op in flowing],  # sub passes its own on
        *gradient_rows("0."),
        *gradient_rows("2."),
    ]
    assert_every_tensor(run, expected, scratch_of=["PowBackward0"])
    assert rows(run, "activation", "activation_gradient", fields=("op", "module")) == sorted(
        [
            *[("linear", "0"), ("relu", "1"), ("linear", "2"), ("softmax", "3")],
            *[("sub", ""), ("pow", ""), ("sum", ""), ("backward", ""), ("PowBackward0", "")],
            *[("SoftmaxBackward0", "3"), ("AddmmBackward0", "2"), ("ReluBackward0", "1")],
        ],
        key=repr,
    )


def product():
    return Lambda(lambda m, x: (x * m.w).sum(), w=nn.Parameter(torch.ones(B, D))), torch.randn(B, D)


def gradients(run):
    return rows(run, "gradient", fields=("op", "bytes", "parameter"))


def test_a_gradient_that_is_taken():
    model, x = product()
    assert gradients(tracked(model, lambda: model(x).backward())) == [("MulBackward0", X, "w")]


def test_a_gradient_that_is_copied_for_its_strides():
    model = Lambda(lambda m, x: (x * m.w.t()).sum(), w=nn.Parameter(torch.ones(D, B)))
    run = tracked(model, lambda: model(torch.randn(B, D)).backward())
    assert gradients(run) == [("AccumulateGrad", X, "w"), ("MulBackward0", X, "w")]


def test_a_gradient_that_is_copied_because_it_flows_on():
    model = Lambda(
        lambda m, x: (m.a(x) + m.w).sin().sum(),
        a=nn.Linear(D, D),
        w=nn.Parameter(torch.ones(B, D)),
    )
    run = tracked(model, lambda: model(torch.randn(B, D)).backward())
    assert [row for row in gradients(run) if row[2] == "w"] == [("AccumulateGrad", X, "w")]
    assert ("activation_gradient", "SinBackward0", X, None) in rows(run)


def test_a_gradient_that_is_added_into_an_old_one():
    model, x = product()
    model(x).backward()
    run = tracked(model, lambda: model(x).backward())
    assert gradients(run) == [("MulBackward0", X, "w"), (None, X, "w")]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_that_calls_the_engine_itself():
    """Megatron's schedules do, to skip the check of an output whose data they have freed."""
    model, x = nn.Linear(D, D), torch.randn(B, D)
    engine = torch.autograd.Variable._execution_engine

    def direct():
        loss = model(x).sum()
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(loss,),
            grad_tensors=(torch.ones_like(loss),),
            keep_graph=False,
            create_graph=False,
            inputs=(),
            allow_unreachable=True,
            accumulate_grad=True,
        )

    assert sorted(rows(tracked(model, direct), "gradient")) == sorted(gradient_rows())
    assert torch.autograd.Variable._execution_engine is engine


def test_a_main_grad_is_a_gradient():
    model, x = nn.Linear(D, D, bias=False), torch.randn(B, D)
    model.weight.main_grad = torch.zeros(D, D)
    run = tracked(model, lambda: model(x))
    assert rows(run, "gradient") == [("gradient", None, W, "weight")]


def test_a_gradient_that_is_added_out_of_place():
    model, x = product()
    model(x).backward()
    run = tracked(model, lambda: model(x).backward(create_graph=True))
    assert gradients(run) == [("AccumulateGrad", X, "w"), ("MulBackward0", X, "w"), (None, X, "w")]
    assert run.timeline["gradient"].iloc[-1] == X


def test_the_parts_of_a_tied_weights_gradient():
    model = Lambda(lambda m, x: ((x * m.w).sin() * m.w).sum(), w=nn.Parameter(torch.ones(B, D)))
    run = tracked(model, lambda: model(torch.randn(B, D)).backward())
    assert gradients(run) == [("MulBackward0", X, "w")] * 2
    assert rows(run, "activation_gradient", fields=["op"]) == [
        ("MulBackward0",),
        ("SinBackward0",),
        ("backward",),
    ]


@pytest.mark.parametrize("calls", [1, 2])
def test_a_sparse_gradient(calls):
    model, ids = nn.Embedding(1000, D, sparse=True), torch.arange(B)
    run = tracked(model, lambda: sum(model(ids).sin().sum() for _ in range(calls)).backward())
    last = run.timeline.iloc[-1]
    # One call's indices are `ids` itself. The sum of two has its own, and room for both's rows.
    assert last["gradient"] == (X if calls == 1 else 2 * (X + 8 * B))
    assert last["input"] == 8 * B
    assert {row[2] for row in gradients(run)} == {"weight"}


def test_leaves_that_belong_to_no_module():
    model = nn.Linear(D, D).requires_grad_(False)
    x, gain = torch.randn(B, D, requires_grad=True), torch.ones(D, requires_grad=True)
    run = tracked(model, lambda: (model(x) * gain).sum().backward())
    named = {
        (category, size): name
        for category, _, size, name in rows(run)
        if name and name.startswith("<leaf")
    }
    assert set(named) == {("input", X), ("gradient", X), ("parameter", V), ("gradient", V)}
    assert named["input", X] == named["gradient", X] != named["gradient", V]


def test_an_optimizer_that_steps_inside_backward():
    model, x = nn.Linear(D, D), torch.randn(B, D)
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    run = tracked(model, lambda: model(x).sin().sum().backward())
    assert rows(run, "gradient") == sorted(gradient_rows(), key=repr)
    assert run.timeline.iloc[-1][["gradient", "optimizer_state"]].tolist() == [0, 2 * (W + V) + 8]


def test_results_of_autograd_grad():
    model, x = nn.Linear(D, D), torch.randn(B, D, requires_grad=True)
    run = tracked(model, lambda: torch.autograd.grad(model(x).sin().sum(), [x, model.weight]))
    assert gradients(run) == [("AddmmBackward0", W, "weight")]
    assert ("activation_gradient", "AddmmBackward0", X, None) in rows(run)


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


RECOMPUTERS = {
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "nonreentrant": lambda f, x: checkpoint(f, x, use_reentrant=False, early_stop=False),
    "by hand": ByHand.apply,
}


@pytest.mark.parametrize("recompute", RECOMPUTERS.values(), ids=RECOMPUTERS)
def test_what_checkpointing_recomputes(recompute):
    def body(model, x):
        # Outside torch's own checkpointing, only what a module does is known to be recomputed.
        tanh = model.act if recompute is RECOMPUTERS["by hand"] else torch.tanh
        return recompute(lambda h: tanh(model.inner(h)), model.stem(x)).sin().sum()

    model = Lambda(body, stem=nn.Linear(D, D), inner=nn.Linear(D, D), act=nn.Tanh())
    run = tracked(model, lambda: model(torch.randn(B, D)).backward())
    again = run.tensors[run.tensors["recomputed"] & (run.tensors["bytes"] == X)]
    assert again[["category", "op", "module"]].values.tolist() == [
        ["activation", "linear", "inner"],
        ["activation", "tanh", "act" if recompute is RECOMPUTERS["by hand"] else ""],
    ]
    assert set(run.timeline["phase"][again["allocated_at"]]) == {"backward"}
    # The gradient of the checkpoint's input goes through a `.grad`, but is no parameter's.
    expected = gradient_rows("stem.") + gradient_rows("inner.")
    assert rows(run, "gradient") == sorted(expected, key=repr)


def test_data_is_input_until_a_weight_touches_it():
    def body(model, pixels):
        x = pixels.float() / torch.full((), 255.0)
        out = torch.zeros(B, D)
        out[:] = model.frozen(x)
        return model.head(out).sum()

    model = Lambda(body, frozen=nn.Linear(D, D).requires_grad_(False), head=nn.Linear(D, D))
    run = tracked(model, lambda: model(torch.ones(B, D, dtype=torch.uint8)).backward())
    assert rows(run, "input", fields=["op"]) == [("div",), ("float",), ("full",), ("ones",)]
    assert rows(run, "activation", fields=["op"]) == [
        ("linear",),
        ("linear",),
        ("sum",),
        ("zeros",),
    ]
    assert run.resident_bytes == 2 * (W + V)


def test_buffers_and_what_an_op_keeps_without_returning_it():
    model = nn.Sequential(nn.BatchNorm1d(D), nn.Dropout(0.5))
    run = tracked(model, lambda: model(torch.randn(B, D)).sum().backward())
    assert rows(run, "buffer", fields=("name", "bytes")) == [
        ("0.num_batches_tracked", 8),
        ("0.running_mean", V),
        ("0.running_var", V),
    ]
    kept = [row[1:] for row in rows(run, "activation", fields=("op", "bytes", "shape"))]
    assert sorted(kept) == [(SCALAR, ()), *[(V, (D,))] * 2, *[(X, (B, D))] * 3]


def test_the_scratch_space_of_foreach_adam_sets_the_peak():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    optimizer, weights = torch.optim.Adam(model.parameters(), foreach=True), 4 * 4 * 256 * 256

    def step():
        model(torch.randn(1, 256)).sum().backward()
        optimizer.step()

    run = tracked(model, step, optimizer)
    assert run.peak_event["phase"] == "optimizer"
    assert run.peak_event["source"] == f"{__file__}:{step.__code__.co_firstlineno + 2}"
    # Two moments and a step count for each weight, and the square roots of one moment.
    assert run.at_peak["optimizer_state"] == 2 * weights + 4 * 4
    # A Python number in the update becomes a float64 tensor, and then a float32 one.
    assert run.at_peak["temporary"] == weights + 8 + 4
    assert run.at_peak["gradient"] == run.at_peak["parameter"] == weights


def test_updates_by_hand_are_in_the_optimizer_phase():
    model, x = nn.Linear(D, D), torch.randn(B, D)
    average = torch.zeros(D, D)

    def step():
        for _ in range(2):
            model(torch.randn(B, D) - x).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with torch.no_grad():
                model.weight -= model.weight.grad / 10
                average.add_(model.weight.neg())

    run = tracked(model, step)
    phases = run.timeline.dropna(subset="op").groupby("op")["phase"].agg(set)
    assert phases["randn"] == phases["sub"] == {"forward"}
    assert phases["div"] == phases["neg"] == phases["linalg_vector_norm"] == {"optimizer"}
    assert {row[0] for row in rows(run) if row[1] in ("div", "neg")} == {"temporary"}
    assert rows(run, "optimizer_state") == [("optimizer_state", None, W, None)]


def test_what_is_kept_after_the_update():
    model, x = nn.Linear(D, D), torch.randn(B, D)
    optimizer = torch.optim.SGD(model.parameters())
    kept = {"replay": torch.zeros(100, D), "average": torch.zeros(D, D), "log": torch.zeros(9)}

    def step():
        model(x).sum().backward()
        kept["log"][0] = model.weight.grad.norm()
        optimizer.step()
        kept["average"] = 0.9 * kept["average"] + 0.1 * model.weight.data
        kept["replay"][:B] = x

    run = tracked(model, step, optimizer)
    assert rows(run, "input", fields=["bytes"]) == [(36,), (X,), (100 * V,)]
    assert rows(run, "optimizer_state", fields=("op", "bytes")) == [("add", W), (None, W)]


def test_a_batch_that_is_made_before_zero_grad():
    model = nn.Linear(D, D)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        for _ in range(2):
            x, targets = torch.randn(B, D), torch.rand(B, D)
            optimizer.zero_grad()
            F.mse_loss(model(x), targets).backward()
            optimizer.step()

    run = tracked(model, step, optimizer)
    assert rows(run, "input", fields=["op"]) == [("rand",)] * 2 + [("randn",)] * 2


def test_a_second_model_and_its_optimizer_are_found():
    model, x = nn.Sequential(nn.Linear(D, D)), torch.randn(B, D)
    critic = copy.deepcopy(model)
    optimizer = torch.optim.SGD(critic.parameters(), 0.1, momentum=0.9)

    def step():
        critic(model(x)).sum().backward()
        optimizer.step()

    step()
    run = tracked(model, step)
    state = rows(run, "optimizer_state", fields=("parameter", "name"))
    assert state == [(f"<Sequential>.0.{name}", "momentum_buffer") for name in ("bias", "weight")]
    assert run.resident_bytes == X + 5 * (W + V)  # weights and gradients twice, and the momentum


def test_a_compiled_backward_recomputes_nothing():
    model = nn.Sequential(torch.compile(nn.Linear(D, D), backend="aot_eager"), nn.Tanh())
    run = tracked(model, lambda: model(torch.randn(B, D)).sum().backward())
    assert not run.tensors["recomputed"].any()
    # This is its first call, in which the compiler also traces a backward.
    assert ("activation", "linear", X, None) in rows(run)
    phases = run.timeline["phase"]
    assert phases[phases != phases.shift()].tolist() == ["forward", "backward"]
    assert {row[2] for row in gradients(run)} == {name for name, _ in model.named_parameters()}
