"""The classes of the remedies: what they print is what they apply, and a new one is one file."""

import copy
import pickle
import random
import subprocess
import sys
import types

import numpy
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import inspector
from inspector.jobs.job import Job
from inspector.remedies import kinds
from inspector.remedies.combination import Combination
from inspector.remedies.edits import MethodCall, printed
from inspector.remedies.kinds.checkpointing import Checkpointing
from inspector.remedies.kinds.lora import Lora
from inspector.remedies.live.handle import replacements_of
from inspector.remedies.live.process import remedied
from inspector.remedies.remedy import ModelStructure
from inspector.runtime.workloads.step import Step
from inspector.runtime.workloads.zoo.hf.adapters import Adapters
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.search import RemedySearch
from inspector.studies.fit.structure import structure_of
from tests.support.steps import minimum_budget

CPU, BASE = torch.device("cpu"), Job("hf:tiny", {"batch": 4})
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 0}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES),
    "gemma2": ("Gemma2ForCausalLM", SIZES),
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 64}),
    "t5": ("T5ForConditionalGeneration", {**T5, "vocab_size": 64}),
    "opt": ("OPTForCausalLM", {**SIZES, "ffn_dim": 32, "word_embed_proj_dim": 16}),
}


def language_model(family):
    """As `from_pretrained` gives it: with its key-value cache on."""
    name, sizes = MODELS[family]
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**sizes)).train()
    assert model.config.use_cache
    return model


def step_of(model):
    tokens = torch.randint(1, 64, (2, 80), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(80) < torch.tensor([[80], [50]])).long()
    return Step(model, (), {"input_ids": tokens, "attention_mask": mask, "labels": tokens})


def gradients(model):
    torch.manual_seed(1)
    model.zero_grad()
    step_of(model).forward(CPU).backward()
    return [weight.grad for weight in model.parameters()]


def state_of(model):
    def parameters(each):
        return {k: v for k, v in vars(each).items() if k in ("tokens", "_offload")}

    return {
        path: (
            [(type(each), parameters(each)) for each in replacements_of(module)],
            getattr(getattr(module, "config", None), "use_cache", None),
            vars(module).get("gradient_checkpointing"),
        )
        for path, module in model.named_modules()
    }


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("family", MODELS)
def test_the_printed_code_does_what_a_trial_applies(family, lora):
    model, start = language_model(family), Lora(BASE, ModelStructure()).change(BASE)
    torch.manual_seed(2)
    measured = Adapters(lora=16 if lora else None).add_lora(copy.deepcopy(model))
    structure = pickle.loads(pickle.dumps(structure_of(step_of(measured), CPU)))
    expected, untouched, tested = gradients(measured), state_of(measured), set()
    for kind in kinds.all_kinds():
        remedy = kind(BASE, structure)
        if not (hasattr(kind, "name") and remedy.applies()) or kind.name == "expandable":
            continue
        tested.add(kind.__name__)
        job, names = (
            remedy.change(start if lora else BASE),
            {"model": copy.deepcopy(model), "lr": 1},
        )
        torch.manual_seed(2)
        exec(Combination(BASE, job, structure).code(), names)
        with remedied(job, structure) as apply:
            apply(measured)
            assert state_of(names["model"]) == state_of(measured) != untouched
            applied = gradients(measured)
        assert state_of(measured) == untouched
        torch.testing.assert_close(gradients(names["model"]), applied, rtol=0, atol=0)
        if kind.name != "chunk_tokens" or family == "llama":  # it draws other dropout masks
            torch.testing.assert_close(applied, expected)
    assert tested >= {"Checkpointing", "Offloading", "ChunkedLoss"}


def test_the_printed_optimizer_and_dtype_are_the_jobs():
    for phrase, is_fused, dtype in [
        ("a fused optimizer", True, torch.float32),
        ("weights in bfloat16", None, torch.bfloat16),
    ]:
        (kind,) = (each for each in kinds.all_kinds() if each.phrase == phrase)
        model = nn.Linear(2, 2)
        names = {"model": model, "torch": torch, "lr": 1, "optimizer": None}
        job = kind(BASE, ModelStructure()).change(BASE)
        exec(Combination(BASE, job, ModelStructure()).code(), names)
        assert model.weight.dtype is dtype is getattr(torch, job.dtype or "float32")
        assert (names["optimizer"] and names["optimizer"].defaults["fused"]) is is_fused


