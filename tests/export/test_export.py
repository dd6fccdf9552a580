"""The exports, against arithmetic, the oracle, and solvers that read them."""

import ast
import functools
import itertools
import json
import math
import re
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._functorch._activation_checkpointing import knapsack as solvers

import inspector
from inspector import export
from tests.support import oracle, random_graphs, rotor
from tests.support.models import Lambda

WIDTH, ROWS, LAYERS = 32, 256, 3
N = ROWS * WIDTH * 4  # one activation
WEIGHTS = (WIDTH + 1) * WIDTH * 4  # one layer's


def linear():
    return nn.Linear(WIDTH, WIDTH)


def summed(*layers):
    model = Lambda(lambda m, x: m.layers(x).sum(), layers=nn.Sequential(*layers))
    return model, (torch.randn(ROWS, WIDTH),), {}


def mlp():
    """The layer's output is saved by GELU; GELU's by nothing; dropout saves its mask."""
    return summed(linear(), nn.GELU(), nn.Dropout(0.5), linear(), nn.ReLU(inplace=True))


def language_model(kind, **fields):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
    config = kind.config_class(vocab_size=64, use_cache=False, **sizes, **fields)
    tokens = torch.randint(64, (4, 32))
    mask = torch.ones_like(tokens).tril(24)
    return kind(config).train(), (), {"input_ids": tokens, "labels": tokens, "attention_mask": mask}


def gpt2():
    return language_model(transformers.GPT2LMHeadModel, bos_token_id=0, eos_token_id=0)


def llama():
    return language_model(transformers.LlamaForCausalLM, intermediate_size=64)


def frozen_llama():
    model, args, kwargs = llama()
    model.requires_grad_(False).model.layers[-1].requires_grad_(True)
    return model, args, kwargs


def resnet():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[LAYERS], hidden_sizes=[8], embedding_size=8
    )
    inputs = {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.randint(2, (4,))}
    return transformers.ResNetForImageClassification(config).train(), (), inputs


def heavy_weights():
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(128, 128), nn.Tanh())))
    return Lambda(lambda m, x: m.net(x).sum(), net=model), (torch.randn(4, 128),), {}


@functools.cache
def measured(factory):
    torch.manual_seed(0)
    return inspector.inspect(*factory()), oracle.step(*factory())


def profile_of(body, **attributes):
    return inspector.inspect(Lambda(body, **attributes), torch.randn(ROWS, WIDTH))


def last_ops(profile):
    return [profile.nodes["op"][stop - 1] for stop in export.stages(profile)["stop"]]


REAL = [gpt2, llama, frozen_llama, resnet]


def test_the_chain_of_a_small_model():
    profile, truth = measured(mlp)
    chain = export.rotor(profile)
    assert list(chain) == ["fw", "bw", "cw", "cbw", "fwd_tmp", "bwd_tmp"]
    assert [len(values) for values in chain.values()] == [5, 6, 6, 6, 5, 6]
    assert last_ops(profile) == ["linear", "gelu", "dropout", "relu", "sum"]
    assert chain["cw"] == [0, N, N, N, N, 4]
    assert chain["cbw"] == [0, N, N, 2 * N, N, 4]
    assert sum(chain["cbw"]) == truth.held_bytes + N
    assert sum(chain["fw"]) == pytest.approx(profile.nodes["time_fwd_ms"].sum())
    assert sum(chain["bw"]) == pytest.approx(profile.nodes["time_bwd_ms"].sum())
    assert list(export.stages(profile)["gradient_bytes"]) == [WEIGHTS, 0, 0, WEIGHTS, 0]


def unsaved_outputs(profile):
    """A stage keeps what it holds, and at most its output besides."""
    stages = export.stages(profile)
    extra = stages["kept_bytes"] - stages["held_bytes"]
    assert ((extra == 0) | (extra == stages["output_bytes"])).all()
    return extra.sum()


@pytest.mark.parametrize("factory", REAL)
def test_every_block_ends_a_stage(factory):
    profile, _ = measured(factory)
    stages = export.stages(profile)
    blocks = profile.nodes["module"].str.extract(r"\.(?:h|layers)\.(\d)")[0].dropna()
    ends = {max(rows) + 1 for rows in blocks.groupby(blocks).groups.values()}
    assert len(ends) == LAYERS and ends <= set(stages["stop"])
    inside = stages[stages["start"].isin(blocks.index)]
    assert len(inside) <= 2 * LAYERS and inside["output_bytes"].nunique() == 1


