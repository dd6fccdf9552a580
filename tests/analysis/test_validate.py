"""Published formulas, users' own, and the comparison."""

import csv
import functools

import pandas as pd
import pytest
import torch
import torchinfo
from torch import nn

import inspector
from tests.support import published_models
from tests.support.models import MODELS
from tests.support.paths import DATA

B, S = 2, 32


@functools.cache
def profile_of(name, attention="sdpa"):
    model, args, kwargs = MODELS[name](B, S)
    if attention != "sdpa":
        model.set_attn_implementation(attention)
    return inspector.inspect(model, args, kwargs, timing=False)


def estimate(profile, estimator, **options):
    return inspector.validate(profile, estimator, **options).points["estimate_bytes"].item()


@pytest.mark.parametrize(
    ("name", "attention", "expected"),
    [
        ("gpt2", "sdpa", (4, 4, 1024, 8192, True)),
        ("gpt2", "eager", (4, 4, 1024, 8192, False)),
        ("bert", "eager", (4, 4, 1024, 8192, False)),
        ("llama", "sdpa", (4, 2, 688, 8192, True)),
        ("encoder", "sdpa", (2, 4, 1024, 0, True)),
    ],
)
def test_dimensions_are_read_from_the_graph(name, attention, expected):
    seen = {}
    inspector.validate(profile_of(name, attention), lambda **all: seen.update(all) or 0)
    names = "layers kv_heads intermediate vocab fused_attention".split()
    common = {"batch": B, "seq": S, "hidden": 256, "heads": 4, "element_bytes": 4}
    assert seen == common | dict(zip(names, expected, strict=True))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_published_formulas_as_their_sources_write_them(attention):
    h, a, f, v, e, layers = 256, 4, 688, 8192, 4, 4
    sb, sbh = S * B, S * B * h
    core = e * (2 * sbh + 4 * a * sb) if attention == "sdpa" else 2 * e * a * S * sb
    expected = {
        "korthikanti": layers * sbh * (34 + 5 * a * S / h),
        "cookbook": layers * sbh * ((16 * e + 2) + (2 * e + 1) * a * S / h),
        "megatron": 1.05 * (layers * sbh * (10 + 24) + 8 * sb + sbh + 2 * sb * (v + h)),
        "megatron-selective": layers * sbh * (18 + 4 * f / h) + 8 * sb + sbh + 4 * sb * (h + v),
        "llm-analysis": layers * ((5 * e + 1) * sbh + core + e * sb * (h + 2 * f) + 8 * sbh),
    }
    points = inspector.validate(profile_of("llama", attention), list(expected)).points
    assert points["estimate_bytes"].tolist() == [round(size) for size in expected.values()]


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet", "encoder", "lstm"])
def test_torchinfo_says_the_same_itself(name):
    model, args, kwargs = MODELS[name](B) if name == "resnet" else MODELS[name](B, S)
    theirs = torchinfo.summary(model, input_data=args or kwargs, verbose=0, mode="train")
    ours = estimate(inspector.inspect(model, args, kwargs, timing=False), "torchinfo")
    assert ours == theirs.total_output_bytes


def test_korthikantis_block_holds_what_the_paper_says_in_each_part():
    result = inspector.validate(inspector.inspect(*published_models.korthikanti()), "korthikanti")
    sbh, scores = 2 * 64 * 128, 4 * 64 * 64 * 2
    paper = {"attention": 11 * sbh + 5 * scores, "mlp": 19 * sbh, "norms": 4 * sbh}
    measured = result.parts.set_index("name")["measured_bytes"].to_dict()
    # Beyond it are only the norms' statistics and the scale.
    assert {part: measured[part] - paper[part] for part in paper} == {
        "attention": 8,
        "mlp": 0,
        "norms": 4 * 2 * 64 * 2,
    }
    assert not result.failures(1) and result.failures(0.1)


@pytest.mark.parametrize(("activation", "factor"), [("ReLU", 10), ("GELU", 18)])
def test_goons_mlp(activation, factor):
    profile = inspector.inspect(*published_models.goon(activation), timing=False)
    assert profile.held_bytes - 2 == estimate(profile, "operators") == factor * 2 * 64 * 128


def test_the_parts_show_that_gpt2s_gelu_is_what_the_cookbook_misses():
    parts = inspector.validate(profile_of("gpt2"), "cookbook").parts.set_index("name")
    # Three more tensors of width 4h, and a mask of 4 bytes for 1; and three scalars.
    assert parts["error_bytes"]["mlp"] == -4 * ((3 * 4 * 4 + 3) * S * B * 256 + 3 * 8)