class Diffusing(nn.Sequential):
    """It has the switch of a model from diffusers."""

    is_gradient_checkpointing = property(lambda self: self.gradient_checkpointing)

    def __init__(self):
        super().__init__(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(2)))
        self.gradient_checkpointing = True

    def disable_gradient_checkpointing(self):
        self.gradient_checkpointing = False


@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_offloading_takes_the_place_of_a_models_own_checkpoints(library):
    def is_on():
        return any(vars(each).get("gradient_checkpointing") for each in step.model.modules())

    step = Step(Diffusing(), (torch.ones(2, 4),))
    if library == "transformers":
        step = step_of(language_model("gpt2"))
        step.model.gradient_checkpointing_enable()
    structure, job = structure_of(step, CPU), BASE.with_remedies(checkpointed=2, offload=True)
    assert not structure.unrepeatable
    with remedied(job, structure) as apply:
        apply(step.model)
        assert not is_on()
    assert is_on()
    exec(Combination(BASE, job, structure).code(), {"model": step.model})
    assert not is_on()
    step.forward(CPU).backward()


class Block(nn.Module):
    def __init__(self, act=lambda block, x: None):
        super().__init__()
        self.inner, self.act, self.calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), act, 0
        self.register_buffer("codebook", torch.zeros(2**17))

    def forward(self, x):
        self.act(self, x)
        return self.inner(x)


@pytest.mark.parametrize(
    "act",
    [
        lambda block, x: random.random(),
        lambda block, x: numpy.random.rand(),
        lambda block, x: block.codebook.add_(1),
        lambda block, x: block.codebook.data.add_(1),
        lambda block, x: x.relu_(),
        lambda block, x: torch.rand(1, generator=torch.Generator()),
        lambda block, x: setattr(block, "calls", block.calls + 1),
    ],
)
def test_a_block_that_would_differ_is_not_checkpointed(act):
    model = nn.Sequential(Block(), Block(act), Block())
    structure = structure_of(Step(model, (torch.randn(2, 4),)), CPU)
    job = Checkpointing(BASE, structure).change(BASE)
    combination = Combination(BASE, job, structure)
    exec(combination.code(), {"model": model})
    assert [bool(replacements_of(each)) for each in model] == [True, False, True]
    assert combination.words() == "checkpointing 2 of 3 blocks"
    (notice,) = RemedySearch(trials_of(structure, lambda job: False)).notices
    assert notice.text.startswith("Could not try checkpointing 1. ")


def test_blocks_that_only_hold_layers_leave_the_other_remedies():
    class Levels(nn.Module):
        def __init__(self):
            super().__init__()
            self.levels = nn.ModuleList([nn.Module(), nn.Module()])
            for level in self.levels:
                level.layer = nn.Linear(4, 4)

        def forward(self, x):
            return self.levels[1].layer(self.levels[0].layer(x))

    structure = structure_of(Step(Levels(), (torch.ones(2, 4),)), CPU)
    assert structure.is_float32 and not Checkpointing(BASE, structure).applies()


def test_a_cache_that_the_caller_asks_for_rules_checkpointing_out():
    step = step_of(language_model("llama"))
    step.kwargs["use_cache"] = True
    assert not Checkpointing(BASE, structure_of(step, CPU)).applies()


def trials_of(structure, fits):
    def measure(job):
        return JobOutcome(fits(job), 0, 1, 2**60, 2**60)  # too much for any larger GPU

    return types.SimpleNamespace(
        measure=measure,
        structure=lambda job: structure,
        job=BASE,
        target=types.SimpleNamespace(environment={}),
        varied=None,
        margin=0,
        ahead=lambda *_: None,
    )


