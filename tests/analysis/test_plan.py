"""Plans against plain steps: they fit, they are predicted, and training is the same to the bit."""

import copy
import cProfile
import dataclasses
import functools
import itertools
import json
import logging
import pstats
import random
import re
import subprocess
import sys
import types

import numpy
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import inspector
from inspector.analysis.planning import solver
from inspector.analysis.planning.options import Options
from inspector.engines.inspect.capture.fingerprints import module_state
from inspector.results.profile import Profile
from inspector.results.result import document_of
from inspector.simulation.linear import LinearLevels
from inspector.simulation.step import Simulation
from tests.support import oracle
from tests.support.models import MODELS, Lambda, MeanSquare
from tests.support.paths import DATA
from tests.support.steps import (
    minimum_budget,
    same_bits,
    seed_all,
    training_record,
    whole_device_bytes,
)

WIDTH, ROWS = 32, 512
MIXED_EXCESS = 4 * WIDTH + 8  # in a recomputation: a bias's gradient, and a batch norm's counter


def fresh(factory):
    seed_all(0)
    return factory()


def check(plan, factory, budget=None, excess=(0,)):
    """`excess` has the numbers of bytes by which the plan's peak may be above the real one."""
    unplanned, built = training_record(*fresh(factory)), fresh(factory)
    with plan.apply(built[0]):
        assert same_bits(training_record(*built), unplanned)
        peak = oracle.step(*built).peak_bytes
    assert plan.peak_bytes - peak in excess
    assert budget is None or plan.peak_bytes <= budget


def stack(*blocks):
    return MeanSquare(nn.Sequential(*blocks)), (torch.randn(ROWS, WIDTH),), {}


def block(*middle):
    wide = 4 * WIDTH
    return nn.Sequential(nn.Linear(WIDTH, wide), *middle, nn.GELU(), nn.Linear(wide, WIDTH))


def mixed():
    """With dropout, statistics, and a buffer that the output depends on."""
    blocks = [block(nn.BatchNorm1d(4 * WIDTH), nn.Dropout(0.2), nn.Tanh()) for _ in range(4)]
    nn.utils.parametrizations.spectral_norm(blocks[0][0])
    return stack(*blocks)


@functools.cache
def mixed_profile():
    return inspector.inspect(*fresh(mixed))


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, depths=[2, 1], hidden_sizes=[32, 64], num_labels=10
    )
    inputs = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(10, (8,))}
    return transformers.ResNetForImageClassification(config).train(), (), inputs


FACTORIES = {
    **{n: functools.partial(MODELS[n], 2, 128) for n in ("gpt2", "llama", "bert", "encoder")},
    "resnet": resnet,
    "mixed": mixed,
}


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.slow
def test_real_architectures(name):
    profile = inspector.inspect(*fresh(FACTORIES[name]))
    least = minimum_budget(profile)
    assert least < 0.85 * profile.peak_bytes
    tight, loose = (inspector.plan(profile, b) for b in (least, (least + profile.peak_bytes) // 2))
    # A plan counts copies of all of a module's buffers, also each batch norm's 8-byte counter.
    excess = [0, 3 * 8] if name == "resnet" else [0]  # a block has three
    excess += [MIXED_EXCESS] * (name == "mixed")
    check(tight, FACTORIES[name], least, excess)
    check(loose, FACTORIES[name], (least + profile.peak_bytes) // 2, excess)
    assert 0 < loose.extra_time_ms <= 1.02 * tight.extra_time_ms


def test_the_minimum_is_no_higher_than_with_every_block_checkpointed():
    model, args, kwargs = FACTORIES["llama"]()
    profile = inspector.inspect(model, args, kwargs)
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert minimum_budget(profile) <= oracle.step(model, args, kwargs).peak_bytes


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "relu": nn.ReLU,
    "in place": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)),
    "gelu": nn.GELU,
    "dropout": nn.Dropout,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "wide": block,
    "transposed": lambda: Lambda(
        lambda m, x: m.inner(x.view(8, -1, WIDTH).transpose(0, 1)).sin().flatten(0, 1),
        inner=nn.Linear(WIDTH, WIDTH),
    ),
    "attention": lambda: Lambda(
        lambda m, x: F.scaled_dot_product_attention(*[x.view(8, 1, -1, WIDTH) * 2] * 3).view_as(x)
    ),
}
JOINS = {
    "chain": lambda m, x: functools.reduce(lambda h, part: part(h), m.parts, x),
    "residual": lambda m, x: functools.reduce(lambda h, part: h + part(h), m.parts, x),
    "gated": lambda m, x: functools.reduce(torch.mul, [part(x) for part in m.parts]),
    "twice": lambda m, x: m.parts[-1](m.parts[0](m.parts[0](x))),
    "dead branch": lambda m, x: [part(x) for part in m.parts][-2].tanh(),
}
trees = st.recursive(
    st.sampled_from(list(LAYERS)),
    lambda parts: st.tuples(st.sampled_from(list(JOINS)), st.lists(parts, min_size=2, max_size=3)),
    max_leaves=6,
)
models = st.lists(trees, min_size=2, max_size=3)