def test_what_gpt2_keeps_beyond_held_bytes():
    profile, truth = measured(gpt2)
    hidden, logits = 4 * 32 * WIDTH * 4, 4 * 32 * 64 * 4
    # Nothing saves the token embeddings, their sum with the positions, or the logits.
    assert sum(export.rotor(profile)["cbw"]) == truth.held_bytes + 2 * hidden + logits


@pytest.mark.parametrize("factory", [mlp, heavy_weights, *REAL])
def test_keeping_everything_peaks_near_the_real_step(factory):
    profile, truth = measured(factory)
    chain = export.rotor(profile)
    unsaved = unsaved_outputs(profile)
    assert sum(chain["cbw"]) == truth.held_bytes + unsaved
    peak, _ = rotor.replay(chain, rotor.keep_everything(chain))
    most = {
        heavy_weights: 0,
        # Rotor gives every gradient its full size, also the one that `sum` only broadcasts.
        mlp: unsaved + N,
        # A stage has one `fwd_tmp`, which also covers recomputing it. For the last MLP, that
        # raises the peak by just under six hidden states.
        gpt2: unsaved + 6 * (4 * 32 * WIDTH * 4),
    }
    assert 0 <= peak - truth.peak_bytes <= most.get(factory, unsaved)


@pytest.mark.parametrize("factory", [gpt2, llama, resnet])
def test_schedules_respect_their_budgets(factory):
    chain = export.rotor(measured(factory)[0])
    full, plain = rotor.replay(chain, rotor.keep_everything(chain))
    times = []
    for share in (1.1, 0.9, 0.8, 0.7):
        time, schedule = rotor.solve(chain, int(share * full))
        peak, replayed = rotor.replay(chain, schedule)
        assert peak <= share * full and replayed == pytest.approx(time)
        times.append(round(time, 9))
    assert times == sorted(times) and times[0] == pytest.approx(plain) and times[1] > times[0]
    assert rotor.solve(chain, max(chain["cbw"])) == (math.inf, None)


def test_no_schedule_hides_the_gradients_of_the_weights():
    chain = export.rotor(measured(heavy_weights)[0])
    layer = 129 * 128 * 4
    assert rotor.solve(chain, 4 * layer)[1] is None
    assert chain["fwd_tmp"][0] >= 3 * layer


def test_a_stage_that_saves_nothing_still_has_its_working_set():
    def body(m, x):
        h = m.a(x)
        return (h.tanh() * h.sigmoid()).sum()

    chain = export.rotor(profile_of(body, a=linear()))
    assert chain["cw"][2] + chain["fwd_tmp"][1] == 3 * N


def test_a_skip_connection_prevents_cuts_and_a_view_makes_none():
    def body(m, x):
        h = m.a(x).view(2, -1, WIDTH).transpose(0, 1)
        return (m.b(h.tanh()).tanh() + h).flatten().sum()

    assert last_ops(profile_of(body, a=linear(), b=linear())) == ["linear", "add", "sum"]


class Masked(nn.Linear):
    def forward(self, x, mask):
        return x + super().forward(x) * mask


def test_a_mask_and_a_target_that_come_from_weights_do_not_prevent_cuts():
    def body(m, x):
        with torch.no_grad():
            target = m.teacher(x)
        h = m.stem(x)
        mask = h.new_ones(WIDTH)
        for block in m.blocks:
            h = block(h, mask)
        return nn.functional.mse_loss(h, target)

    blocks = nn.ModuleList(Masked(WIDTH, WIDTH) for _ in range(LAYERS))
    profile = profile_of(body, teacher=linear(), stem=linear(), blocks=blocks)
    assert last_ops(profile).count("add") == LAYERS


