"""A chunked loss against the same model without it, and its memory against the oracle."""

import copy
import pickle
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

from inspector import InspectorError, inspect, remedies
from inspector.remedies.live.handle import submodule
from tests.support import oracle

WORDS, BATCH, LENGTH = 23, 2, 9


class Tiny(nn.Module):
    def __init__(self, words=WORDS, tied=False, bias=True):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(words, 8), nn.Linear(8, words, bias)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        if tied:
            self.lm_head.weight = self.embedding.weight

    def forward(self, ids):
        return self.lm_head(self.embedding(ids).tanh())


def batch():
    ids = torch.randint(WORDS - 3, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    return ids, ids.roll(1).masked_fill(ids % 4 == 0, -100)


def outcome(model, run):
    model.zero_grad()
    (loss := run()).sum().backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters()}


def compare(model, run, head="lm_head", **tolerance):
    expected = outcome(model, run)
    with remedies.chunk_loss(model, head, tokens=4) as handle:
        torch.testing.assert_close(outcome(model, run), expected, equal_nan=True, **tolerance)
    assert "forward" not in vars(submodule(model, head))
    return handle


def entropy(x, y, **options):
    return F.cross_entropy(x.reshape(-1, x.shape[-1]), y.flatten(), **options)


def scaled_in_place(x, y, model):
    x /= 3
    return entropy(x.mul_(2), y)


def written_through_a_view(x, y, model):
    view, product = x[:, 1:], x * 2
    x[..., 0] = 0
    return entropy(view, y[:, 1:]) + entropy(product, y)


def scaled_through_a_view(x, y, model):
    x[:, 1:] *= 2
    return entropy(x, y)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def smoothed_by_trainer(x, y, model):
    return transformers.trainer_pt_utils.LabelSmoother(0.1)({"logits": x}, y, shift_labels=True)


def with_penalty(x, y, model):
    loss = entropy(x, y)
    return torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)[0].square().sum()


def with_metric(x, y, model):
    with torch.no_grad():
        shifted = x[:, :-1].contiguous()
    return entropy(x, y) * entropy(shifted, y[:, 1:])