def grown(tree):
    if isinstance(tree, str):
        return LAYERS[tree]()
    return Lambda(JOINS[tree[0]], parts=nn.ModuleList(map(grown, tree[1])))


def forest(trees):
    return lambda: stack(nn.Linear(WIDTH, WIDTH), *map(grown, trees))


def any_choice(options, generator):
    chosen, covered = [], set()
    for option in generator.sample(options, len(options)):
        if covered.isdisjoint(nodes := set().union(*option.calls)) and generator.random() < 0.7:
            chosen.append(option)
            covered |= nodes
    return chosen


def with_slow_products(profile):
    """Small products are not worth keeping, so make them seem costly."""
    document = copy.deepcopy(document_of(profile))
    for row, node in zip(document["nodes"], document["graph"]["nodes"], strict=True):
        products = (document["graph"]["calls"][node["call"]]["kernels"] or {}).get("products", [])
        row["time_fwd_ms"] = 100.0 if products else 1.0
        for product in products:
            product["ms"] = 100.0
    return Profile(document)


def with_quick_products(profile):
    document = copy.deepcopy(document_of(profile))
    for row in document["nodes"]:
        row["time_fwd_ms"] = 0.001
    return Profile(document)


def possible_excess(trees):
    """By how much a plan can be too high when its peak is in a recomputation."""
    most = 4 * WIDTH  # the size of a bias's gradient
    most += str(trees).count("batch norm") * 2 * (2 * 4 * WIDTH + 8)  # two copies of its buffers
    if "dropout" in str(trees):
        # Its output too, if it comes last in a module: a recomputation stops once it has the mask.
        is_last = "'dropout']" in str(trees) or "'twice'" in str(trees) or "'dead" in str(trees)
        most += torch.get_rng_state().nbytes
        return range(max(most, 4 * ROWS * WIDTH * is_last) + 1)
    return range(most + 1)


@settings(max_examples=40)
@given(models, st.floats(0, 0.9))
@pytest.mark.slow
def test_any_model_at_any_budget(trees, share):
    profile = with_slow_products(inspector.inspect(*fresh(forest(trees))))
    least = minimum_budget(profile)
    budget = least + int(share * (profile.peak_bytes - least))
    check(inspector.plan(profile, budget), forest(trees), budget, possible_excess(trees))


@settings(max_examples=25)
@given(models, st.randoms(use_true_random=False))
@pytest.mark.slow
def test_the_solvers_rows_are_the_simulation(trees, generator):
    step = Simulation(document_of(with_slow_products(inspector.inspect(*forest(trees)()))))
    options = [*Options(step).simple, *Options(step).further]
    linear, chosen = LinearLevels(step, options), any_choice(options, generator)
    numbers = [options.index(option) for option in chosen]
    values = linear.values(numbers)
    rows = [linear.level(row) @ [*values, 1] for row in range(2 * step.end)]
    assert rows == linear.levels(values).tolist() == step.levels_under(chosen).tolist()
    for number in numbers[:1]:
        for variable, change in linear.leaving_out(number, values).items():
            values[variable] += change
        assert linear.levels(values).tolist() == step.levels_under(chosen[1:]).tolist()


def test_no_other_choice_is_quicker():
    profile = with_slow_products(inspector.inspect(*stack(*(block(nn.Tanh()) for _ in range(4)))))
    step = Simulation(document_of(profile))
    by_module = itertools.groupby(Options(step).simple, lambda option: option.module)
    outcomes = []
    for combination in itertools.product(*([None, *own] for _, own in by_module)):
        chosen = list(filter(None, combination))
        nodes = [index for option in chosen for call in option.calls for index in call]
        if len(nodes) == len(set(nodes)):
            outcomes.append((step.levels_under(chosen).max(), sum(o.time_ms for o in chosen)))
    assert minimum_budget(profile) == min(outcomes)[0]
    for budget in sorted({int(peak) for peak, _ in outcomes})[1:]:
        best = min(time for peak, time in outcomes if peak <= budget)
        assert inspector.plan(profile, budget).extra_time_ms <= 1.02 * best