FROZEN_HEAD = """
from inspector.remedies.edits import Assignment
from inspector.remedies.remedy import Remedy, Tried


class FrozenHead(Remedy):
    name, phrase = "frozen_head", "a frozen output layer"
    tried = Tried.CHANGING_RESULTS

    def applies(self):
        return self.trains and self.structure.head is not None

    def edits(self, job):
        return [Assignment("weight.requires_grad", [self.structure.head], False)]
"""


def test_a_new_remedy_is_one_new_file(tmp_path, monkeypatch):
    (tmp_path / "frozen_head.py").write_text(FROZEN_HEAD)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    model = language_model("llama")
    structure = structure_of(step_of(model), CPU)

    def fits(job):
        with remedied(job.with_remedies(expandable=False), structure) as apply:
            apply(model)
            return not model.lm_head.weight.requires_grad

    search = RemedySearch(trials_of(structure, fits))
    search.run()
    (found,) = search.fitting.values()
    combination = Combination(BASE, found.job, structure)
    assert (combination.words(), combination.changes_results) == ("a frozen output layer", True)
    assert combination.settings == {"frozen_head": True} and model.lm_head.weight.requires_grad
    exec(combination.code(), {"model": model})
    assert not model.lm_head.weight.requires_grad


NAMES = st.text(st.characters(codec="utf-8"), max_size=6) | st.text("01{}\\'N.", max_size=4)


@given(st.lists(st.tuples(NAMES, st.sets(st.integers(0, 12)), NAMES), max_size=8), st.booleans())
def test_the_printed_loop_reaches_each_path_once(parts, wrap):
    paths = {f"x{a}{number}{b}" for a, numbers, b in parts for number in numbers or [""]}
    reached = []

    def get_submodule(path):
        return types.SimpleNamespace(visit=lambda: reached.append(path))

    lines = printed([MethodCall("visit", list(paths))], wrap)
    exec("\n".join(lines), {"model": types.SimpleNamespace(get_submodule=get_submodule)})
    assert sorted(reached) == sorted(paths) and (wrap or len(lines) <= 2)


def test_the_classes_and_the_search_need_no_torch():
    code = """
import sys, inspector.studies.fit.search, inspector.remedies.combination, inspector.remedies.plans
assert len(inspector.remedies.kinds.all_kinds()) > 10 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("options", [{}, {"uniform": True}, {"allow": ["chunk"]}], ids=str)
def test_a_plan_switches_off_the_cache_that_was_off_when_it_was_measured(options, tmp_path):
    measured = language_model("llama")
    measured.config.use_cache = False
    profile = inspector.inspect(measured, (), step_of(measured).kwargs)
    inspector.plan(profile, minimum_budget(profile, **options), **options).save(tmp_path / "p.json")
    plan, pasted, model = inspector.load(tmp_path / "p.json"), *map(language_model, ["llama"] * 2)
    assert plan.choices["type"].str.contains("Attention|Layer").any()
    exec(plan.code, {"model": pasted})
    torch.testing.assert_close(gradients(pasted), gradients(measured))
    with plan.apply(model):
        torch.testing.assert_close(gradients(model), gradients(pasted), rtol=0, atol=0)
    assert model.config.use_cache


@pytest.mark.slow
def test_the_layers_that_are_quantized_are_those_that_transformers_chooses(tmp_path):
    def quantized(model):
        return {name for name, each in model.named_modules() if "4bit" in type(each).__name__}

    (model := language_model("t5")).save_pretrained(tmp_path)
    Adapters(quantize="nf4").quantize_layers(model, None)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loaded = type(model).from_pretrained(tmp_path, quantization_config=four_bits, device_map="cpu")
    assert quantized(model) == quantized(loaded) != set()


def test_blocks_that_are_in_no_list_are_checkpointed():
    def level():
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.middle, self.up, self.out = (
                level(),
                level(),
                level(),
                nn.Conv2d(4, 1, 1),
            )

        def forward(self, x):
            skip = self.down(x)
            return self.out(self.up(self.middle(skip) + skip))

    structure = structure_of(Step(UNet(), (torch.ones(2, 4, 3, 3),)), CPU)
    assert Checkpointing(BASE, structure).blocks == ["down", "middle", "up"]