CLASS_WEIGHTS = torch.linspace(0.5, 2, WORDS, dtype=torch.float64)
SLICED = {
    "plain": lambda x, y, m: entropy(x, y),
    "capped": lambda x, y, m: entropy(torch.tanh(x / 3) * 3, y),
    "shifted": lambda x, y, m: entropy(x[..., :-1, :].contiguous(), y[..., 1:]),
    "transposed": lambda x, y, m: F.cross_entropy(x.transpose(1, 2), y, reduction="none"),
    "summed": lambda x, y, m: entropy(x, y, reduction="sum") / 7,
    "weighted": lambda x, y, m: entropy(x, y, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "module": lambda x, y, m: nn.CrossEntropyLoss(ignore_index=3)(x.flatten(0, 1), y.flatten() % 9),
    "no labels": lambda x, y, m: entropy(x, torch.full_like(y, -100)),
    "masked": lambda x, y, m: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "padded": lambda x, y, m: entropy(x[..., : WORDS - 2], y),
    "biased": lambda x, y, m: entropy(x + CLASS_WEIGHTS[None, None], y),
    "learned": lambda x, y, m: entropy(m.temperature * x, y),
    "likelihood": lambda x, y, m: F.nll_loss(x.log_softmax(-1).permute(0, 2, 1), y),
    "z-loss": lambda x, y, m: entropy(x, y) + x.logsumexp(-1).square().mean(),
    "accuracy": lambda x, y, m: entropy(x, y) + (x.argmax(-1) == y).sum(),
    "in place": scaled_in_place,
    "split": lambda x, y, m: sum(map(entropy, x.split(4, dim=1), y.split(4, dim=1))),
    "unbound": lambda x, y, m: sum(map(entropy, x.unbind(), y)),
    "narrowed": lambda x, y, m: entropy(x.narrow(1, 2, 5).cpu(), y[:, 2:7]),
    "detached": lambda x, y, m: entropy(x, y) * entropy(x.detach().float() / 2, y),
    "data": lambda x, y, m: entropy(x, y) * x.data.amax(-1).sum(),
    "metric": with_metric,
    "trainer": smoothed_by_trainer,
    "second derivative": with_penalty,
}
WHOLE = {
    "squared": lambda x, y, m: x.square().mean(),
    "over tokens": lambda x, y, m: entropy(x.log_softmax(1), y),
    "by token": lambda x, y, m: entropy(x * y[..., None], y),
    "soft labels": lambda x, y, m: F.cross_entropy(x[0], x[1].softmax(-1)),
    "other classes": lambda x, y, m: F.cross_entropy(x, torch.ones(BATCH, WORDS).long()),
    "joined": lambda x, y, m: entropy(torch.cat([x, x]), torch.cat([y, y])),
    "split classes": lambda x, y, m: x.chunk(2, dim=-1)[0].logsumexp(-1),
    "detached, then learned": lambda x, y, m: entropy(x.detach() * m.temperature, y),
    "written": written_through_a_view,
    "scaled view": scaled_through_a_view,
    "function": lambda x, y, m: entropy(Doubled.apply(x / m.temperature), y),
    "script": lambda x, y, m: entropy(torch.jit.trace(torch.sin, torch.ones(1))(x), y),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", [*SLICED, *WHOLE])
@pytest.mark.parametrize("tied", [False, True])
def test_a_loss_and_its_gradients_stay(name, tied, recwarn):
    model, (ids, labels), loss = Tiny(tied=tied).double(), batch(), {**SLICED, **WHOLE}[name]
    tolerance = {"rtol": 1e-5, "atol": 1e-6} if name == "trainer" else {}  # it sums in float32
    handle = compare(model, lambda: loss(model(ids), labels, model), **tolerance)
    told = [str(each.message) for each in recwarn if "chunk_loss" in str(each.message)]
    assert handle.whole == len(told) == (name in WHOLE)
    assert all(f"{__file__}:" in each for each in told)


def hooked(x, hook):
    x.register_hook(hook)
    return x


STEPS = [
    lambda x, y: (x * 0.5, y),
    lambda x, y: (1 - x.tanh(), y),
    lambda x, y: (x[1:], y[1:]),
    lambda x, y: (x[..., ::2, :], y[..., ::2]),
    lambda x, y: (x[None], y[None]),
    lambda x, y: (x.flatten(0, -2), y.flatten()),
    lambda x, y: (x.transpose(0, -2), y.transpose(0, -1)),
    lambda x, y: (x[torch.tensor([0, 0])], y[torch.tensor([0, 0])]) if len(y) else (x, y),
    lambda x, y: (x.clone().add_(1), y),
    lambda x, y: (x.flip(0), y),
    lambda x, y: (x.chunk(2)[-1], y.chunk(2)[-1]),
    lambda x, y: (hooked(x, lambda gradient: None), y),
    lambda x, y: (hooked(x, lambda gradient: gradient.clamp(max=0.05)), y),
    lambda x, y: (x.log_softmax(-1), y),
]


@pytest.mark.filterwarnings("ignore:chunk_loss")
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), max_size=5))
def test_any_calls_before_the_loss(steps):
    model, (ids, labels) = Tiny().double(), batch()

    def run():
        x, y = model(ids), labels
        for step in steps:
            x, y = step(x, y)
        return entropy(x, y, reduction="sum")

    compare(model, run)


@pytest.mark.filterwarnings("ignore:chunk_loss")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("with_loss", [False, True])
def test_inside_a_checkpoint(is_reentrant, with_loss):
    model, (ids, labels) = Tiny().double(), batch()

    def inside(hidden):
        logits = model.lm_head(hidden) / 2
        return entropy(logits, labels) if with_loss else logits

    def run():
        result = checkpoint(inside, model.embedding(ids), use_reentrant=is_reentrant)
        return result if with_loss else entropy(result, labels)

    compare(model, run)


def test_under_autocast():
    model, (ids, labels) = Tiny(), batch()

    def run():
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(ids)
        assert logits.dtype == torch.bfloat16
        return entropy(logits.float(), labels)

    assert compare(model, run, rtol=0.02, atol=2e-3).whole == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_the_logits_never_exist_whole(frozen):
    words, tokens, size = 4000, 1024, 32
    model, ids = Tiny(words, bias=False), torch.randint(words, (1, tokens))
    model.lm_head.requires_grad_(not frozen)
    remedies.chunk_loss(model, tokens=size)
    peak = oracle.watch(lambda: entropy(model(ids), ids).backward()).peak_bytes
    # Logits, their log-softmax and a gradient of each, for one slice; and the head's gradient.
    slices, weight = 4 * size * words * 4, 0 if frozen else words * 8 * 4
    assert slices + weight < peak < slices + weight + 3 * tokens * 8 * 4 + 24_000


def gemma():
    config = transformers.Gemma2Config(
        vocab_size=WORDS, hidden_size=16, intermediate_size=32, num_hidden_layers=1, head_dim=8,
        num_attention_heads=2, num_key_value_heads=1, final_logit_softcapping=2.0, use_cache=False,
    )  # fmt: skip
    return transformers.Gemma2ForCausalLM(config)


