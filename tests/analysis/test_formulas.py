"""Each operator's formula against what a plain step holds."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import inspector
from experiments.operators import operators
from inspector.analysis.estimators.formulas import FORMULAS
from inspector.results.profile import Profile
from inspector.results.result import document_of
from tests.support import oracle
from tests.support.models import MODELS, Lambda


def estimate_of(profile):
    return inspector.validate(profile, "operators").points.iloc[0]


def check(call, operands, needs_grad, autocast=False, **modules):
    """The operands are made in forward, so that keeping one shows in `held_bytes`."""

    def body(model, *leaves):
        with torch.autocast(leaves[0].device.type, enabled=autocast):
            out = call(*(leaf.clone() for leaf in leaves))
        return (out[0] if isinstance(out, tuple) else out).float().sum()

    pairs = zip(operands, needs_grad, strict=True)
    leaves = tuple(x.detach().requires_grad_(flag and x.is_floating_point()) for x, flag in pairs)
    model = Lambda(body, **modules)
    row = estimate_of(inspector.inspect(model, leaves, timing=False))
    held = held_on_gpu(model, leaves) if leaves[0].is_cuda else oracle.step(model, leaves)[0]
    assert (row["estimate_bytes"] + 4, row["uncovered_bytes"]) == (held, 4)


def held_on_gpu(model, args, kwargs=None):
    """By the allocator's own counter. An inspection has taken cuBLAS's workspace already."""
    gc.disable()  # it would free the tensors of other tests
    try:
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        _loss = oracle.loss_of(model(*args, **(kwargs or {})))
        return torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    finally:
        gc.enable()


COVERED = [each for each in operators() if each.name.split()[0] in FORMULAS]


@pytest.mark.parametrize("operator", COVERED, ids=lambda each: each.name)
def test_the_catalogue(operator):
    tensors = operator.operands
    free = [n for n, x in tensors.items() if x.is_floating_point() and n not in operator.constants]
    for call in filter(None, (operator.call, operator.in_place)):
        for wanted in {tuple(free), *((name,) for name in free)}:
            check(call, tensors.values(), [name in wanted for name in tensors])


def shuffled(shape):
    """Tensors of this shape whose dimensions lie in memory in any order."""

    def make(order):
        inverse = sorted(range(len(shape)), key=order.__getitem__)
        return torch.rand([shape[dim] for dim in order]).permute(inverse)

    return st.permutations(range(len(shape))).map(make)


batches = st.lists(st.sampled_from([1, 2]), max_size=2)


def flags(count):
    return st.lists(st.booleans(), min_size=count, max_size=count).filter(any)


@settings(max_examples=60)
@given(st.data(), batches, batches, flags(2), st.booleans(), st.booleans())
@pytest.mark.slow
def test_products_of_any_layout(data, left, right, needs_grad, as_linear, autocast):
    x = data.draw(shuffled([*left, 3, 5]))
    y = data.draw(shuffled([7, 5] if as_linear else [*right, 5, 7]))
    check(F.linear if as_linear else torch.matmul, (x, y), needs_grad, autocast)


@settings(max_examples=60)
@given(
    st.data(),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from([None, torch.bool, "float"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    flags(3),
)
@pytest.mark.slow
def test_attention(data, batch, kv_heads, dropout, mask, dtype, needs_grad):
    q = data.draw(shuffled([batch, 4, 6, 8])).to(dtype)
    k, v = (torch.rand(batch, 5, kv_heads, 8, dtype=dtype).transpose(1, 2) for _ in range(2))
    masks = [torch.ones(batch, 1, 6, 5, dtype=dtype if mask == "float" else mask)] * bool(mask)

    def call(*tensors):
        return F.scaled_dot_product_attention(*tensors, dropout_p=dropout, enable_gqa=True)

    check(call, (q, k, v, *masks), needs_grad + [False] * len(masks))


@settings(max_examples=60)
@given(
    st.sampled_from([1, 3]),
    st.sampled_from([(0, 0, 0), (0, 1, 1), (0, 1, 2)]),
    st.sampled_from([0.0, 0.1]),
    st.lists(st.booleans(), min_size=7, max_size=7),
)
@pytest.mark.slow
def test_multi_head_attention(batch, sources, dropout, switches):
    batch_first, need_weights, padded, masked, trained, needs_grad, autocast = switches
    assume(trained or needs_grad)
    layer = nn.MultiheadAttention(16, 2, dropout, batch_first=batch_first).requires_grad_(trained)

    def call(*xs):
        padding = torch.zeros(batch, 5) if padded else None
        mask = torch.zeros(5, 5) if masked else None
        return layer(*(xs[n] for n in sources), padding, need_weights, mask)

    inputs = torch.rand(3, *((batch, 5) if batch_first else (5, batch)), 16)
    check(call, inputs, [needs_grad] * 3, autocast, layer=layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(6),
        lambda: nn.LayerNorm((5, 6), elementwise_affine=False),
        lambda: nn.RMSNorm(6),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.Conv2d(4, 4, 3, padding="same"),
        lambda: nn.Sequential(nn.Flatten(2), Lambda(lambda m, x: x.mT), nn.Conv1d(30, 4, 3)),
        lambda: nn.MaxPool2d(2),
        lambda: nn.AdaptiveAvgPool2d(1),
        lambda: nn.Dropout(0.0),
        lambda: nn.Dropout(0.5).eval(),
        lambda: Lambda(lambda m, x: 2 / x + 3 * x / 4 - x**2),
        lambda: Lambda(lambda m, x: x[torch.tensor([0, 0]), 1:]),
        lambda: Lambda(lambda m, x: F.cross_entropy(x.flatten(1), torch.tensor([0, 1]))),
    ],
)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_layers_in_other_precisions(make, dtype, autocast):
    layer = make() if autocast else make().to(dtype)
    check(layer, [torch.rand(2, 4, 5, 6, dtype=dtype)], [True], autocast, layer=layer)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "lstm"])
def test_the_shared_models_are_covered(name):
    built = MODELS[name](2) if name == "resnet" else MODELS[name](2, 32)
    row = estimate_of(inspector.inspect(*built, timing=False))
    assert (row["estimate_bytes"], row["uncovered_bytes"]) == (oracle.step(*built)[0] - 4, 4)


def test_a_dropped_result_keeps_nothing():
    check(lambda x: (x.exp(), x.tanh())[1], [torch.rand(8)], [True])


def test_formulas_read_no_measurement():
    x = torch.rand(8, 4)
    profile = inspector.inspect(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout()), x)
    document = copy.deepcopy(document_of(profile))
    for row in (*document["nodes"], *document["saved"], *document["graph"]["storages"]):
        row.update((key, 0) for key in row if key == "bytes" or key.startswith("mem_"))
    assert estimate_of(Profile(document))["estimate_bytes"] == 2 * x.nbytes


def test_an_operator_without_a_formula_is_uncovered():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x + 1, x + 2)
            return x.tanh()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    Tanh.__name__ = "tanh"
    x = torch.rand(64, requires_grad=True)
    model = Lambda(lambda m, x: Tanh.apply(x.atan().atan()).exp())
    result = inspector.validate(inspector.inspect(model, x), "operators")
    assert result.points[["estimate_bytes", "uncovered_bytes"]].values.tolist() == [[256, 772]]
    by_op = result.parts[result.parts["by"] == "op"].set_index("name")
    assert by_op["estimate_bytes"].isna().to_dict() == {"exp": False, "atan": True, "tanh": True}
    assert "uncovered" in str(result) and result.failures(50) and not result.failures(80)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "encoder"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_formulas_on_a_gpu(name, dtype):
    model, args, kwargs = MODELS[name](2, 100)
    args, kwargs = [x.to("cuda", dtype) for x in args], {k: x.cuda() for k, x in kwargs.items()}
    profile = inspector.inspect(model.to("cuda", dtype), args, kwargs, timing=False)
    row = estimate_of(profile)
    assert row["estimate_bytes"] + row["uncovered_bytes"] == held_on_gpu(model, args, kwargs)
    assert row["uncovered_bytes"] <= 4  # the loss


def zeros(*shape, dtype):
    return torch.zeros(shape, dtype=dtype, device="cuda")


# Torch takes the math kernel wherever the GPU or the arguments rule the other one out.
KERNELS = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")
gpu_dtypes = st.sampled_from([torch.float16, torch.float32])


def preferring(kernel):
    return sdpa_kernel([getattr(SDPBackend, kernel), SDPBackend.MATH], set_priority=True)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=20)
@given(
    st.sampled_from([4, 2, 1]),
    st.sampled_from([16, 20]),
    st.sampled_from([16, 21]),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from([None, None, None, "keys", "pairs", "broadcast"]),
    gpu_dtypes,
    st.booleans(),
)
def test_attention_on_a_gpu(kernel, kv_heads, width, length, dropout, mask, dtype, autocast):
    heads = (4, kv_heads, kv_heads)
    operands = [zeros(2, length, n, width, dtype=dtype).transpose(1, 2) for n in heads]
    if mask:
        rows = length if mask == "pairs" else 1
        operands.append(zeros(2, 1, rows, length, dtype=torch.bool if mask == "keys" else dtype))

    def call(q, k, v, bias=None):
        bias = bias.expand(2, 4, length, length) if mask == "broadcast" else bias
        with preferring(kernel):
            return F.scaled_dot_product_attention(q, k, v, bias, dropout, enable_gqa=kv_heads < 4)

    check(call, operands, [True] * 3 + [False] * bool(mask), autocast)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=15)
@given(
    st.sampled_from([1, 3]),
    st.sampled_from([32, 12]),
    st.sampled_from([8, 5]),
    gpu_dtypes,
    st.lists(st.booleans(), min_size=5, max_size=5),
)
def test_multi_head_attention_on_a_gpu(kernel, batch, width, length, dtype, switches):
    need_weights, padded, masked, dropout, autocast = switches
    layer = nn.MultiheadAttention(width, 2, 0.1 * dropout, device="cuda", dtype=dtype)

    def call(x):
        padding = zeros(batch, length, dtype=torch.bool) if padded else None
        mask = zeros(2 * batch, length, length, dtype=torch.bool) if masked else None
        with preferring(kernel):
            return layer(x, x, x, padding, need_weights, mask)

    check(call, [zeros(length, batch, width, dtype=dtype)], [True], autocast, layer=layer)


@pytest.mark.cuda
def test_the_order_of_attention_kernels_is_the_models():
    def call(x):
        with sdpa_kernel([SDPBackend.MATH, *map(SDPBackend.__members__.get, KERNELS)], True):
            return F.scaled_dot_product_attention(x, x, x)

    x = zeros(2, 4, 16, 16, dtype=torch.float16).requires_grad_()
    call(x)  # torch sets an order of its own at its first call
    model = Lambda(lambda m, x: call(x).sum())
    profile = inspector.inspect(model, x, timing=False)
    assert profile.held_bytes == held_on_gpu(model, (x,)) > 2 * 4 * 16 * 16 * 4


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(6),
        lambda: nn.RMSNorm(6),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.BatchNorm2d(4).eval(),
        lambda: nn.PReLU(4),
        lambda: nn.Dropout(),
        lambda: Lambda(lambda m, x: 2 / x + x**x + x.norm(dim=-1, keepdim=True)),
        lambda: Lambda(lambda m, x: F.cross_entropy(x.flatten(1), zeros(2, dtype=torch.int64))),
    ],
)
def test_layers_on_a_gpu(make, autocast):
    layer, x = make().to("cuda", torch.float16), zeros(2, 4, 5, 6, dtype=torch.float16)
    for layout in (torch.contiguous_format, torch.channels_last):
        check(layer, [x.to(memory_format=layout)], [True], autocast, layer=layer)
