"""What no weight has touched has the CPU's values, and all else has valid ones."""

import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Bernoulli, Categorical
from torch.utils.checkpoint import checkpoint

import inspector
from experiments import architectures, emulated
from inspector.emulation import caveats
from tests.support.models import Lambda

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

EXPRESSIONS = """
    2 - x * 2.5 + i // 2 + i % 3 + i / 4
    x.half() * 1e-3, x.half()[0, 0] * 3, i[0, 0] * 2.5, i.bool() * 3, i.byte() + 3
    2.0 ** x, 3 ** i, 1 ** x, 1e4 ** i, torch.pow(2, x, out=x.new_empty(0))
    torch.isin(3, i), torch.bucketize(0.1, x[0].sort()[0]), torch.searchsorted(i[0].sort()[0], 2)
    torch.where(x > 1, x, 0.0), x.masked_fill(i > 2, -1e9), x.masked_scatter(i > 2, x)
    x[x > 0], i.nonzero(), torch.where(i > 2), x.masked_select(i > 2), (i < 0).nonzero()
    x.index_put_((i > 2,), x[i > 2] * 2)
    i.unique(return_counts=True, return_inverse=True), i.unique(dim=1), i.unique_consecutive()
    (i > 1).unique().tolist()
    i.flatten().bincount(), i[0].repeat_interleave(i[1]), F.one_hot(i), torch.histc(x, 4)
    i.cumsum(1).tril(), i.cummax(1), i.diff(), torch.cat([i, i]).roll(1).flip(0)
    x.max(0), x.sort(1), x.topk(2), x.argmax()
    x @ x.T, x @ x[0], F.conv1d(x[None], x[None]), F.embedding(i, x.repeat(3, 1))
    torch.tril_indices(3, 3, device=x.device), torch.arange(5, device=x.device)[1::2]
    torch.equal(i, i.clone()), torch.equal(i, i + 1), i.sum().item(), bool(x.isfinite().all())
    torch.add(i, i, out=i.new_empty(0)), x.view(torch.int32), x.to("cpu", torch.float64)
    (s := torch.sparse_coo_tensor(i[:2] % 2, x[0], (2, 2)).coalesce()).indices(), s.values()
    torch.nn.Parameter(i.repeat(9, 1), requires_grad=False).nonzero()
    torch.cat([i.clone().resize_(20)[:12], i.flatten()])
""".strip().splitlines()


def operands(device):
    generator = torch.Generator().manual_seed(0)
    x, i = torch.randn(3, 4, generator=generator), torch.randint(6, (3, 4), generator=generator)
    return {"x": x.to(device), "i": i.to(device), "torch": torch, "F": F}


@pytest.mark.parametrize("expression", [line.strip() for line in EXPRESSIONS])
def test_values_are_the_cpus_and_nothing_lingers(expression):
    eval(expression, operands("cuda"))  # cuBLAS takes its workspace
    before = torch.cuda.memory_allocated()
    try:
        gc.disable()
        with caveats.collected() as noted:
            ours, theirs = (eval(expression, operands(device)) for device in ("cuda", "cpu"))
            torch.testing.assert_close(ours, theirs, check_device=False)
        del ours
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
    assert not noted.supplied_notices()


STATEMENTS = [
    "a = a + b",
    "a.mul_(3).remainder_(7)",
    "b = a.T",
    "b = a.clone()",
    "a[1] = b[:, 2].clone()",
    "b[::2].zero_()",
    "a, b = b, a",
    "a = torch.where(a > b, a, b.flip(0))",
    "a[b > 3] = 1",
    "c = torch.empty_like(a); c[:2] = a[2:]; c[2:] = b[:2]; a = c",
    "seen.append(a.tolist())",
    "seen.append(b.sum().item())",
    "for _ in range(60): a += 1",
]


@given(st.lists(st.sampled_from(STATEMENTS), max_size=25))
def test_any_order_of_views_writes_and_reads(statements):
    def run(device):
        a = torch.arange(16, device=device).view(4, 4)
        names = {"a": a, "b": torch.eye(4).long().to(device), "seen": [], "torch": torch}
        exec("\n".join(statements), names)
        return names["seen"], names["a"].tolist(), names["b"].tolist()

    with caveats.collected() as noted:
        assert run("cuda") == run("cpu")
    assert noted.notices() == []


def test_a_copy_keeps_the_values_that_it_was_given():
    host = torch.arange(4)
    device = host.cuda()
    host.zero_()
    assert device.tolist() == [0, 1, 2, 3]


def test_draws_follow_the_devices_generator_and_leave_the_hosts():
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.randperm(50, device="cuda") for _ in range(2))
    torch.cuda.set_rng_state(state)
    assert torch.randperm(50, device="cuda").tolist() == first.tolist() != second.tolist()
    assert sorted(first.tolist()) == list(range(50))
    assert torch.equal(torch.get_rng_state(), host)