@pytest.mark.parametrize("adapted", [None, ["q_proj"], ["q_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_transformers_model_as_trainer_calls_it(adapted):
    model, (ids, labels) = gemma(), batch()
    if adapted:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=adapted, init_lora_weights=False)
        model = peft.get_peft_model(model, config)

    def run():
        return model(input_ids=ids, labels=labels, num_items_in_batch=torch.tensor(5)).loss

    found = remedies.survey(model, run)
    assert found.head.endswith("lm_head")
    names = [name.rpartition(".")[2] for name in found.tokenwise]
    assert {"mlp", "input_layernorm", "q_proj"} <= set(names) and "self_attn" not in names
    handle = compare(model, run)
    assert (handle.sliced, handle.whole) == (1, 0)


def test_a_hook_that_leaves_the_gradient_alone_costs_nothing():
    model, (ids, labels), calls = Tiny(tied=True).double(), batch(), []

    def run():
        logits = hooked(model(ids), lambda gradient: calls.append("as FSDP") or gradient)
        logits = hooked(logits.float(), lambda _: calls.append("as Fabric"))
        logits.register_hook(lambda _: calls.append("removed")).remove()
        return entropy(logits, labels) + logits.logsumexp(-1).mean()

    assert compare(model, run, rtol=1e-5, atol=1e-6).whole == 0
    assert calls == ["as Fabric", "as FSDP"] * 2


@pytest.mark.parametrize("use", [lambda g: g, torch.clone, lambda g: g.mul_(2).clone()])
def test_a_hook_that_uses_the_gradient_gets_it_whole(use):
    model, (ids, labels), seen = Tiny().double(), batch(), []

    def run():
        logits = hooked(model(ids), lambda gradient: seen.append(use(gradient)))
        return entropy(logits, labels) + (logits / model.temperature).logsumexp(-1).mean()

    with pytest.warns(UserWarning, match="a hook that reads their gradient"):
        compare(model, run)
    assert torch.allclose(*seen)


def test_a_loss_that_is_kept_does_not_keep_the_input_of_hooked_logits():
    model, (ids, labels) = Tiny(), batch()
    remedies.chunk_loss(model, tokens=4)
    hidden = model.embedding(ids) * 2
    loss = entropy(hooked(model.lm_head(hidden), lambda _: None), labels)
    storage = weakref.ref(hidden.untyped_storage())
    del hidden
    loss.backward(retain_graph=True)
    loss.backward()
    assert storage() is None


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("is_before_setup", [False, True])
def test_under_fabric(precision, is_before_setup):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", precision=precision)
    (ids, labels), first = batch(), Tiny()
    second = copy.deepcopy(first)
    plain, model = fabric.setup_module(first), fabric.setup_module(second)
    handle = remedies.chunk_loss(second if is_before_setup else model, "_forward_module.lm_head", 4)
    for each in (plain, model):
        fabric.backward(entropy(each(ids), labels))
    assert (handle.sliced, handle.whole) == (1, 0)
    gradients = (each.embedding.weight.grad for each in (first, second))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=2e-3)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def fsdp_1(model, **options):
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FSDP", "error:chunk_loss")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.parallel.DistributedDataParallel,
        lambda model: fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,))),
        fsdp_1,
        lambda model: fsdp_1(model, use_orig_params=True),
    ],
)
def test_a_loss_outside_a_distributed_model(one_rank, wrap):
    (ids, labels), model = batch(), nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS))

    def last_logits(model):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for _ in range(3):
            entropy(logits := model(ids), labels).backward()
            optimizer.step()
        return logits

    expected = last_logits(wrap(copy.deepcopy(model)))
    handle = remedies.chunk_loss(model := wrap(model), "1", 4)
    logits = last_logits(model)
    assert (handle.sliced, handle.whole) == (3, 0)
    assert torch.allclose(logits, expected, atol=1e-5)


class Multiplying(Tiny):
    def forward(self, ids):
        return F.linear(self.embedding(ids), self.embedding.weight, bias=self.lm_head.bias)


class Around(nn.Module):
    """It has no forward, as a LightningModule need not."""

    def __init__(self, name, inner):
        super().__init__()
        self.add_module(name, inner)


WRAPPERS = ["", "module", "_orig_mod", "_forward_module.module._orig_mod", "base_model.model"]


