"""`fit` measures the job that its user will run, and says when it cannot tell."""

import json
import subprocess
import sys

import pytest

import inspector
from inspector.emulation.catalogue import CATALOGUE
from tests.support import script_oracle

GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "dtype": "bfloat16"}
GPT2 |= {"n_layer": 2, "n_embd": 256, "n_head": 4}
TUTORIAL = """
import sys, torch, transformers
config = transformers.AutoConfig.from_pretrained("gpt2")
model = transformers.AutoModelForCausalLM.from_config(config).cuda().train()
optimizer = torch.optim.AdamW(model.parameters())
ids = torch.randint(50257, (int(sys.argv[1]), 1024)).cuda()
for _ in range(6):
    outputs = model(input_ids=ids, labels=ids)
    loss = outputs.loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
MODELS = """
import random, torch
from torch import nn

def logits(batch=2):
    assert batch < 10**5, "its inputs would fill the RAM"
    model = nn.Sequential(nn.Embedding(50257, 64), nn.Linear(64, 50257))
    return model, (torch.randint(50257, (batch, 1024)),)

class Dropping(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            if self.runs(random.random()):
                x = layer(x).tanh()
        return x.square().mean()

def dropping(runs="True"):
    model = Dropping(nn.Linear(256, 256) for _ in range(24))
    model.runs = eval(f"lambda drawn: {runs}")
    return model, (torch.ones(2**14, 256),)

class Selecting(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        return x.new_ones(int(scores.abs().sum().item() * 1000)).sum() + scores.sum()

def selecting(batch=2):
    return Selecting(8, 8), (torch.ones(batch, 8),)
"""


@pytest.fixture
def fit(run, tmp_path):
    (tmp_path / "models.py").write_text(MODELS)

    def answer(*arguments):
        status, output, error = run(*map(str, arguments), "--no-remedies", "--json", command="fit")
        assert output, error
        return json.loads(output) | {"status": status}

    return answer


def codes(answer):
    return [each["code"] for each in answer["notice_codes"]]


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_the_tutorials_loop_needs_what_it_says_and_leaves_the_margin(tmp_path):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text(json.dumps(GPT2))
    (tmp_path / "loop.py").write_text(TUTORIAL)
    flags = "hf:gpt2 --gpu l4 --batch 4 --seq 1024 --margin 20 --out out"
    command = [sys.executable, "-m", "inspector", "fit", *flags.split()]
    variables = script_oracle.environment("l4")
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bfloat16 weights, batch 4, length 1,024, adamw, the model's own loss" in done.stdout
    assert done.stdout.index("recommended") < done.stdout.index("largest")
    answer = inspector.load(tmp_path / "out" / "fit.json")

    def needed(batch):
        truth = script_oracle.measure(tmp_path / "loop.py", batch, gpu="l4", cwd=tmp_path)
        return truth.reserved_bytes + CATALOGUE["l4"].context_bytes

    assert answer.needed_bytes == pytest.approx(needed(4), rel=0.002)
    assert (
        needed(answer.recommended) <= 0.8 * answer.capacity_bytes < needed(answer.recommended + 1)
    )


@pytest.mark.cuda
@pytest.mark.emulated
def test_logits_get_a_cross_entropy_and_an_absurd_batch_is_never_built(fit):
    answer = fit("models.py:logits", "--batch", 10**6)
    assert (answer["status"], answer["fits"], answer["needed_bytes"]) == (1, False, None)
    assert (answer["job"]["batch"], answer["job"]["loss"]) == (10**6, "cross_entropy")
    # Backward has the logits, their log-probabilities, and a gradient for each.
    most = answer["capacity_bytes"] / (4 * 1024 * 50257 * 4)
    assert 0.6 * most < answer["recommended"] < answer["largest"] < most


@pytest.mark.cuda
@pytest.mark.parametrize("runs", ["drawn > 0.5", "drawn < 0.5"])
def test_layer_drop_is_sized_for_the_step_that_drops_nothing(fit, runs):
    answer = fit("models.py:dropping", "--set", f"runs={runs}")
    kept = 24 * 2**14 * 256 * 4  # each layer's result
    assert kept < answer["at_peak"]["activation"] + 2**20 < 1.2 * kept
    assert "forced_draws" in codes(answer)


@pytest.mark.cuda
def test_a_draw_that_decides_nothing_gets_no_notice(fit):
    assert "forced_draws" not in codes(fit("models.py:dropping"))


@pytest.mark.cuda
@pytest.mark.emulated
def test_it_cannot_tell_where_a_made_up_value_is_a_size(fit):
    answer = fit("models.py:selecting", "--out", "out")
    assert (answer["status"], answer["fits"], answer["largest"]) == (3, None, None)
    stored = inspector.load("out/fit.json")
    assert stored.fits is None and stored.summary().startswith("CANNOT TELL")
    assert "models.py:" in stored.summary().splitlines()[1]


@pytest.mark.cuda
def test_a_model_that_cannot_train_with_its_cache(fit, tmp_path, monkeypatch):
    """This hybrid is cut down to a layer without attention, which its cache cannot do without."""
    config = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    config |= {"num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 64, "mlp_only_layers": [0]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("inspector.studies.fit.answering.Fitting.find_largest", lambda *_: None)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    answer = fit(f"hf:{tmp_path}", "--seq", 8)
    assert answer["fits"] and "cache_switched_off" in codes(answer)