def test_a_function_gets_what_it_names():
    def mine(batch, hidden, factor, profile, unused=3):
        return batch * hidden * factor * unused + len(profile.modules) * 0.0

    assert estimate(profile_of("gpt2"), mine, values={"factor": 5}) == B * 256 * 5 * 3
    with pytest.raises(inspector.InspectorError, match="Did you mean 'unused'"):
        estimate(profile_of("gpt2"), mine, values={"factor": 5, "unusd": 1})


@pytest.mark.parametrize(
    ("answer", "measured"),
    [
        ({"silu": 1}, {"silu": 4 * 688}),
        ({"*.layers.*.mlp": 1, "*.*.*.mlp.act_fn": 1}, {"*.layers.*.mlp": 4 * (256 + 3 * 688)}),
    ],
)
def test_a_function_may_answer_by_operator_or_by_module(answer, measured):
    parts = inspector.validate(profile_of("llama"), lambda: answer).parts.set_index("name")
    for name, floats in measured.items():
        assert parts["measured_bytes"][name] == floats * S * B * 4
    assert parts["estimate_bytes"].isna().tolist() == [False] * len(answer) + [True]


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        ("kortikanti", "Did you mean 'korthikanti'"),
        ([], "No estimator"),
        ("megatron", "No transformer blocks"),
        (lambda hidden: 1, "'hidden' has no value"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda layers=0: {}, "returned {}"),
        (lambda: None, "returned None"),
        (lambda: float("nan"), "returned nan"),
        (lambda: {"tan": 1}, "Did you mean 'tanh'"),
    ],
)
def test_an_estimator_that_cannot_work(estimator, message):
    profile = inspector.inspect(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4))
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.validate(profile, estimator)


def test_blocks_that_differ_get_no_published_estimate():
    blocks = (nn.TransformerEncoderLayer(16, 2, width) for width in (32, 64))
    result = inspector.validate(inspector.inspect(nn.Sequential(*blocks), torch.ones(5, 2, 16)))
    row = result.points.set_index("estimator").loc["cookbook"]
    assert "differ in intermediate" in row["problem"] and row.isna()["estimate_bytes"]
    assert "NO ESTIMATE" in str(result) and "no estimate for 1" in result.failures(1e9)[0]


def test_old_files_and_other_files():
    assert estimate(DATA / "profile-v1.json", lambda: 68) == 68
    with pytest.raises(inspector.InspectorError, match=r"format 1.*Measure the model again"):
        inspector.validate(DATA / "profile-v1.json")
    with pytest.raises(inspector.InspectorError, match="not a Run"):
        inspector.validate(DATA / "run-v1.json")


def test_a_sweep_from_the_command_line(run, tmp_path):
    grid = 'targets = "mine.py:build"\n[grid]\nbatch = [2, 4]\nact = ["Tanh", "Nonesuch"]'
    (tmp_path / "grid.toml").write_text(grid)
    (tmp_path / "guess.py").write_text("def half(batch, seq): return batch * seq * 16 * 2 + 2")
    assert run("grid.toml", "--out", "grid.csv", "--no-timing", command="sweep")[0] == 0
    validate = functools.partial(run, "grid.csv", command="validate")
    mine = "--estimator", "guess.py:half", "--set", "seq=3"

    status, out, err = validate(*mine, "--estimator", "operators", "--tolerance=5%", "--out=out")
    assert status == 1 and "half is off by up to 50%" in err and "operators" not in err
    assert "status error are left out: 2" in out
    with (tmp_path / "out" / "points.csv").open() as file:
        rows = [(r["batch"], r["estimate_bytes"], r["held_bytes"]) for r in csv.DictReader(file)]
    assert sorted(rows) == [
        ("2", "194", "388"),
        ("2", "384", "388"),
        ("4", "386", "772"),
        ("4", "768", "772"),
    ]
    assert "with its sign" in validate("--tolerance", "0.05")[2]

    (tmp_path / "grid.profiles").rename(tmp_path / "elsewhere")
    assert validate(*mine, "--tolerance", "50%")[0] == 0
    assert ".profiles folder" in validate("--estimator", "operators")[2]


def test_rows_of_tracked_steps_are_named_as_left_out(tmp_path):
    rows = pd.read_csv(DATA / "sweep-v1.csv", dtype=str, keep_default_na=False)
    rows.loc[1, ["status", "error", "peak_bytes"]] = "ok", "", "2048"
    rows.to_csv(tmp_path / "sweep.csv", index=False)
    validation = inspector.validate(tmp_path / "sweep.csv", lambda: 132)
    assert validation.points["error_bytes"].tolist() == [0]
    assert "have no held_bytes, and are left out: 1." in str(validation)