@pytest.mark.parametrize("around", WRAPPERS)
@pytest.mark.parametrize("prefix", WRAPPERS)
@pytest.mark.parametrize(("kind", "path"), [(Tiny, "lm_head"), (Multiplying, "embedding.weight")])
def test_a_path_holds_before_and_after_wrapping(kind, path, prefix, around):
    model = inner = kind().double()
    for name in filter(None, around.split(".")[::-1]):
        model = Around(name, model)
    ids, labels = batch()
    expected = outcome(inner, lambda: entropy(inner(ids), labels))
    handle = remedies.chunk_loss(model, f"{prefix}.{path}".lstrip("."), 4)
    torch.testing.assert_close(outcome(inner, lambda: entropy(inner(ids), labels)), expected)
    assert (handle.sliced, handle.whole) == (1, 0)


def test_a_layer_that_is_never_called_is_warned_of():
    model, (ids, labels) = Multiplying(), batch()
    remedies.chunk_loss(model, "lm_head", 4)
    entropy(model(ids), labels).backward()
    with pytest.warns(UserWarning, match="Multiplying made a step without calling"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "path"), [(Tiny, "lm_head"), (Multiplying, "embedding.weight")])
def test_compiling_the_layer_is_warned_of_and_breaks_no_graph(kind, path):
    model, (ids, _) = kind(), batch()
    expected = model(ids)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    remedies.chunk_loss(compiled, path, 4)
    with pytest.warns(UserWarning, match="no effect inside torch.compile"):
        assert torch.equal(compiled(ids), expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("in_closure", [False, True])
def test_logits_that_are_read_after_the_update_are_those_from_before_it(fused, in_closure):
    model, (ids, labels), outputs, expected = gemma(), batch(), [], []
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=fused)

    def closure():
        with torch.inference_mode(), pytest.warns(UserWarning, match="inference_mode"):
            expected.append(model(ids).logits.clone())
        outputs.append(model(ids, labels=labels))
        outputs[-1].loss.backward()

    with remedies.chunk_loss(model, tokens=4) as handle, warnings.catch_warnings():
        warnings.filterwarnings("error", "chunk_loss")
        for _ in range(2):
            optimizer.step(closure if in_closure else closure())
        weight, handle.whole = model.lm_head.weight.clone(), 0
        for output, logits in zip(outputs, expected, strict=True):
            assert torch.equal(output.logits.detach()[:, 1:].argmax(-1), logits[:, 1:].argmax(-1))
        assert handle.whole == 0
        with pytest.raises(InspectorError, match=r"before optimizer\.step"):
            outputs[0].logits.logsumexp(-1).sum().backward()
        assert all(map(torch.equal, (each.logits for each in outputs), expected))
    assert torch.equal(model.lm_head.weight, weight)


def test_logits_cannot_be_read_after_a_change_by_hand():
    model, (ids, _) = Tiny(), batch()
    remedies.chunk_loss(model, tokens=4)
    logits = model(ids)
    nn.init.zeros_(model.lm_head.weight)
    with pytest.raises(InspectorError, match="not by a torch optimizer"):
        logits.tolist()


@pytest.mark.cuda
def test_logits_that_outlive_the_update_take_no_more_of_a_gpu_than_their_input():
    words, tokens, width = 8192, 1024, 256
    model = nn.Sequential(nn.Embedding(words, width), nn.Linear(width, words)).cuda()
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.arange(tokens, device="cuda")
    remedies.chunk_loss(model, "1", 64)
    entropy(logits := model(ids), ids).backward()
    optimizer.step()
    assert logits.argmax(-1).shape == ids.shape
    with_logits = torch.cuda.memory_allocated()
    del logits
    assert with_logits - torch.cuda.memory_allocated() < 1.02 * tokens * width * 4


@pytest.mark.filterwarnings("ignore:This total is an estimate")
def test_an_inspection_says_that_it_shows_no_saving():
    model, (ids, labels) = Tiny(), batch()
    remedies.chunk_loss(model, tokens=4)
    with pytest.warns(UserWarning, match="no effect under `inspect`"):
        inspect(model, ids, loss=lambda logits: entropy(logits, labels), timing=False)


def test_a_copy_of_the_model_uses_its_own_weights():
    model, (ids, _) = Tiny(), batch()
    remedies.chunk_loss(model, tokens=4)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(twin.lm_head.weight)
        assert torch.equal(twin(ids), twin.lm_head.bias.expand(BATCH, LENGTH, -1))


def test_bad_input():
    with pytest.raises(InspectorError, match="Did you mean 'lm_head'"):
        remedies.chunk_loss(Tiny(), "lmhead")
    with pytest.raises(InspectorError, match="positive integer"):
        remedies.chunk_loss(Tiny(), tokens=0)
    remedies.chunk_loss(model := Tiny())
    with pytest.raises(InspectorError, match="already"):
        remedies.chunk_loss(model)