def deep(stages, blocks):
    """Of unequal blocks, which end in a tensor that the next one holds."""
    middles = itertools.cycle([(), (nn.Tanh(),), (nn.Dropout(),)])

    def unequal():
        return nn.Sequential(*block(*copy.deepcopy(next(middles))), nn.Tanh())

    return stack(*(nn.Sequential(*(unequal() for _ in range(blocks))) for _ in range(stages)))


def test_a_deep_stack_is_planned_as_well_without_highs(monkeypatch):
    factory = functools.partial(deep, 3, 3)
    document = document_of(with_slow_products(inspector.inspect(*fresh(factory))))
    with monkeypatch.context() as patch:
        patch.setattr(solver, "_FEW_OPTIONS", 10**9)
        least = minimum_budget(profile := Profile(document))
        budgets = numpy.linspace(least, profile.peak_bytes, 4, endpoint=False).astype(int)
        times = [inspector.plan(profile, budget).extra_time_ms for budget in budgets]
    monkeypatch.delattr(solver.optimize, "milp")
    profile = Profile(document)
    assert minimum_budget(profile) <= least
    for budget, time in zip(budgets, times, strict=True):
        plan = inspector.plan(profile, budget)
        assert plan.extra_time_ms <= 1.001 * time
        check(plan, factory, budget, excess=[0, 4 * WIDTH])  # a bias


