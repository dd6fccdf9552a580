"""A remedy is said to keep the results only if it does, and its lines then do."""

import copy
import os
import random
import subprocess
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from inspector.jobs.job import Job
from inspector.remedies.combination import Combination
from inspector.remedies.kinds.checkpointing import Checkpointing
from inspector.remedies.kinds.chunked_loss import ChunkedLoss
from inspector.remedies.kinds.expandable_segments import ExpandableSegments
from inspector.remedies.kinds.fsdp import Fsdp
from inspector.remedies.kinds.micro_batches import MicroBatches
from inspector.remedies.remedy import GradientComparison, ModelStructure
from inspector.runtime.workloads.step import Step
from inspector.studies.fit.gradients.comparing import compare
from inspector.studies.fit.gradients.small_copy import copy_of
from inspector.studies.fit.in_process import compare_results
from inspector.studies.fit.structure import structure_of
from tests.support.plain_script import PastedCode

CPU, BASE, WORDS = torch.device("cpu"), Job("net.py:build", {"batch": 8}), 32
pytestmark = pytest.mark.filterwarnings("ignore:chunk_loss has no effect")


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.inner, self.act = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), act
        self.register_buffer("average", torch.ones(8))

    def forward(self, x):
        return x + self.act(self, self.inner(x))


class Net(nn.Module):
    def __init__(self, loss, act=lambda block, x: x):
        super().__init__()
        self.embedding, self.head, self.loss = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS), loss
        self.blocks = nn.Sequential(Block(act), Block(act))

    def forward(self, tokens, targets):
        return self.loss(self.head(self.blocks(self.embedding(tokens))), targets)


def cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def masked_mean(logits, mask):
    return (logits.square().mean(-1) * mask).sum() / mask.sum()


def contrastive(logits, _):
    pooled = logits.mean(1)
    return F.cross_entropy(pooled @ pooled.T, torch.arange(len(pooled)))


def updating_an_average(block, x):
    block.average.lerp_(x.detach().mean((0, 1)), 0.1)
    return x


def remedy_for(kind, model, targets=None):
    """The remedy for a job whose inputs are placeholders, as a factory's often are."""
    tokens = torch.zeros(6, 16, dtype=torch.long)
    step = Step(model, (tokens, tokens.clone() if targets is None else targets))
    torch.manual_seed(0)
    comparison = compare(copy_of(copy.deepcopy(step)), BASE)
    structure = structure_of(step, CPU)._replace(comparison=comparison)
    job = kind(BASE, structure).change(BASE, *([2] if kind is MicroBatches else []))
    return Combination(BASE, job, structure)


def gradient(model, batch, code=""):
    """What the optimizer is given, with the batch cut as the pasted lines say."""
    model, found = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    optimizer.register_step_pre_hook(
        lambda *_: found.append(torch.cat([w.grad.flatten() for w in model.parameters()]))
    )
    pasted = PastedCode(code, model=model, optimizer=optimizer, batch_size=len(batch[0]))
    pasted.paste("batch_size")
    parts = zip(*(each.split(pasted.names["batch_size"]) for each in batch), strict=True)
    for number, part in enumerate(parts, 1):
        if not pasted.paste("the update", batch=part, loss=(loss := model(*part)), number=number):
            loss.backward()
            optimizer.step()
    (only,) = found
    return only


