"""The peak inside a region, and calls that a second run would see differently."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import inspector
from tests.support import gpu_oracle, oracle
from tests.support.models import Lambda
from tests.support.steps import profile_and_truth

pytestmark = pytest.mark.filterwarnings("ignore:.*(gradient_checkpointing_enable|Profiler).*")


def autocast(x):
    return torch.autocast(x.device.type, torch.bfloat16)


def recomputed(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


def with_layers(body, rows=16, width=256):
    layers = {name: nn.Linear(width, width) for name in "abc"}
    return Lambda(body, **layers), (torch.randn(rows, width),), {}


def feeding_a_sum():
    return with_layers(lambda m, x: recomputed(lambda h: F.gelu(m.a(h)), x).sum(), 4096, 128)


def with_an_unused_output():
    def body(m, x):
        return recomputed(lambda h: (m.b(h).tanh(), m.c(h).repeat(1, 8).exp()), m.a(x))[0].norm()

    return with_layers(body, 1024, 32)


def with_a_weight_used_thrice_under_autocast():
    def body(m, x):
        with autocast(x):
            h = recomputed(lambda h: m.a(F.gelu(m.a(F.gelu(m.a(h))))), m.b(x).float())
            return h.float().square().mean()

    return with_layers(body)


def with_an_argument_that_nothing_reads():
    def body(m, x):
        positions = torch.arange(4096, device=x.device)
        return recomputed(lambda h: (positions, m.b(h).tanh())[1], m.a(x)).sum()

    return with_layers(body)


def reentrant_with_shared_weights():
    def body(m, x):
        h = m.a(x)
        with autocast(x):
            for _ in range(3):
                h = checkpoint(lambda h: h + m.c(m.b(h).relu()), h, use_reentrant=True)
        return h.sum()

    return with_layers(body)


def teacher_under_autocast():
    def body(m, x):
        with autocast(x):
            with torch.no_grad():
                target = m.c(m.b(x))
            scratch = target.repeat(64, 1).sum()  # the peak, while the teacher's casts are cached
            return (m.a(x) - target).sum() + scratch

    return with_layers(body)


def function_that_gives_no_gradient():
    class Second(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, gradient: (None, gradient))

    def body(m, x):
        h = m.a(x.repeat(8, 1).sin()[: len(x)])
        return Second.apply(m.b(h).tanh(), h).sum()

    return with_layers(body, width=1024)


def checkpointed_llama_under_autocast():
    sizes = {"hidden_size": 128, "intermediate_size": 344, "vocab_size": 512}
    config = transformers.LlamaConfig(
        num_hidden_layers=3, num_attention_heads=4, use_cache=False, **sizes
    )
    llama = transformers.LlamaForCausalLM(config)
    llama.gradient_checkpointing_enable()

    def body(m, tokens):
        with autocast(tokens):
            return m.llama(input_ids=tokens, labels=tokens).loss

    return Lambda(body, llama=llama), (torch.randint(512, (2, 128)),), {}


def compiled_that_also_returns_logits():
    def inner(m, x, y):
        logits = m.head(x)
        return F.cross_entropy(logits, y), logits

    compiled = torch.compile(Lambda(inner, head=nn.Linear(32, 4000)), backend="aot_eager")
    model = Lambda(lambda m, x, y: m.compiled(x, y)[0], compiled=compiled)
    return model, (torch.randn(512, 32), torch.randint(4000, (512,))), {}


def compiled_with_a_graph_break():
    def body(m, x):
        wide = m.b(m.a(x).tanh()).repeat(1, 8)
        torch._dynamo.graph_break()
        return (wide * wide.sigmoid()).sum()

    return with_layers(torch.compile(body, backend="aot_eager"), 64, 256)


def compiled_that_frees_its_input_early():
    def inner(m, big, small):
        return m.b(small).repeat(1, 16).sin().sum() * big.cos().sum()

    compiled = torch.compile(inner, backend="aot_eager")
    return with_layers(lambda m, x: compiled(m, m.a(x).repeat(1, 32), x), 512, 32)


def arithmetic_on_slices():
    def body(m, x):
        y = m.a(x)
        y[:, 0] *= 2
        y[1] += y[2]
        y[:, 3] = y[:, 4]
        y[5:7].sub_(y[7:9])
        return y.square().sum()

    return with_layers(body)


WORKLOADS = [
    feeding_a_sum,
    with_an_unused_output,
    with_a_weight_used_thrice_under_autocast,
    with_an_argument_that_nothing_reads,
    reentrant_with_shared_weights,
    teacher_under_autocast,
    function_that_gives_no_gradient,
    checkpointed_llama_under_autocast,
    compiled_that_also_returns_logits,
    compiled_with_a_graph_break,
    compiled_that_frees_its_input_early,
    arithmetic_on_slices,
]


@pytest.mark.parametrize("factory", WORKLOADS)
def test_the_peak_is_exact(factory):
    profile, truth = profile_and_truth(factory, settle=1)
    assert (profile.unmeasured, profile.held_bytes, profile.peak_bytes) == ([], *truth)
    assert not any("guess" in text for text in profile.notices)


@pytest.mark.cuda
@pytest.mark.parametrize("factory", WORKLOADS)
def test_the_peak_is_exact_on_cuda(factory):
    workload = gpu_oracle.on_gpu(factory())
    truth = gpu_oracle.step(*workload).held_bytes, gpu_oracle.rounded_peak(*workload)
    profile = inspector.inspect(*workload, timing=False)
    assert (profile.unmeasured, profile.held_bytes, profile.peak_bytes) == ([], *truth)


def test_a_forward_that_works_only_once_gets_a_notice():
    tickets = iter([1])
    workload = with_layers(lambda m, x: next(tickets) and recomputed(m.a, x).sum())
    assert any("too high or too low" in text for text in inspector.inspect(*workload).notices)


def test_a_second_forward_stops_at_the_last_region_that_needs_it():
    finished = itertools.count()

    def body(m, x):
        loss = recomputed(m.a, x).sum()
        next(finished)
        return loss

    inspector.inspect(*with_layers(body))
    assert next(finished) == 1


@pytest.mark.parametrize("drops_first_time", [True, False])
def test_a_pack_hook_that_counts(drops_first_time):
    def body(m, x):
        y, position = m.conv(x), itertools.count()

        def pack(t):
            is_dropped = t.dim() == 4 and (next(position) == 0) == drops_first_time
            return t.shape if is_dropped else t.detach()

        def unpack(packed):
            return packed if torch.is_tensor(packed) else torch.zeros(()).expand(packed)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            y = m.norm(y)
        return y.relu().sum()

    norm = nn.BatchNorm2d(64).eval().requires_grad_(False)
    model, x = Lambda(body, conv=nn.Conv2d(3, 64, 1), norm=norm), torch.randn(4, 3, 32, 32)
    profile = inspector.inspect(model, x, timing=False)
    assert (profile.unmeasured, profile.held_bytes) == ([], oracle.step(model, (x,)).held_bytes)
    assert not any("kept other tensors" in text for text in profile.notices)


def counting_in_a_cell():
    calls = -1

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


def counting_in_a_global():
    scope = {"calls": -1}
    exec("def count():\n global calls\n calls += 1\n return calls", scope)
    return scope["count"]


def counting_in_a_class():
    class Counter:
        calls = -1

        def __call__(self):
            Counter.calls += 1
            return Counter.calls

    return Counter()


def counting_in_an_attribute():
    def count(self):
        self.calls = getattr(self, "calls", -1) + 1
        return self.calls

    return type("Counter", (), {"count": count})().count


COUNTERS = {
    "iterator": lambda: lambda numbers=iter(range(99)): next(numbers),  # noqa: B008
    "generator": lambda: (number for number in range(99)).__next__,
    "count": lambda: itertools.count().__next__,
    "list": lambda: lambda calls=[]: calls.append(0) or len(calls) - 1,
    "tensor": lambda: lambda calls=torch.tensor(-1): int(calls.add_(1)),  # noqa: B008
    "cell": counting_in_a_cell,
    "global": counting_in_a_global,
    "class": counting_in_a_class,
    "attribute": counting_in_an_attribute,
}


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("is_halved", [lambda n: n < 2, lambda n: n % 3 == 1])
def test_measuring_does_not_move_a_hooks_count(counter, is_halved):
    def body(m, x):
        count = COUNTERS[counter]()

        def pack(t):
            return t.detach().half() if is_halved(count()) else t.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t.float()):
            return m.layers(x).sum()

    layers = nn.Sequential(*(nn.Sequential(nn.Linear(70, 70), nn.SiLU()) for _ in range(3)))
    model, x = Lambda(body, layers=layers), torch.randn(900, 70)
    profile = inspector.inspect(model, x, timing=False)
    assert (profile.unmeasured, profile.notices) == ([], [])
    assert (profile.held_bytes, profile.peak_bytes) == oracle.step(model, (x,))


@pytest.mark.parametrize("stashes", [True, False])
@pytest.mark.parametrize("first_time", [True, False])
def test_a_function_that_keeps_its_input_only_once(stashes, first_time):
    def factory():
        calls = itertools.count()

        class Once(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                if (next(calls) == 0) == first_time:
                    setattr(ctx, "t", t) if stashes else ctx.save_for_backward(t)
                return t * 2

            backward = staticmethod(lambda ctx, gradient: gradient * 2)

        return with_layers(lambda m, x: Once.apply(m.a(x)).norm())

    profile, truth = profile_and_truth(factory)
    assert profile.held_bytes == truth.held_bytes


@pytest.mark.slow
def test_the_compiler_is_not_given_our_hooks():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compiler.disable(recursive=False)
    def eager(h):
        return h.tanh() * h

    body = torch.compile(lambda m, x: eager(m.a(x)).sum(), backend=backend)
    model, args, _ = with_layers(body)
    model(*args)
    before = len(graphs)
    inspector.inspect(model, args, timing=False)
    assert len(graphs) == before