@pytest.mark.parametrize(
    "choose",
    [
        lambda scores: scores.topk(2).indices,
        lambda scores: scores.T.topk(2, dim=0).indices.T,
        lambda scores: scores.argsort(descending=True)[:, :2],
        lambda scores: scores.argmax(-1, keepdim=True),
        lambda scores: scores.max(1).indices[:, None],
        lambda scores: scores.softmax(1).multinomial(2),
        lambda s: torch.zeros_like(s).scatter(1, *s.topk(2)[::-1]).nonzero()[:, 1].view(-1, 2),
    ],
)
def test_experts_are_chosen_evenly(choose):
    scores = nn.Linear(4, 8).cuda()(torch.ones(32, 4, device="cuda"))
    with caveats.collected():
        chosen = choose(scores).cpu()
    assert chosen.flatten().bincount().tolist() == [chosen.numel() // 8] * 8
    assert all(len(set(row)) == len(row) for row in chosen.tolist())


def test_a_mask_from_the_top_values_has_as_many_experts_for_each_token():
    scores = nn.Linear(4, 8).cuda()(torch.ones(64, 4, device="cuda")).softmax(-1)
    with caveats.collected():
        for least, count in ((scores.amax(1), 1), (scores.topk(2).values[:, -1], 2)):
            mask = scores >= least[:, None]
            assert mask.sum(1).tolist() == [count] * 64 and mask.any(0).all()


def test_what_pickle_reads_back_is_not_taken_for_known():
    with caveats.collected():
        copy = pickle.loads(pickle.dumps(torch.tensor([1, 2, 3], device="cuda")))
    with caveats.collected() as noted:
        copy.unique()
    assert noted.supplied_notices()


def test_a_write_from_a_weight_makes_a_known_tensor_unknown():
    total = torch.zeros(4, device="cuda")
    total += nn.Linear(4, 4).cuda().bias.detach()
    with caveats.collected() as noted:
        total.nonzero()
    assert "supplied" in noted.notices()[0].text


def test_an_extensions_result_is_supplied_and_a_mask_stays_known():
    mask = torch.ones(4, device="cuda")
    boxes = torch.tensor([[0.0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]], device="cuda")
    with caveats.collected() as noted:
        assert len(torchvision.ops.nms(boxes, boxes[:, 0], 0.5)) == 3  # the most that it can keep
    assert "supplied" in noted.notices()[0].text
    assert mask.tolist() == [1] * 4


def test_distributions_accept_supplied_values_and_still_check_known_ones(monkeypatch):
    # Any earlier `torch.compile` in this process has switched the checks off.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    scores = nn.Linear(4, 8).cuda()(torch.ones(4, device="cuda"))
    for policy in (Categorical(scores.softmax(-1)), Bernoulli(logits=scores)):
        assert policy.log_prob(policy.sample()).requires_grad
    with pytest.raises(ValueError, match="Simplex"):
        Categorical(torch.tensor([-1.0, 2.0], device="cuda"))


def test_sparse_and_nested_tensors():
    table = nn.Embedding(9, 4, sparse=True).cuda()
    rows = table(torch.tensor([1, 2, 2, 5, 7], device="cuda"))
    with caveats.collected():
        torch.sparse.mm(torch.eye(5, device="cuda").to_sparse(), rows).sum().backward()
    assert table.weight.grad.coalesce().values().shape == (4, 4)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, batch_first=True), 1)
    padding = (torch.arange(6) >= torch.tensor([[6], [3]])).cuda()
    with torch.no_grad():  # it takes its path through nested tensors
        y = encoder.cuda().eval()(torch.ones(2, 6, 16, device="cuda"), src_key_padding_mask=padding)
    assert y.shape == (2, 6, 16)


def test_a_small_frozen_parameter_is_a_constant_and_an_error_names_supplied_values():
    def repeated(m, x):
        for _ in range(int(m.count)):
            x = m.layer(x).tanh()
        return x

    def inspected(is_trained):
        count = nn.Parameter(torch.tensor(3.0), is_trained)
        model = Lambda(repeated, count=count, layer=nn.Linear(8, 8)).cuda()
        return inspector.inspect(model, torch.ones(8, device="cuda"), timing=False)

    assert list(inspected(False).nodes["op"]).count("tanh") == 3
    with pytest.raises(inspector.InspectorError, match=r"no tensor that has a gradient.*supplied"):
        inspected(True)


def test_a_loss_scaler_takes_its_step():
    model, x = nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda")
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters()),
        torch.amp.GradScaler(growth_interval=2),
    )
    with inspector.track(model, optimizer) as run:
        for _ in range(2):
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert optimizer.state[model.weight]["step"] == 2
    with caveats.collected():
        assert scaler.get_scale() == 2 * 2**16
    assert run.notices == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_takes_the_same_path(reentrant):
    layer, sizes = nn.Linear(8, 8).cuda(), []

    def routed(h):
        scores = layer(h)
        kept = h[(scores.argmax(1) == 3) | (scores[:, 0] > 0.5)]
        sizes.append(len(kept))
        return kept.sin()

    x = torch.ones(64, 8, device="cuda", requires_grad=True)
    with caveats.collected():
        checkpoint(routed, x, use_reentrant=reentrant).sum().backward()
    assert 0 < sizes[0] == sizes[1] < 64


def test_only_a_read_by_the_model_gets_the_notice():
    def notices(body):
        model = Lambda(body, layer=nn.Linear(8, 8).cuda())
        return inspector.inspect(model, torch.ones(100, 8, device="cuda"), timing=False).notices

    assert notices(lambda m, x: (h := m.layer(x)).gather(1, h.topk(2).indices).sum()) == []
    assert "supplied" in notices(lambda m, x: (h := m.layer(x))[h > 0.5].sum())[0]


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "BartForConditionalGeneration", "MixtralForCausalLM"]
)
def test_a_model_takes_the_cpus_path(name):
    factory = next(f for _, _, each, f in architectures.architectures() if each == name)
    with caveats.collected():
        found = emulated.paths(factory)
    assert [found[f"same_with_{mask}_mask"] for mask in ("no", "ones", "padded")] == [True] * 3
    if "Mixtral" in name:  # 96 tokens, each to two of four experts
        assert found["fewest_expert_tokens"] == found["most_expert_tokens"] == 48