@pytest.mark.parametrize(
    ("loss", "padding"),
    [
        (cross_entropy, -100),
        (lambda x, y: cross_entropy(x, y, ignore_index=-1), -1),
        (lambda x, y: cross_entropy(x, y, ignore_index=0), 0),
        (lambda x, y: cross_entropy(x[:, :-1], y[:, 1:]), -100),
        (lambda x, y: cross_entropy(x, y, reduction="sum"), -100),
        (lambda x, y: cross_entropy(x, y, reduction="sum") / len(x), -100),
        (lambda x, y: cross_entropy(F.dropout(x, 1e-9), y, label_smoothing=0.1), -100),
        (masked_mean, 0),
    ],
    ids="mean minus_one zero shifted sum per_row dropout mask".split(),
)
def test_the_pasted_accumulation_gives_the_gradient_of_a_padded_batch(loss, padding):
    torch.manual_seed(0)
    model, is_mask = Net(loss), loss is masked_mean
    placeholder = torch.full((6, 16), 1.0 if is_mask else 3)
    remedy = remedy_for(MicroBatches, model, placeholder)
    assert not (remedy.changes_results or remedy.notices())
    for _ in range(3):
        tokens = torch.randint(1, WORDS, (8, 12))
        is_padding = torch.arange(12) >= torch.randint(2, 13, (8, 1))
        batch = tokens, (torch.ones(8, 12) if is_mask else tokens).masked_fill(is_padding, padding)
        torch.testing.assert_close(gradient(model, batch, remedy.code()), gradient(model, batch))


@pytest.mark.parametrize("kind", [MicroBatches, Fsdp])
@pytest.mark.parametrize(
    ("model", "culprit"),
    [
        (lambda: Net(contrastive), "the gradient of"),
        (lambda: Net(cross_entropy, lambda block, x: x - x.mean(0)), "the gradient of"),
        (lambda: Net(cross_entropy, lambda b, x: x + x[torch.randperm(len(x))]), "the gradient of"),
        (lambda: Net(lambda x, y: cross_entropy(x, y).sqrt() + x.var()), "the gradient of"),
        (lambda: Net(cross_entropy, updating_an_average), ".average"),
    ],
    ids="contrastive centred mixup nonlinear average".split(),
)
def test_what_mixes_examples_changes_the_results(kind, model, culprit):
    remedy = remedy_for(kind, model())
    (notice,) = remedy.notices()
    assert remedy.changes_results and notice.code == "results_differ" and culprit in notice.text


def test_noise_that_each_example_draws_for_itself_is_no_mixing():
    def noisy(block, x):
        steps = torch.randint(1, 9, (len(x), 1, 1))
        return F.dropout(x, 0.5) + torch.randn_like(x) / steps + torch.empty_like(x).uniform_(-1, 3)

    assert not remedy_for(MicroBatches, Net(cross_entropy, noisy)).changes_results


def test_checkpointing_is_compared_too():
    """The planner's checks do not see a generator that is kept outside the model."""
    generator = random.Random(0)
    hidden = Net(cross_entropy, lambda block, x: x.mul(generator.random()).tanh())
    assert remedy_for(Checkpointing, hidden).changes_results
    for kind in (Checkpointing, ChunkedLoss):
        assert not remedy_for(kind, Net(cross_entropy, updating_an_average)).changes_results


def test_a_block_with_numpys_generator_is_not_checkpointed():
    model = Net(cross_entropy, lambda block, x: updating_an_average(block, x) * numpy.random.rand())
    tokens = torch.zeros(2, 4, dtype=torch.long)
    assert not Checkpointing(BASE, structure_of(Step(model, (tokens, tokens)), CPU)).applies()


def test_what_cannot_be_compared_is_not_promised(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "def build(batch):\n"
        "    assert batch % 4 == 0, 'a multiple of four'\n"
        "    return torch.nn.Linear(2, 2), (torch.ones(batch, 2),)\n"
    )
    base = Job(f"{tmp_path}/net.py:build", {"batch": 8})
    structure = ModelStructure(comparison=compare_results(base))
    split, expandable = (
        Combination(base, kind(base, structure).change(base), structure)
        for kind in (MicroBatches, ExpandableSegments)
    )
    assert split.changes_results and not expandable.changes_results
    (notice,) = split.notices()
    assert notice.code == "results_unchecked" and "a multiple of four" in notice.text


