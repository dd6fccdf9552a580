"""What compiled code keeps, by module and line. Expected lines are marked in the models here."""

import collections
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import inspector
from inspector.results.result import document_of
from inspector.sandbox import real_path
from tests.support import gpu_oracle, oracle, state
from tests.support.models import Lambda
from tests.support.paths import ROOT
from tests.support.steps import activations

ROWS, WIDTH, INNER = 64, 32, 96
NARROW, WIDE = 4 * ROWS * WIDTH, 4 * ROWS * INNER
sees_eager_calls = pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="needs torch 2.14"
)
inductor = pytest.param("inductor", marks=pytest.mark.slow)


class Block(nn.Module):
    def __init__(self, between=lambda: None):
        super().__init__()
        self.up = nn.Linear(WIDTH, INNER)
        self.act = nn.GELU()
        self.down = nn.Linear(INNER, WIDTH)
        self.between = between

    def forward(self, x):
        x = self.up(x)  # line: up
        x = self.act(x)  # line: act
        self.between()
        return self.down(x)  # line: down


class Stack(nn.Module):
    def __init__(self, call=lambda block, x: block(x), **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for _ in range(3))
        self.call = call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x.sum()


def line(mark):
    lines = Path(__file__).read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"# line: {mark}"))
    return f"{real_path(__file__)}:{number}"


def expected(prefix="", blocks=range(3), rows=ROWS):
    """GELU and the next Linear each keep their input. Nothing keeps the last block's result."""
    made = {"up": ("linear", INNER), "act": ("gelu", INNER), "down": ("linear", WIDTH)}
    return collections.Counter(
        (f"{prefix}blocks.{number}.{name}", op, line(name), 4 * rows * width)
        for number in blocks
        for name, (op, width) in made.items()
        if (number, name) != (2, "down")
    )


def listed(profile):
    table = activations(profile)[["module", "op", "source", "bytes"]]
    return collections.Counter(table.itertuples(index=False, name=None))


def codes(profile):
    return {each["code"] for each in document_of(profile).get("notice_codes", ())}


def inspected(model, rows=ROWS):
    """It is checked against the allocator, in a plain step afterwards."""
    x = torch.randn(rows, WIDTH)
    profile = inspector.inspect(model, x, timing=False)
    assert (profile.held_bytes, profile.peak_bytes) == oracle.step(model, (x,))
    assert not profile.unmeasured
    return profile


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    "backend", ["aot_eager", inductor, pytest.param("eager", marks=sees_eager_calls)]
)
def test_each_tensor_has_its_module_op_and_line(backend, tmp_path):
    profile = inspected(torch.compile(Stack(), backend=backend))
    assert listed(profile) == expected("_orig_mod.")
    assert list(profile.nodes["op"]) == ["compiled"]
    assert not profile.notices
    held = profile.modules.set_index("module")["mem_held"]
    assert held["_orig_mod.blocks.0"] == 2 * WIDE + NARROW
    assert held["_orig_mod.blocks.2.down"] == 0
    assert "blocks.*.act" in str(profile)
    profile.save(tmp_path / "profile.json")
    assert str(inspector.load(tmp_path / "profile.json")) == str(profile)


@pytest.mark.slow
def test_a_model_that_has_trained_and_one_from_the_cache():
    """Inductor wipes the modules from a graph that it stores."""
    counts = torch._dynamo.utils.counters["aot_autograd"]
    for _ in range(2):
        torch.compiler.reset()
        hits, model = counts["autograd_cache_hit"], Stack()
        model.compile()
        model(torch.randn(ROWS, WIDTH)).backward()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert listed(inspected(model)) == expected()
    assert counts["autograd_cache_hit"] > hits