@pytest.mark.slow
def test_blocks_that_share_inputs_are_planned_without_highs(monkeypatch):
    """Here a mask that no backward needs, and that any checkpoint holds."""

    def forward(m, x):
        mask = torch.ones(4, ROWS, WIDTH)
        return functools.reduce(lambda h, part: part(h, mask), m.parts, x)

    def factory():
        parts = (Lambda(lambda m, h, mask: m.inner(h + mask[0]), inner=block()) for _ in range(12))
        return stack(Lambda(forward, parts=nn.ModuleList(parts)))

    profile = inspector.inspect(*fresh(factory))
    monkeypatch.setattr(solver, "_MANY_OPTIONS", 0)
    monkeypatch.delattr(solver.optimize, "milp")
    model, args, kwargs = factory()
    for part in model.body[0].parts:
        part.forward = functools.partial(checkpoint, part.forward, use_reentrant=False)
    least = minimum_budget(profile)
    assert least <= oracle.step(model, args, kwargs).peak_bytes
    for budget in (least, (least + profile.peak_bytes) // 2):
        check(inspector.plan(profile, budget), factory, budget, excess=[0, 4 * WIDTH])  # a bias


@pytest.mark.slow
def test_ten_times_the_nodes_take_about_ten_times_the_work():
    def python_calls(stages):
        profile, profiler = inspector.inspect(*deep(stages, 3)), cProfile.Profile()
        profiler.runcall(inspector.plan, with_quick_products(profile), "30%")
        return pstats.Stats(profiler).total_calls

    assert python_calls(60) < 12 * python_calls(6)


def test_the_measurements_decide_whether_products_are_kept():
    def factory():
        return stack(*(block(nn.Tanh(), nn.Tanh()) for _ in range(4)))

    profile = with_slow_products(inspector.inspect(*fresh(factory)))
    budget = profile.peak_bytes - 3 * ROWS * WIDTH * 4
    plan = inspector.plan(profile, budget)
    assert plan.choices["keep"].tolist() == [("addmm 32x128",)] and plan.extra_time_ms < 100
    check(plan, factory, budget)
    assert inspector.plan(with_quick_products(profile), budget).choices["keep"].tolist() == [()]


@pytest.mark.parametrize("repeats", [1, 2])
def test_autocast(repeats):
    def factory():
        model, args, kwargs = stack(*[block(nn.Tanh()) for _ in range(4)] * repeats)
        return Lambda(torch.autocast("cpu")(lambda m, x: m.inner(x)), inner=model), args, kwargs

    profile = with_slow_products(inspector.inspect(*fresh(factory)))
    assert minimum_budget(profile) < 0.7 * profile.peak_bytes
    for budget in (minimum_budget(profile), int(0.9 * profile.peak_bytes)):
        # On some processors the peak is in a product's scratch space, before a bias's gradient.
        check(inspector.plan(profile, budget), factory, budget, excess=[0, 2 * WIDTH])


class Counter:
    calls = 0


def count(owner):
    owner.calls = getattr(owner, "calls", 0) + 1
    return owner.calls


class Slotted:
    __slots__ = ("calls",)


COLLECTED = []
UNREPEATABLE = {
    "writes its input": lambda m, x: x.mul_(2),
    "counts in an attribute": lambda m, x: x * count(m),
    "counts in an object": lambda m, x: x * count(m.counter),
    "appends to a list": lambda m, x: m.log.append(1) or x,
    "writes a plain tensor": lambda m, x: x + m.plain.add_(1),
    "writes a weight": lambda m, x: x + m.weight.data.mul_(0.5),
    "writes a large buffer": lambda m, x: x + m.large.add_(1)[0],
    "draws from Python": lambda m, x: x * random.random(),
    "draws from a generator": lambda m, x: x * torch.rand(1, generator=m.generator),
    "advances an iterator": lambda m, x: x * next(m.ticks),
    "counts in a slot": lambda m, x: x * count(m.slotted),
    "writes through NumPy": lambda m, x: m.plain.numpy().__iadd__(1).any() and x + m.plain,
    "writes a buffer's alias": lambda m, x: x + m.small.add_(1)[1] * m.view,
    "leaks a tensor": lambda m, x: COLLECTED.append(x.sum().detach()) or x,
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_module_with_side_effects_is_never_chosen(name):
    def odd():
        module = Lambda(
            lambda m, x: UNREPEATABLE[name](m, x).sin().exp().sin().exp(),
            counter=Counter(),
            slotted=Slotted(),
            log=[],
            plain=torch.zeros(1),
            weight=nn.Parameter(torch.ones(1)),
            generator=torch.Generator().manual_seed(0),
        )
        module.register_buffer("large", torch.zeros(2**17))
        module.register_buffer("small", torch.zeros(2))
        module.register_buffer("view", module.small[0])
        if name == "advances an iterator":
            module.ticks = itertools.count(1)
        return module

    def factory():
        return stack(block(), odd(), block(), block(), block())

    profile = inspector.inspect(*fresh(factory))
    plan = inspector.plan(profile, minimum_budget(profile))
    assert len(plan.choices) and not {"body", "body.1"} & set(plan.choices["module"])
    check(plan, factory)


@pytest.mark.parametrize(
    "use",
    [
        lambda inner, x: x.add_(inner(x)),
        lambda inner, x: (xs := [x], y := inner((xs,)), xs.append(x), y)[-1],
        lambda inner, x: (c := Counter(), count(c), inner(x, c), count(c), inner(x, c))[2],
        lambda inner, x: (inner.eval(), y := inner(x), inner.train(), y)[-1],
    ],
    ids=["input", "nested list", "object", "mode"],
)
def test_a_module_whose_caller_changes_things_afterwards_is_never_chosen(use):
    def factory():
        def body(m, x, counter=Counter):
            x = sum(x[0]) if isinstance(x, tuple) else x * (2 + counter.calls)
            return F.dropout(x.sin(), 0.5, m.training).exp()

        outer = Lambda(lambda m, x: use(m.inner, x), inner=Lambda(body))
        return stack(block(), outer, block(), block())

    profile = inspector.inspect(*fresh(factory))
    assert "body.1.inner" in Options(Simulation(document_of(profile))).obstacles
    check(inspector.plan(profile, minimum_budget(profile)), factory)


@dataclasses.dataclass
class Fields:
    x: torch.Tensor


@dataclasses.dataclass(slots=True)
class SlottedFields:
    x: torch.Tensor


class Callable(types.SimpleNamespace):
    def __call__(self):
        return self.x


class Stored:
    """As PyTorch Geometric's `Data`: callable, with its tensors in a store that a copy copies."""

    def __init__(self, **tensors):
        self.__dict__["_store"] = types.SimpleNamespace(mapping=tensors)

    def __getitem__(self, name):
        return self._store.mapping[name]

    def __call__(self):
        return iter(self._store.mapping.items())

    def __copy__(self):
        return Stored(**self._store.mapping)

    x = property(lambda self: self["x"], lambda self, x: self._store.mapping.update(x=x))


HOLDERS = {
    "dataclass": Fields,
    "slots": SlottedFields,
    "plain": types.SimpleNamespace,
    "callable": Callable,
    "stored": Stored,
    "geometric": lambda x: pytest.importorskip("torch_geometric.data").Data(x=x),
}
each_holder = pytest.mark.parametrize(
    "holder", [pytest.param(n, marks=[pytest.mark.slow] * (n != "stored")) for n in HOLDERS]
)


def assigning(m, batch):
    batch = copy.copy(batch)
    for part in m.parts:
        batch.x = part(batch)
    return batch.x


# Each has the whole model's forward and a block's, given the holder and how to reach its tensor.
PASSINGS = {
    "taken out": lambda hold, x: (lambda m, b: m.parts(x(b)), lambda m, h: m.inner(h)),
    "given to all": lambda hold, x: (
        lambda m, b: functools.reduce(lambda h, part: part(h, b), m.parts, x(b)),
        lambda m, h, b: m.inner(h * x(b)),
    ),
    "made by each": lambda hold, x: (
        lambda m, b: x(m.parts(b)),
        lambda m, b: hold(x=m.inner(x(b))),
    ),
}


def passing(forward, of_block, hold):
    parts = (Lambda(of_block, inner=block(nn.Dropout())) for _ in range(3))
    model = MeanSquare(Lambda(forward, parts=nn.Sequential(*parts)))
    return model, (hold(x=torch.randn(ROWS, WIDTH)),), {}


@functools.cache
def least_with_bare_tensors(name):
    bare = PASSINGS[name](lambda x: x, lambda x: x)
    return minimum_budget(inspector.inspect(*passing(*bare, lambda x: x)))


@each_holder
@pytest.mark.parametrize("name", PASSINGS)
def test_inputs_inside_an_object_leave_as_much_to_checkpoint(name, holder):
    hold = HOLDERS[holder]
    factory = functools.partial(passing, *PASSINGS[name](hold, lambda batch: batch.x), hold)
    profile = inspector.inspect(*fresh(factory))
    assert not Options(Simulation(document_of(profile))).obstacles
    assert minimum_budget(profile) == least_with_bare_tensors(name)
    check(inspector.plan(profile, minimum_budget(profile)), factory)


@each_holder
def test_a_batch_may_be_assigned_to_after_it_was_passed(holder):
    factory = functools.partial(
        passing, assigning, lambda m, batch: m.inner(batch.x.sin().sin()), HOLDERS[holder]
    )
    profile = inspector.inspect(*fresh(factory))
    plan = inspector.plan(profile, minimum_budget(profile))
    assert "body.parts.1" in set(plan.choices["module"])
    check(plan, factory)


@pytest.mark.parametrize("is_changed", [False, True])
def test_an_object_inside_the_input_must_stay_as_it_is(is_changed):
    def forward(m, batch):
        total = sum(part(batch) for part in m.parts)
        batch.graphs.extend([None] * is_changed)
        return total

    def hold(x):
        return types.SimpleNamespace(graphs=[Fields(x)])

    profile = inspector.inspect(*passing(forward, lambda m, b: m.inner(b.graphs[-1].x), hold))
    assert ("body.parts.1" in Options(Simulation(document_of(profile))).obstacles) == is_changed


def test_a_function_that_keeps_a_tensor_on_its_context():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.x.cos()

    def factory():
        return stack(*(block(Lambda(lambda m, x: Sine.apply(x))) for _ in range(4)))

    profile = inspector.inspect(*fresh(factory))
    assert minimum_budget(profile) < 0.8 * profile.peak_bytes
    check(inspector.plan(profile, minimum_budget(profile)), factory)


def test_a_buffer_may_be_replaced():
    def average(m, x):
        m.mean = 0.9 * m.mean + 0.1 * x.detach().mean()
        return x - m.mean

    def factory():
        middles = [Lambda(average) for _ in range(4)]
        for middle in middles:
            middle.register_buffer("mean", torch.zeros(()))
        return stack(*map(block, middles))

    profile = inspector.inspect(*fresh(factory))
    plan = inspector.plan(profile, minimum_budget(profile))
    assert "body.1" in set(plan.choices["module"])
    check(plan, factory)


def test_a_block_that_is_frozen_for_one_call_is_never_chosen():
    def body(m, x):
        frozen = m.inner.requires_grad_(False)(x)
        return m.inner.requires_grad_(True)(frozen)

    def factory():
        return stack(block(), Lambda(body, inner=block()), block(), block())

    profile = inspector.inspect(*fresh(factory))
    check(inspector.plan(profile, minimum_budget(profile)), factory)


def test_a_list_may_grow_after_it_was_passed():
    def factory():
        def dense(m, x):
            features = [x]
            for layer in m.layers:
                features.append(layer(features))
            return features[-1]

        layers = (Lambda(lambda m, xs: sum(xs).sin().sin().sin().sin()) for _ in range(6))
        return stack(nn.Linear(WIDTH, WIDTH), Lambda(dense, layers=nn.ModuleList(layers)))

    profile = inspector.inspect(*fresh(factory))
    plan = inspector.plan(profile, minimum_budget(profile))
    assert "body.1.layers.1" in set(plan.choices["module"])
    check(plan, factory)


def test_state_in_globals_closures_and_classes_is_seen():
    calls = 0

    class InClosure(nn.Module):
        def forward(self, x):
            nonlocal calls
            calls += 1
            return x

    class InClass(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x

    in_global = Lambda(lambda m, x: COLLECTED.append(1) or x)
    profile = inspector.inspect(*stack(block(), InClosure(), InClass(), in_global))
    obstacles = Options(Simulation(document_of(profile))).obstacles
    assert set(obstacles) == {"body", "body.1", "body.2", "body.3"}


def test_harmless_attributes_are_no_obstacle():
    model, args, kwargs = stack(block(), block(), block())
    model.body[0].logger, model.body[0].stream = logging.getLogger("a model"), sys.stderr
    model.body[0].table = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    model.body[1].register_forward_pre_hook(lambda *_: model.body[0].logger.debug("next"))
    profile = inspector.inspect(model, args, kwargs)
    assert "body.0" in set(inspector.plan(profile, minimum_budget(profile)).choices["module"])


def test_a_key_value_cache_is_named_as_the_obstacle():
    model, args, kwargs = MODELS["llama"](2, 64)
    with pytest.raises(inspector.BudgetError, match=r"self_attn cannot.*key-value cache"):
        inspector.plan(inspector.inspect(model, args, {**kwargs, "use_cache": True}), 0)


def test_the_model_is_restored_also_after_an_error():
    model, args, _ = fresh(mixed)
    own = model.body[1].forward = functools.partial(type(model.body[1]).forward, model.body[1])
    keys, attributes = list(model.state_dict()), [set(vars(m)) for m in model.modules()]
    plan = inspector.plan(mixed_profile(), minimum_budget(mixed_profile()))
    with pytest.raises(KeyboardInterrupt), plan.apply(model):
        assert list(model.state_dict()) == keys
        with pytest.raises(inspector.InspectorError, match="already applied"), plan.apply(model):
            pass
        twin = copy.deepcopy(model)
        twin(*args).backward()
        assert all(weight.grad is None for weight in model.parameters())
        raise KeyboardInterrupt
    assert [set(vars(m)) for m in model.modules()] == attributes and model.body[1].forward is own


def test_backward_twice_and_evaluation():
    def twice(model, args, _):
        loss = model(*args)
        loss.backward(retain_graph=True)
        loss.backward()
        with torch.no_grad():
            return [model.eval()(*args), *(w.grad for w in model.parameters()), *model.buffers()]

    profile = with_quick_products(mixed_profile())  # a selective checkpoint allows one backward
    plan = inspector.plan(profile, minimum_budget(profile))
    unplanned, built = twice(*fresh(mixed)), fresh(mixed)
    with plan.apply(built[0]):
        assert same_bits(twice(*built), unplanned)


def test_the_pasted_code_does_the_same_without_inspector():
    profile = with_slow_products(mixed_profile())
    plan = inspector.plan(profile, int(0.8 * profile.peak_bytes))
    assert plan.choices["keep"].any() and plan.code.strip() in str(plan)
    assert "inspector" not in plan.code
    unplanned, built = training_record(*fresh(mixed)), fresh(mixed)
    exec(plan.code, {"model": built[0]})
    assert same_bits(training_record(*built), unplanned)
    assert oracle.step(*built).peak_bytes == plan.peak_bytes


def test_module_names_stay_text_in_the_code():
    names = ["a']: raise SystemExit #", 'b"\n{0}\\', "c d " * 40, "e"]
    layers = nn.ModuleDict({name: block() for name in names})
    model = Lambda(lambda m, x: functools.reduce(lambda h, f: f(h), m.all.values(), x), all=layers)
    profile = inspector.inspect(model, torch.randn(ROWS, WIDTH))
    exec(inspector.plan(profile, minimum_budget(profile)).code, {"model": model})
    assert all("forward" in vars(layers[name]) for name in names[:3])


@pytest.mark.parametrize("optimizer", [None, "sgd", "adamw"])
def test_a_whole_device(optimizer):
    options = {"total": True, "optimizer": optimizer}
    budget, built = minimum_budget(mixed_profile(), **options), fresh(mixed)
    plan = inspector.plan(mixed_profile(), budget, **options)
    with plan.apply(built[0]):
        assert budget - whole_device_bytes(*built, optimizer) in (0, MIXED_EXCESS)
    assert "weights and inputs" in str(plan) or f"inputs and {optimizer}" in str(plan)


def test_the_optimizer_can_set_the_minimum():
    model, x = MeanSquare(nn.Linear(256, 256)), torch.randn(2, 256)
    with pytest.raises(inspector.BudgetError, match="optimizer's scratch") as error:
        inspector.plan(inspector.inspect(model, x), "1MiB", optimizer="adamw")
    # A budget allows 16 bytes for the update's scalars, and only 4 are alive at this peak.
    assert error.value.minimum_bytes == whole_device_bytes(model, (x,), {}, "adamw") + 12


def test_the_ends_of_the_range():
    profile, least = mixed_profile(), minimum_budget(mixed_profile())
    with pytest.raises(inspector.BudgetError, match=f"{least:,} bytes.*is set by the"):
        inspector.plan(profile, least - 1)
    empty = inspector.plan(profile, "1GiB")
    assert empty.choices.empty and empty.extra_time_ms == 0 and "leaves out weights" in str(empty)
    assert empty.peak_bytes == oracle.step(*mixed()).peak_bytes


def test_from_a_profile_on_meta():
    with torch.device("meta"):
        on_meta = stack(*(block(nn.Dropout()) for _ in range(4)))[0]
    profile = inspector.inspect(on_meta, torch.randn(ROWS, WIDTH), device="cpu")
    plan = inspector.plan(profile, int(0.6 * profile.peak_bytes))
    check(plan, lambda: stack(*(block(nn.Dropout()) for _ in range(4))))


def test_saved_files_need_no_torch_to_plan(tmp_path):
    mixed_profile().save(tmp_path / "profile.json.gz")
    budget = int(0.7 * mixed_profile().peak_bytes)
    script = (
        f"import inspector, sys; plan = inspector.plan('profile.json.gz', {budget}); str(plan); "
        "plan.save('plan.json'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    loaded = inspector.load(tmp_path / "plan.json")
    assert str(loaded) == str(inspector.plan(mixed_profile(), budget))
    check(loaded, mixed, budget)
    data = json.loads((tmp_path / "plan.json").read_text())
    data["choices"][0]["module"] = "gone"
    (tmp_path / "plan.json").write_text(json.dumps(data))
    with pytest.raises(inspector.InspectorError, match="damaged"):
        inspector.load(tmp_path / "plan.json")


def three_blocks():
    return stack(*(block(nn.Tanh()) for _ in range(3)))


def test_stored_formats_still_work():
    """Both files are of `three_blocks`. They must never be regenerated."""
    check(inspector.load(DATA / "plan-v1.json"), three_blocks)
    profile = inspector.load(DATA / "profile-v2.json")
    assert (profile.held_bytes, profile.peak_bytes) == oracle.step(*three_blocks())
    check(inspector.plan(profile, int(0.7 * profile.peak_bytes)), three_blocks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.body.append(nn.ReLU()), "body.4 is ReLU here, and missing in the plan"),
        (lambda m: m.body.__setitem__(3, nn.Tanh()), "body.3 is Tanh here"),
        (lambda m: m.body[1].__setitem__(0, nn.Linear(2, 2)), r"has the shape \(2, 2\) here"),
    ],
)
def test_another_model(change, message):
    model, plan = mixed()[0], inspector.plan(mixed_profile(), "1GiB")
    change(model)
    with pytest.raises(inspector.InspectorError, match=message), plan.apply(model):
        pass


def test_profiles_that_cannot_be_planned():
    for source, message in [
        (inspector.inspect(*mixed(), timing=False), "no times"),
        (Profile({**document_of(mixed_profile()), "unmeasured": ["It."]}), "not measured: It"),
        (DATA / "profile-v1.json", "format 1"),
        (mixed()[0], "A profile is needed"),
    ]:
        with pytest.raises(inspector.InspectorError, match=message):
            inspector.plan(source, "1GiB")


def test_the_command(run, tmp_path):
    plan = functools.partial(run, command="plan")
    target = f"{__name__}:three_blocks"
    status, out, _ = plan(target, "--budget", "1500KiB", "--verify", "--out", "plan.json")
    peaks = next(line for line in out.splitlines() if line.startswith("rise")).split()
    assert status == 0 and peaks[1:3] == peaks[3:5] and "recompute(model.get_submodule" in out
    check(inspector.load(tmp_path / "plan.json"), three_blocks, 1500 * 1024)

    saved = str(DATA / "profile-v2.json")
    assert plan(saved, "--frontier", "curve.csv")[0] == 0
    curve = pd.read_csv(tmp_path / "curve.csv")
    assert curve["peak_bytes"].is_monotonic_increasing and len(curve) > 2
    assert curve["extra_time_ms"].is_monotonic_decreasing and curve["extra_time_ms"].iloc[-1] == 0
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "larger.py").write_text(
        f"from {__name__} import *\ndef build(): return three_blocks()[0], torch.randn(4096, 32)"
    )
    status, _, err = plan(saved, "--budget=1500KiB", "--verify", "--target", "larger.py:build")
    assert status == 1 and "over the budget" in err
    for options, message in [
        ([], "Give a --budget"),
        (["--budget=1KiB"], "The least is"),
        (["--budget=1GiB", "--verify"], "Add --target"),
        (["--budget=1GiB", "--batch=3"], "one model at one size"),
        (["--budget=1GiB", "--out", saved], "the profile itself"),
    ]:
        status, _, err = plan(saved, *options)
        assert status == 1 and message in err


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_on_a_gpu():
    def factory():
        model, (x,), _ = mixed()
        return model.cuda(), (x.repeat(8, 1).cuda(),), {}

    profile = inspector.inspect(*fresh(factory))
    plan = inspector.plan(profile, int(0.7 * profile.peak_bytes))
    unplanned, (model, args, kwargs) = training_record(*fresh(factory)), fresh(factory)
    with plan.apply(model):
        assert same_bits(training_record(model, args, kwargs), unplanned)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(*args).backward()
    assert torch.cuda.max_memory_allocated() - before <= plan.needed_bytes


@pytest.mark.parametrize(
    ("body", "has_notice"),
    [
        (lambda m, x: m.layer(x) if torch.rand(()) < 2 else x, True),
        (lambda m, x: m.layer(x) if torch.empty(1).uniform_().item() < 2 else x, True),
        (lambda m, x: m.layer(x) if random.random() < 2 else x, True),
        (lambda m, x: m.layer(x) * torch.empty(4, 1).bernoulli_(0.9), False),
        (lambda m, x: F.dropout(m.layer(x + torch.randn(4)))[torch.randperm(4)], False),
    ],
)
def test_a_path_that_may_be_chosen_at_random_gets_a_notice(body, has_notice):
    profile = inspector.inspect(Lambda(body, layer=nn.Linear(4, 4)), torch.ones(4, 4))
    assert (
        "Measure with every layer on" in inspector.plan(profile, "1GiB").summary(999)
    ) == has_notice


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d])
def test_a_modules_state_does_not_depend_on_where_views_of_it_are_allocated(norm):
    module = norm(4)
    module.hint = list[int]  # its `__dict__` is made anew for each reader
    first = module_state(module)
    crowd = [vars(int) for _ in range(100)]
    assert module_state(module) == first and crowd


def test_the_least_budget_can_be_typed_back_in():
    for batch in (3, 4, 5):
        profile = inspector.inspect(*MODELS["encoder"](batch, 32))
        with pytest.raises(inspector.BudgetError) as refusal:
            inspector.plan(profile, 0)
        least = re.search(r"The least is (.*?) \(", str(refusal.value))[1]
        assert inspector.plan(profile, least).peak_bytes >= refusal.value.minimum_bytes


@pytest.mark.parametrize("on_meta", [False, True])
def test_a_checkpoint_that_is_given_one_tensor_three_times(on_meta):
    def build():
        def body(m, x):
            h = m.first(x)
            return checkpoint(m.attention, h, h, h, need_weights=False, use_reentrant=False)[
                0
            ].sum()

        return Lambda(body, first=nn.Linear(64, 64), attention=nn.MultiheadAttention(64, 4))

    x = torch.randn(32, 8, 64)
    truth, model = oracle.step(build(), (x,), {}), build().to("meta" if on_meta else "cpu")
    profile = inspector.inspect(model, x, device="cpu", timing=False)
    assert (profile.held_bytes, profile.peak_bytes) == (truth.held_bytes, truth.peak_bytes)