def test_a_batch_that_grows_with_the_ranks_changes_the_results():
    structure = ModelStructure(comparison=GradientComparison({"splitting": None}))
    jobs = (Fsdp(BASE, structure).change(BASE, ranks) for ranks in (8, 16))
    assert [Combination(BASE, job, structure).changes_results for job in jobs] == [False, True]


@pytest.mark.slow
def test_a_large_model_of_the_users_is_cut_down():
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.LayerNorm(2048), nn.Linear(2048, 2048, device="meta"))
                for _ in range(500)
            )
            self.to_empty(device="cpu")

        def forward(self, x):
            for block in self.blocks:
                x = x + block(x)
            return x.square().mean()

    small = copy_of(Step(Deep(), (torch.zeros(6, 4096, 2048),)))
    storages = {w.untyped_storage().data_ptr(): w.nbytes for w in small.step.model.parameters()}
    assert len(small.step.model.blocks) == 2 and sum(storages.values()) < 2**26
    assert compare(small, BASE).differences["splitting"] is None


LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "fields", "keeps", "count", "has_arguments"),
    [
        ("LlamaForCausalLM", LLAMA_70B, True, '["labels"][..., 1:] != -100', True),
        ("LlavaForConditionalGeneration", {}, True, '["labels"][..., 1:] != -100', True),
        ("T5ForConditionalGeneration", {}, True, '["labels"] != -100', False),
        ("MixtralForCausalLM", {}, True, '["labels"][..., 1:] != -100', True),
        ("MixtralForCausalLM", {"output_router_logits": True}, False, "!= -100", True),
        ("CLIPModel", {}, False, "(loss / 8)", True),
    ],
)
def test_full_size_configurations(tmp_path, architecture, fields, keeps, count, has_arguments):
    config = getattr(transformers, architecture).config_class(**fields)
    config.architectures = [architecture]
    config.save_pretrained(tmp_path)
    base = Job(f"hf:{tmp_path}", {"batch": 8, "seq": 64}, device="cpu")
    comparison = compare_results(base)
    structure = ModelStructure(comparison=comparison, checkpointing_argument="checkpointing")
    remedy = Combination(base, MicroBatches(base, structure).change(base), structure)
    assert remedy.changes_results != keeps and count in remedy.code()
    assert (remedy.training_arguments() is not None) == has_arguments
    assert comparison.differences["checkpointed"] is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ""),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:128"}, "max_split_size_mb:128,"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "a:1,", "PYTORCH_ALLOC_CONF": "unread:1"}, "a:1,"),
    ],
)
def test_the_line_for_expandable_segments_keeps_other_settings(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(variables))
    job = BASE.with_remedies(expandable=True)
    exec(Combination(BASE, job, ModelStructure()).code(), {})
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == f"{expected}expandable_segments:True"


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_torch_reads_the_line_for_expandable_segments(variable):
    code = Combination(BASE, BASE.with_remedies(expandable=True), ModelStructure()).code()
    code += """
import torch
kept = torch.ones(1, device="cuda")
snapshot = torch.cuda.memory._snapshot()
assert snapshot["segments"][0]["is_expandable"]
assert snapshot["allocator_settings"]["max_split_size"] == 128 * 2**20
"""
    variables = os.environ | {variable: "expandable_segments:False,max_split_size_mb:128"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


@pytest.mark.cuda
def test_a_model_that_names_the_gpu_is_compared_on_the_cpu():
    def naming_the_gpu(block, x):
        return x * torch.tensor(2.0, device="cuda") + torch.arange(8).cuda()

    comparisons = []
    for loss in (cross_entropy, lambda x, y: cross_entropy(x - x.mean(0), y)):
        tokens = torch.randint(WORDS, (6, 16), device="cuda")
        step = Step(Net(loss, naming_the_gpu).cuda(), (tokens, tokens))
        comparisons.append(compare(copy_of(step), BASE).differences)
    assert [each["splitting"] is None for each in comparisons] == [True, False]
    assert [each["checkpointed"] for each in comparisons] == [None, None]