@pytest.mark.slow
def test_the_cache_of_another_process_does_not_give_its_lines(tmp_path):
    script = """
import torch, inspector
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(64, 64)
    def forward(self, x):
        return self.first(x).sin().sum()
saved = inspector.inspect(torch.compile(Model()), torch.ones(64, 64), timing=False).saved
print(*saved.query("kind == 'activation'")[["module", "source"]].values[0])
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""
    for name, padding in (("first.py", 0), ("second.py", 5)):
        (path := tmp_path / name).write_text("\n" * padding + script)
        command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(path)!r})"]
        words = subprocess.check_output(command, cwd=ROOT, text=True).split()
        assert words[:2] == ["_orig_mod.first", f"{path}:{8 + padding}"]
    assert words[2] == "1"


@pytest.mark.parametrize("backend", ["aot_eager", inductor])
def test_dynamic_shapes(backend):
    model = Stack()
    model.compile(backend=backend, dynamic=True)
    for rows in (ROWS, 40):
        assert listed(inspected(model, rows)) == expected(rows=rows)


@pytest.mark.parametrize("backend", ["aot_eager", inductor])
def test_blocks_that_share_a_graph_keep_their_own_names(backend):
    model = Stack()
    for block in model.blocks:
        block.compile(backend=backend)
    assert listed(inspected(model)) == expected()


@pytest.mark.slow
@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_around_the_graphs(is_inside):
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.stack(x)

    model = Lambda(body, stack=Stack(between=torch._dynamo.graph_break))
    (model if is_inside else model.stack).compile()
    saved = activations(inspector.inspect(model, torch.randn(ROWS, WIDTH), timing=False))
    assert "compiled" not in set(saved["op"])
    gelus = saved.query("op == 'gelu'")[["module", "source", "bytes"]].values.tolist()
    assert sorted(gelus) == [[f"stack.blocks.{n}.act", line("act"), WIDE // 2] for n in range(3)]


def test_a_second_model_that_runs_the_graph_of_the_first():
    first, second = (torch.compile(Stack(), backend="aot_eager") for _ in range(2))
    first(torch.randn(ROWS, WIDTH))
    with torch.compiler.set_stance("fail_on_recompile"):
        profile = inspected(Lambda(lambda m, x: m.inner(x), inner=second))
    assert listed(profile) == expected("inner._orig_mod.")


@pytest.mark.filterwarnings("ignore:invoke_subgraph")
def test_a_nested_region_gives_its_tensors_to_the_module_that_calls_it():
    class Shared(Block):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return super().forward(x)

    def by_block(rows):
        return sorted((module.split(".")[1], *rest) for module, *rest in rows.elements())

    model = Stack()
    model.blocks = nn.ModuleList(Shared() for _ in range(3))
    model.compile(backend="aot_eager")
    assert by_block(listed(inspected(model))) == by_block(expected())


def test_graph_breaks():
    """One in a loop makes the compiler give up the loop, and take each block alone."""
    model = Stack(between=torch._dynamo.graph_break)
    model.compile(backend="aot_eager")
    profile = inspected(model)
    assert listed(profile) == expected()
    assert not profile.notices


@sees_eager_calls
def test_code_that_is_left_out_of_the_graphs():
    model = Stack()
    model.blocks[1].forward = torch.compiler.disable(model.blocks[1].forward)
    model.compile(backend="aot_eager")
    # Autograd knows a Linear by its kernel.
    names = {(m, op.replace("addmm", "linear"), *rest) for m, op, *rest in listed(inspected(model))}
    assert names == set(expected())


@pytest.mark.parametrize("backend", ["aot_eager", inductor])
def test_a_checkpoint_inside_keeps_only_its_input(backend):
    def call(block, x):
        return block(x) if block is model.blocks[2] else checkpoint(block, x, use_reentrant=False)

    model = Stack(call)
    model.compile(backend=backend)
    # The compiler may also recompute the second block's result.
    inputs = collections.Counter(
        (f"blocks.{n}.down", "linear", line("down"), NARROW) for n in (0, 1)
    )
    assert expected(blocks=[2]) < listed(inspected(model)) <= expected(blocks=[2]) + inputs


@sees_eager_calls
def test_the_input_of_a_checkpoint_that_is_left_out_of_the_graphs():
    @torch.compiler.disable
    def body(m, x):
        hidden = m.first(x)  # line: checkpointed
        return checkpoint(m.block, hidden, use_reentrant=False, preserve_rng_state=False).sum()

    model = Lambda(body, first=nn.Linear(WIDTH, WIDTH), block=Block())
    model.compile(backend="aot_eager")
    assert listed(inspected(model)) == {("first", "addmm", line("checkpointed"), NARROW): 1}


def test_a_view_belongs_to_the_call_that_made_its_memory():
    def body(m, x):
        hidden = m.first(x).add(1)  # line: add
        return m.second(hidden.view(4, -1, WIDTH).split(8, 2)[1].transpose(0, 1)[0]).sum()

    model = Lambda(body, first=nn.Linear(WIDTH, WIDTH), second=nn.Linear(8, 8))
    model.compile(backend="aot_eager")
    assert listed(inspected(model)) == {("", "add", line("add"), NARROW): 1}


def test_children_whose_names_are_no_identifiers():
    heads = nn.ModuleDict({"in": nn.Linear(WIDTH, WIDTH), "a-b": nn.Linear(WIDTH, WIDTH)})
    model = Lambda(lambda m, x: (m.heads["in"](x) * m.heads["a-b"](x)).sum(), heads=heads)
    model.compile(backend="aot_eager")
    assert set(activations(inspected(model))["module"]) == {"heads.in", "heads.a-b"}


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, between):
        between()
        wide = x @ x.new_ones(WIDTH, INNER)
        ctx.save_for_backward(x, wide)
        return wide[:, :WIDTH] / 2

    @staticmethod
    def backward(ctx, gradient):
        x, other = ctx.saved_tensors
        return gradient * x * other[:, :WIDTH], None


@pytest.mark.parametrize("between", [lambda: None, torch._dynamo.graph_break])
def test_a_custom_function_has_its_name_whether_or_not_it_is_traced(between):
    def body(m, x):
        x = m.first(x)  # line: before the function
        return Halve.apply(x, between).sum()  # line: function

    model = Lambda(body, first=nn.Linear(WIDTH, WIDTH))
    model.compile(backend="aot_eager")
    assert listed(inspected(model)) == {
        ("first", "linear", line("before the function"), NARROW): 1,
        ("", "Halve", line("function"), WIDE): 1,
    }


def test_a_backend_that_hides_its_graph_gives_no_origins():
    from torch._dynamo.backends.common import aot_autograd

    class Opaque:
        def __init__(self, graph, inputs):
            self.graph, self._boxed_call = graph, True

        def __call__(self, arguments):
            return self.graph(*arguments)

    model = Stack()
    model.compile(backend=aot_autograd(fw_compiler=Opaque))
    profile = inspector.inspect(model, torch.randn(ROWS, WIDTH), timing=False)
    assert set(activations(profile)["op"]) == {"compiled"}
    assert profile.modules.set_index("module")["mem_held"].drop("").isna().all()
    assert codes(profile) == {"origins_unrecorded"}
    assert f"{(6 * WIDE + 2 * NARROW) / 1024:.1f} KiB" in profile.notices[0]


def test_what_is_made_without_gradients_between_graphs_has_no_origin():
    make_mask = torch.compiler.disable(lambda: torch.ones(ROWS, WIDTH))
    model = Lambda(lambda m, x: (make_mask() * m.first(x)).sum(), first=nn.Linear(WIDTH, WIDTH))
    model.compile(backend="aot_eager")
    profile = inspected(model)
    assert list(activations(profile)["op"]) == ["compiled"]
    assert codes(profile) == {"origins_outside_graphs"}


def test_the_compiler_sees_what_it_would_see_without_us():
    def graphs(run):
        def backend(graph, inputs):
            seen.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        seen, model = [], Stack(between=torch._dynamo.graph_break)
        torch.compiler.reset()
        run(torch.compile(model, backend=backend), torch.randn(ROWS, WIDTH))
        return seen

    plain = graphs(lambda model, x: model(x).backward())
    before = state.global_state(), torch.autograd.function.FunctionCtx.save_for_backward
    assert graphs(inspector.inspect) == plain
    assert (state.global_state(), torch.autograd.function.FunctionCtx.save_for_backward) == before


def test_what_the_compiler_leaves_behind_is_not_counted():
    def backend(graph, inputs):
        cycle = [*inputs]
        cycle.append(cycle)
        return graph

    body = torch.compile(lambda x: (x + 1).sum(), backend=backend)
    model = Lambda(lambda m, x: body(m.first(x)), first=nn.Linear(WIDTH, WIDTH))
    assert inspector.inspect(model, torch.randn(ROWS, WIDTH), timing=False).held_bytes == 4


def test_a_comparison_with_the_eager_model_matches_its_modules():
    x, eager = torch.randn(ROWS, WIDTH), Stack()
    saving = Stack(lambda block, x: checkpoint(block, x, use_reentrant=False))
    before, after = (
        inspector.inspect(model, x, timing=False)
        for model in (eager, torch.compile(saving, backend="aot_eager"))
    )
    for comparison, sign in (
        (inspector.compare(before, after), -1),
        (inspector.compare(after, before), 1),
    ):
        modules = comparison.modules.set_index("module")
        assert set(modules.index) == {name for name, _ in eager.named_modules()}
        changes = modules["own_change_bytes"]
        wanted = {f"blocks.{n}.{name}": sign * WIDE for n in range(3) for name in ("up", "act")}
        assert changes[changes != 0].to_dict() == wanted
        assert modules.loc["blocks.1", "change_bytes"] == sign * 2 * WIDE
        weights = comparison.at_peak.query("category == 'parameter'")
        assert len(weights) == 12
        assert not weights["change_bytes"].any()
    assert "_orig_mod.blocks" in set(inspector.compare(after, after).modules["module"])


@pytest.mark.slow
def test_the_flag(run):
    """Its model is a Sequential, of which `Module.compile` alone would compile nothing."""
    arguments = "mine.py:build", "--set", "act=GELU", "--batch", "64", "--no-timing"
    assert run(*arguments, "--compile", "--out", "out")[0] == 0
    profile = inspector.load("out/profile.json")
    assert list(profile.nodes["op"]) == ["compiled", "sum"]
    assert activations(profile)[["module", "op", "bytes"]].values.tolist() == [
        ["0", "linear", 4 * 64 * 3 * 16]
    ]


@pytest.mark.parametrize(
    ("command", "arguments", "words"),
    [
        ("run", ["--meta"], "needs real weights"),
        ("audit", [], "Leave --compile out"),
        ("plan", ["--budget", "1GiB"], "Leave --compile out"),
        ("scale", ["--batch", "8"], "Leave --compile out"),
    ],
)
def test_where_the_flag_is_refused(run, command, arguments, words):
    status, _, error = run("mine.py:build", "--compile", *arguments, command=command)
    assert status != 0
    assert words in " ".join(error.split())


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_on_a_gpu(mode):
    model, x = Stack().cuda(), torch.randn(ROWS, WIDTH, device="cuda")
    profile = inspector.inspect(torch.compile(model, mode=mode), x, timing=False)
    assert listed(profile) == expected("_orig_mod.")
    assert ("cuda_graphs_bypassed" in codes(profile)) == (mode == "reduce-overhead")
    plain = torch.compile(model), (x,), {}
    assert profile.held_bytes == gpu_oracle.step(*plain).held_bytes
    assert profile.peak_bytes == gpu_oracle.rounded_peak(*plain)


@pytest.mark.cuda
def test_what_the_pool_of_a_cuda_graph_holds():
    model, x = nn.Linear(WIDTH, WIDTH).cuda(), torch.randn(ROWS, WIDTH, device="cuda")
    gpu_oracle.cold_allocator()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = torch.cuda.memory_reserved()
        result = (torch.ones(2**22, device="cuda") * 2)[:1].expand(2**23).contiguous()
        reserved = torch.cuda.memory_reserved() - before
    notices = document_of(inspector.inspect(model, x, timing=False))["notice_codes"]
    (fields,) = (each["fields"] for each in notices if each["code"] == "graph_pools")
    assert fields == {"bytes": reserved, "allocated_bytes": result.nbytes}


def attention(function):
    def body(m, x):
        query = m.query(x)
        return function(query, query, query, score_mod=lambda s, b, h, i, j: s + (i - j)).sum()

    return Lambda(body, query=nn.Linear(64, 64)), torch.randn(2, 4, 128, 64)


def flex(is_compiled=False):
    from torch.nn.attention.flex_attention import flex_attention

    return attention(torch.compile(flex_attention) if is_compiled else flex_attention)


def liger():
    norm = pytest.importorskip("liger_kernel.transformers").LigerRMSNorm(WIDTH)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), norm, nn.Linear(WIDTH, WIDTH)), torch.randn(
        ROWS, WIDTH
    )


def bitsandbytes():
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64)
    return nn.Sequential(nn.Linear(64, 64), layer, nn.Linear(64, 64)), torch.randn(ROWS, 64)


def trl():
    function = pytest.importorskip("trl.kernels.chunked_logprob").ChunkedLogProbFunction

    def body(m, x):
        return function.apply(x, m.head.weight, None, m.targets, 1.0, 128)[0].sum()

    model = Lambda(body, head=nn.Linear(WIDTH, 256, bias=False))
    model.register_buffer("targets", torch.zeros(ROWS, dtype=torch.long))
    return model, torch.randn(ROWS, WIDTH)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("build", "name"),
    [
        (flex, "flex_attention"),
        (lambda: flex(is_compiled=True), "flex_attention"),
        (liger, "LigerRMSNormFunction"),
        (bitsandbytes, "MatMul4Bit"),
        (trl, "ChunkedLogProbFunction"),
    ],
)
def test_the_kernels_of_libraries_have_their_own_names(build, name, is_compiled):
    model, x = (each.cuda() for each in build())
    model = torch.compile(model) if is_compiled else model
    profile = inspector.inspect(model, x, timing=False)
    ops = set(activations(profile)["op"])
    assert name in ops
    assert "compiled" not in ops
    whole = Lambda(lambda m, x: m.inner(x).sum(), inner=model)
    truth = gpu_oracle.step(whole, (x,), {})
    assert inspector.inspect(whole, x, timing=False).held_bytes == truth.held_bytes
