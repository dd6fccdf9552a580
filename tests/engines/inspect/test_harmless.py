"""After an inspection, everything is as it was."""

import gc
import random
import subprocess
import sys
import warnings
import weakref

import numpy
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import inspector
from inspector.runtime.host_memory import collector_paused
from tests.support import oracle
from tests.support.awkward import AWKWARD
from tests.support.cases import CASES
from tests.support.models import MODELS, Lambda
from tests.support.state import global_state, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*(jit|nested|[Ss]parse|Profiler).*")


@pytest.mark.parametrize("name", sorted({*CASES, *AWKWARD} - {"lazy_modules"}))
def test_nothing_changes_and_nothing_is_printed(name, capfd):
    built = {**CASES, **AWKWARD}[name]()
    before = snapshot(*built)
    capfd.readouterr()
    inspector.inspect(*built, verify=True)
    assert capfd.readouterr() == ("", "")
    assert snapshot(*built) == before


def test_the_first_inspection_in_a_process_is_silent_and_draws_no_numbers():
    script = """
import random, torch, inspector
random.seed(0)
inspector.inspect(torch.nn.Linear(4, 4), torch.ones(4))
assert random.random() == random.Random(0).random()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


class Restless(nn.Module):
    """Changes all that it can reach, then does `last`."""

    def __init__(self, last):
        super().__init__()
        self.layer, self.norm = nn.Linear(256, 256), nn.BatchNorm1d(256)
        self.table = nn.Embedding(512, 256, max_norm=0.5)
        self.register_buffer("queue", torch.randn(256, 256))
        self.register_buffer("average", torch.zeros(256))
        self.generator, self.numbers = torch.Generator(), numpy.random.default_rng(0)
        self.last = last

    def forward(self, x):
        self.layer.weight.data.clamp_(-0.01, 0.01)
        self.layer.bias.data = self.layer.bias.data + 1
        x.unsqueeze_(0).squeeze_(0).add_(self.table(torch.arange(256)))
        h = self.norm(self.layer(x))
        self.queue[:8] = h[:8].detach()
        self.average = 0.9 * self.average + h.mean(0).detach()
        self.norm.eval().requires_grad_(False)
        self.layer.register_forward_hook(lambda *_: None)
        noise = random.random() + numpy.random.rand() + self.numbers.random()
        h = h * noise + torch.rand(256, generator=self.generator) + torch.rand(256)
        self.last()
        return h


def fail():
    raise ValueError("broken")


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("last", "outcome"),
    [(int, None), (fail, inspector.InspectorError), (interrupt, KeyboardInterrupt)],
)
def test_a_restless_model_is_restored_however_it_ends(last, outcome):
    model, x = Restless(last), torch.randn(256, 256)
    model.layer.weight.grad = torch.ones(256, 256)

    def state():
        generators = model.generator.get_state().tolist(), model.numbers.bit_generator.state
        return snapshot(model, (x,)), generators

    before = state()
    if outcome:
        with pytest.raises(outcome):
            inspector.inspect(model, x)
    else:
        assert inspector.inspect(model, x, verify=True).notices == []
    assert state() == before


@pytest.mark.parametrize("meter", ["allocator", "process"])
def test_an_interrupt_in_the_middle_of_a_measurement(meter):
    class Interrupted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: interrupt())

    model = Lambda(lambda m, x: Interrupted.apply(m.norm(x)), norm=nn.BatchNorm1d(8))
    x = torch.randn(4, 8)
    before = snapshot(model, (x,))
    with pytest.raises(KeyboardInterrupt):
        inspector.inspect(model, x, meter=meter)
    assert snapshot(model, (x,)) == before


def test_scripted_code_that_writes_to_a_large_buffer():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(256, 256)
            self.register_buffer("total", torch.zeros(256, 256))

        def forward(self, x):
            self.total += x
            return self.layer(x)

    model = torch.jit.script(Counting())
    inspector.inspect(model, torch.ones(256, 256))
    assert not model.total.any()


@pytest.mark.parametrize(
    "name", ["live_training_state", "checkpoint_nonreentrant", "growing_cache"]
)
def test_training_gives_the_same_losses(name):
    def train(inspect_at):
        model, args, kwargs = CASES[name]()
        optimizer = torch.optim.AdamW(model.parameters())
        losses = []
        for step in range(4):
            loss = model(*args, **kwargs)
            if step == inspect_at:  # with a backward pending
                inspector.inspect(model, args, kwargs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    assert train(inspect_at=1) == train(inspect_at=None)


@pytest.mark.parametrize("name", ["checkpoint_reentrant", "mixed_dtypes"])
def test_an_optimizer_in_gradient_hooks_does_not_step(name):
    model, args, kwargs = AWKWARD[name]()
    steps = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(steps.append)
    inspector.inspect(model, args, kwargs, verify=True)
    assert steps == []
    model(*args, **kwargs).backward()
    assert steps


def test_the_weights_of_a_loss_in_a_closure_are_left_alone():
    model, head = nn.Linear(8, 8), nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1))
    x = torch.randn(4, 8)
    before = snapshot(head)
    inspector.inspect(model, x, loss=lambda output: head(output).sum(), verify=True)
    assert snapshot(head) == before


@pytest.mark.parametrize("name", ["checkpoint_nonreentrant", "double_backward", "custom_function"])
@pytest.mark.slow
def test_no_tensor_is_leaked(name):
    def storages():
        gc.collect()
        with warnings.catch_warnings(action="ignore"):
            return sum(
                type(item) in (torch.Tensor, torch.UntypedStorage) for item in gc.get_objects()
            )

    built = CASES[name]()
    inspector.inspect(*built)
    before = storages()
    profiles = [inspector.inspect(*built) for _ in range(5)]
    assert storages() == before
    assert len({(profile.held_bytes, profile.peak_bytes) for profile in profiles}) == 1


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, torch.autograd.detect_anomaly]
)
@pytest.mark.filterwarnings("ignore:Anomaly")
def test_the_callers_mode_does_not_matter(context):
    built = MODELS["encoder"](batch=2, seq=16)
    with context():
        before = global_state()
        profile = inspector.inspect(*built)
        assert global_state() == before
    assert (profile.held_bytes, profile.peak_bytes) == oracle.step(*built)


def test_a_running_profiler_is_refused_and_keeps_running():
    with torch.profiler.profile() as session:
        with pytest.raises(inspector.InspectorError, match="profiler is running"):
            inspector.inspect(nn.Linear(2, 2), torch.ones(2))
        torch.ones(2).cos()
    assert "aten::cos" in {event.name for event in session.events()}


def test_no_tensor_waits_for_the_collector_afterwards():
    """On a GPU it would count towards whatever the user measures next."""
    model, x = torch.nn.Sequential(torch.nn.Linear(13, 13), torch.nn.ReLU()), torch.ones(2, 13)
    inspector.inspect(model, x, timing=False)
    gc.collect()
    with collector_paused():
        inspector.inspect(model, x, timing=False)
        weight = weakref.ref(model[0].weight.untyped_storage())
        del model
        assert weight() is None