def test_a_cached_cast_does_not_prevent_cuts():
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.a(m.a(m.a(x))).sum()

    assert export.rotor(profile_of(body, a=linear()))["cw"] == [0, N // 2, N // 2, N // 2, 2]


def test_the_text_form_of_the_chain():
    profile, _ = measured(mlp)
    rows = ast.literal_eval(export.rotor_text(profile))
    assert rows[-1] == (None, 0, 4, 4, None, 0)
    assert [row[3] for row in rows] == [0, N, N, 2 * N, N, 4]


def test_the_graph_of_a_small_model():
    graph = json.loads(json.dumps(export.graph(measured(mlp)[0])))
    steps, data = graph["compute"], graph["data"]
    assert (graph["format"], graph["version"]) == ("inspector-graph", 1)
    assert graph["parameter_bytes"] == 2 * WEIGHTS
    assert [s["phase"] for s in steps] == ["forward"] * 6 + ["loss"] + ["backward"] * 6
    assert [s["deps"] for s in steps[:7]] == [[], [0], [1], [2], [3], [4], [5]]
    # Backward: sum needs nothing, ReLU its output, the layer its input, dropout its mask.
    assert [s["deps"] for s in steps[7:]] == [[6], [4, 7], [2, 8], [2, 9], [0, 10], [11]]
    _, gelu, dropout, layer, relu, *_ = steps
    assert gelu["used_by_backward"] == gelu["inputs"] and dropout["used_by_backward"] == []
    assert [(d["maker"], d["bytes"]) for d in data if d["kind"] == "phantom"] == [(2, N)]
    assert [data[n]["kind"] for n in dropout["phantoms"]] == ["phantom"]
    assert [data[n]["replaces"] for n in relu["outputs"]] == layer["outputs"]
    assert [s["output_bytes"] for s in steps[7:]] == [N, N, N + WEIGHTS, N, N, WEIGHTS]


def test_a_reader_depends_on_views_and_on_writes_through_other_views():
    def body(m, x):
        mask = torch.ones(WIDTH, ROWS)
        turned = mask.t()
        mask[0].zero_()
        return (m.a(x) * turned).sum()

    steps = export.graph(profile_of(body, a=linear()))["compute"]
    product = next(step for step in steps if step["op"] == "mul")
    assert [steps[dep]["op"] for dep in product["deps"]] == ["t", "zero_", "linear"]


def check_graph(profile, model, truth):
    graph = export.graph(profile)
    steps, data = graph["compute"], graph["data"]
    for step in steps:
        assert all(dep < step["id"] for dep in step["deps"])
        assert {data[n]["maker"] for n in step["inputs"]} - {None} <= set(step["deps"])
        assert step["deps"] or step["phase"] == "forward"
    assert sum(d["bytes"] for d in data if d["held"]) == truth.held_bytes
    results = {d["name"]: d["bytes"] for d in data if d["kind"] == "leaf_gradient"}
    assert results == {n: p.nbytes for n, p in model.named_parameters() if p.grad is not None}


LINE = re.compile(
    r"node (\d+) deps((?: \d+)*) (?:cpu [1-9]\d* mem (\d+) overhead \d+|pointer|effectful)"
    r"( target)?( loss)?"
)


def check_twremat(profile, model):
    header, *lines = export.twremat(profile).splitlines()
    assert header == "p remat2"
    seen, losses, targets = set(), 0, 0
    for line in lines:
        number, deps, size, target, loss = LINE.fullmatch(line).groups()
        assert number not in seen and set(deps.split()) <= seen
        seen.add(number)
        losses += bool(loss)
        targets += int(size or 0) if target else 0
    assert losses == 1
    assert targets == sum(p.nbytes for p in model.parameters() if p.grad is not None)


def stepped(model, args, kwargs):
    oracle.loss_of(model(*args, **kwargs)).backward()
    return model


@pytest.mark.parametrize("factory", REAL)
def test_the_graphs_of_real_models(factory):
    (profile, truth), model = measured(factory), stepped(*factory())
    check_graph(profile, model, truth)
    check_twremat(profile, model)


def test_twremat_marks_views_and_effects_and_takes_a_budget():
    text = export.twremat(measured(resnet)[0], "2MiB")
    assert text.splitlines()[1] == f"memlimit {2 * 2**20}"
    assert " effectful target\n" in text  # BatchNorm counts its batches
    assert " pointer\n" in text


def test_the_items_of_a_small_model():
    profile, _ = measured(mlp)
    items, time = export.knapsack(profile), list(profile.nodes["time_fwd_ms"])
    assert items["bytes"] == [N] * 4 and items["memory"] == [0.25] * 4
    dropout = time[1] + time[2]  # nothing saves GELU's output
    assert items["runtime"] == pytest.approx([time[0], dropout, dropout, time[3] + time[4]])


@pytest.mark.parametrize("solver", ["greedy_knapsack", "dp_knapsack", "ilp_knapsack"])
def test_torchs_solvers_accept_the_items(solver):
    solve = getattr(solvers, solver)
    items = export.knapsack(measured(mlp)[0])
    best = max(map(sum, itertools.combinations(items["runtime"], 2)))
    assert solve(items["memory"], items["runtime"], 0.5)[0] == pytest.approx(best, rel=1e-3)

    profile, truth = measured(gpt2)
    items = export.knapsack(profile)
    assert sum(items["bytes"]) == truth.held_bytes - 4  # the loss is not saved
    _, kept, dropped = solve(items["memory"], items["runtime"], 0.5)
    assert kept and dropped
    # One solver rounds each share to four decimals, and one has HiGHS's feasibility tolerance.
    over = {"dp_knapsack": len(kept) * 0.5e-4, "ilp_knapsack": 1e-6}.get(solver, 0)
    assert sum(items["bytes"][i] for i in kept) <= (0.5 + over) * (truth.held_bytes - 4)


@settings(max_examples=15)
@given(
    st.lists(random_graphs.instructions, min_size=1, max_size=8),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.floats(0.6, 1.2),
)
def test_random_models(program, frozen, share):
    build = functools.partial(random_graphs.build, program, frozen, "sum")
    assume(random_graphs.trains(*build()))
    profile, truth = inspector.inspect(*build()), oracle.step(*build())
    assume(not any("may never free" in notice for notice in profile.notices))
    model = stepped(*build())
    check_graph(profile, model, truth)
    check_twremat(profile, model)
    assert sum(export.knapsack(profile)["bytes"]) <= truth.held_bytes

    chain = export.rotor(profile)
    assert all(value >= 0 for values in chain.values() for value in values)
    assert sum(chain["cbw"]) == truth.held_bytes + unsaved_outputs(profile)
    full, _ = rotor.replay(chain, rotor.keep_everything(chain))
    assert full >= truth.peak_bytes
    if schedule := rotor.solve(chain, share * full)[1]:
        assert rotor.replay(chain, schedule)[0] <= share * full


@pytest.fixture
def path(tmp_path):
    measured(mlp)[0].save(tmp_path / "profile.json")
    return tmp_path / "profile.json"


def test_a_saved_profile_exports_without_torch(path):
    code = (
        "import sys, inspector\n"
        "for name in set(inspector.export.__all__) - {'snapshot'}:\n"
        "    getattr(inspector.export, name)(sys.argv[1])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)


@pytest.mark.parametrize("form", ["rotor", "rotor-text", "graph", "twremat", "knapsack"])
def test_the_command_prints_or_writes(run, path, form):
    status, printed, _ = run(str(path), "--format", form, command="export")
    expected = getattr(export, form.replace("-", "_"))(measured(mlp)[0])
    assert status == 0
    assert printed == (expected if isinstance(expected, str) else json.dumps(expected) + "\n")
    status, out, _ = run(str(path), "--format", form, "--out", "new/file", command="export")
    assert status == 0 and (path.parent / "new/file").read_text() == printed
    assert ("Stages: 5" in out) == form.startswith("rotor")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--format rotr", "Did you mean 'rotor'?"),
        ("--format graph --out empty/../profile.json", "would overwrite the profile"),
        ("--format graph --out empty", "it is a folder"),
        ("--format rotor --budget 1GiB", "only twremat"),
        ("--format twremat --budget 1X", "Cannot read the size"),
    ],
)
def test_the_command_refuses(run, path, arguments, message):
    before = path.read_bytes()
    status, out, error = run(str(path), *arguments.split(), command="export")
    assert (status, out) == (1, "") and message in error and path.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: [n.update(time_fwd_ms=None) for n in d["nodes"]], "has no times"),
        (lambda d: d["nodes"][1].update(time_bwd_ms=None), "no time_bwd_ms for gelu_1"),
        (lambda d: d.update(unmeasured=["gelu_1: it failed."]), "Not measured: gelu_1"),
        (lambda d: d.update(version=1), "format 1"),
    ],
)
def test_missing_figures_are_never_exported(path, change, message):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    for name in set(export.__all__) - {"snapshot"}:  # which takes a run
        with pytest.raises(inspector.InspectorError, match=message):
            getattr(export, name)(path)


def test_the_help_names_every_format(run):
    shown = run("--help", command="export")[1]
    assert all(name in shown for name in export.FORMATS)
