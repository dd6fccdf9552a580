"""Leaks from public reports, written anew, and loops that only look like leaks."""

import json
import textwrap
from typing import NamedTuple

import pandas as pd
import pytest

import inspector
from tests.support.watching import PRELUDE, command, watch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("a_gpu_only_if_marked")]

OUTPUT, BATCH, HIDDEN = (32 * width * 4 for width in (8, 64, 256))
HELPERS = """
import collections, functools, gc, types

def batch():
    return torch.randn(32, 64, device=device)

def update(output):
    output.sum().backward()
    optimizer.step()
    optimizer.zero_grad()

"""


class Leak(NamedTuple):
    """`# made` marks the line that makes the tensors, and `# held` that of the variable."""

    source: str
    nbytes: int
    category: str
    held_by: str


def run_of(folder, source, steps=3):
    done = watch(folder, HELPERS + textwrap.dedent(source), "--steps", steps)
    assert done.status == 0, done.stderr
    return done


def check(done, leak):
    held_by = leak.held_by
    if "# held" in leak.source:
        held_by += f" in train.py:{done.line('# held').rpartition(':')[2]}"
    rows = done.run.leaks[["source", "bytes_per_step", "category", "held_by"]].to_numpy().tolist()
    assert rows == [[done.line("# made"), leak.nbytes, leak.category, held_by]]


LEAKS = {
    # https://github.com/TRI-ML/packnet-sfm/pull/51
    "a list of losses": Leak(
        """
        losses = []  # held
        for step in range(30):
            loss = model(batch()).sum(dim=1).repeat(4)  # made
            update(loss)
            losses.append(loss)
        """,
        32 * 4 * 4,
        "activation",
        "`losses`",
    ),
    # https://github.com/facebookresearch/pytext/pull/650
    "a local of a function": Leak(
        """
        def main():
            outputs = []  # held
            for step in range(30):
                output = model(batch())  # made
                record = {"step": step, "output": output.detach()}
                if step == 0:
                    first = record
                update(output)
                outputs.append(record)
        main()
        """,
        OUTPUT,
        "activation",
        "`outputs`",
    ),
    # https://github.com/IBM/mi-prometheus/issues/111
    "an attribute of an object": Leak(
        """
        class Statistics:
            __slots__ = ("latest", "recent", "values")
        statistics = Statistics()  # held
        statistics.recent, statistics.values = collections.deque(maxlen=5), []
        for step in range(30):
            output = model(batch())  # made
            update(output)
            statistics.latest = output.detach()
            statistics.recent.append(statistics.latest)
            statistics.values.append(statistics.latest)
        """,
        OUTPUT,
        "activation",
        "`statistics.values`",
    ),
    # https://github.com/meta-pytorch/opacus/issues/176
    "a hook that stores on its module": Leak(
        """
        net = nn.ModuleDict({"body": nn.ReLU()})  # held
        net.body.seen = []
        net.body.register_forward_hook(lambda module, _, out: module.seen.append(out.detach()))
        for step in range(30):
            update(net.body(model(batch())))  # made
        """,
        OUTPUT,
        "activation",
        "`net.body.seen`",
    ),
    # https://github.com/local-inference-lab/b12x/issues/166
    "a dict by step": Leak(
        """
        masks = {}  # held
        for step in range(30):
            masks[f"step_{step}"] = torch.ones(32, 64, device=device)  # made
            update(model(batch() * masks[f"step_{step}"]))
        """,
        BATCH,
        "input",
        "`masks`",
    ),
    # https://github.com/pytorch/pytorch/issues/2198
    "a hidden state": Leak(
        """
        hidden = torch.zeros(32, 8, device=device, requires_grad=True)  # held
        for step in range(30):
            hidden = torch.tanh(hidden + model[2].bias)  # made
            loss = hidden.sum()
            loss.backward(retain_graph=True)
            optimizer.step()
        """,
        OUTPUT,
        "activation",
        "the graph kept by `hidden`",
    ),
    # https://github.com/pytorch/pytorch/issues/20275
    "a running mean": Leak(
        """
        norm = nn.Module()  # held
        norm.register_buffer("mean", torch.zeros(8, device=device))
        for step in range(30):
            output = model(batch())
            squashed = output.sigmoid()  # made
            norm.mean = norm.mean + squashed.sum(0)
            update(output)
        """,
        OUTPUT,
        "activation",
        "the graph kept by `norm.mean`",
    ),
    # https://github.com/jacobgil/pytorch-grad-cam/issues/88
    "a reference cycle": Leak(
        """
        for step in range(30):
            record = types.SimpleNamespace(inputs=torch.ones(32, 64, device=device))  # made
            record.owner = record
            update(model(record.inputs))
        """,
        BATCH,
        "input",
        "a reference cycle",
    ),
    # https://github.com/pytorch/pytorch/issues/25340
    "an output on its own ctx": Leak(
        """
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.output = x + x
                return ctx.output
            @staticmethod
            def backward(ctx, gradient):
                return gradient + gradient
        for step in range(30):
            update(Double.apply(model(batch())))  # made
        """,
        OUTPUT,
        "activation",
        "a reference cycle",
    ),
    # https://github.com/huggingface/transformers/issues/7158
    "a tensor that cat extends": Leak(
        """
        predictions = torch.empty(0, 8, device=device)  # held
        for step in range(30):
            output = model(batch())
            update(output)
            predictions = torch.cat([output.detach(), predictions])  # made
        """,
        OUTPUT,
        "activation",
        "`predictions`",
    ),
    # https://github.com/ViCCo-Group/thingsvision/pull/150
    "a slice": Leak(
        """
        features = []  # held
        for step in range(30):
            hidden = model[0](batch())  # made
            update(hidden)
            features.append(hidden.detach()[3, 5:])
        """,
        HIDDEN,
        "activation",
        "`features`",
    ),
    # https://github.com/numpy/numpy/issues/19091
    "a row of an array": Leak(
        """
        rows = []  # held
        for step in range(30):
            hidden = model[0](batch())  # made
            update(hidden)
            rows.append(hidden.detach().numpy()[-1])
        """,
        HIDDEN,
        "activation",
        "`rows`",
    ),
    # https://github.com/pytorch/pytorch/issues/10348
    "a stored exception": Leak(
        """
        def validate():
            sample = torch.ones(32, 64, device=device)  # made
            raise ValueError
        errors = []  # held
        for step in range(30):
            try:
                validate()
            except ValueError as error:
                errors.append(error)
            train()
        """,
        BATCH,
        "input",
        "`errors`",
    ),
    # https://github.com/pytorch/pytorch/issues/46386
    "a closure in a hook": Leak(
        """
        def attach(module):
            mask = torch.ones(32, 64, device=device)  # made
            module.register_forward_hook(lambda *_: mask.shape and None)
        probe = nn.Identity()  # held
        for step in range(30):
            attach(probe)
            train()
        """,
        BATCH,
        "input",
        "`probe._forward_hooks`",
    ),
    # https://github.com/MoonshotAI/Kimi-Audio/issues/117
    "an unbounded lru_cache": Leak(
        """
        @functools.lru_cache(maxsize=None)
        def load(index):  # held
            return torch.ones(32, 64, device=device)  # made
        for step in range(30):
            update(model(load(step)))
        """,
        BATCH,
        "input",
        "`load`",
    ),
    # https://github.com/pytorch/pytorch/issues/144181
    "a sum with two optimizers": Leak(
        """
        critic = nn.Linear(8, 1).to(device)
        other = torch.optim.Adam(critic.parameters())
        total = 0  # held
        for step in range(30):
            critic(model(batch()).detach()).sum().backward()
            other.step()
            other.zero_grad()
            fake = model(batch())
            total += fake.exp().sum()  # made
            update(critic(fake))
        """,
        OUTPUT,
        "activation",
        "the graph kept by `total`",
    ),
}
ON_A_GPU = ["a list of losses", "a hidden state", "a reference cycle", "a tensor that cat extends"]


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak(name, tmp_path):
    check(run_of(tmp_path, LEAKS[name].source), LEAKS[name])


@pytest.mark.parametrize("steps", [8, "all"])
@pytest.mark.parametrize("name", [*ON_A_GPU, "a local of a function", "a sum with two optimizers"])
def test_a_leak_over_more_steps(name, steps, tmp_path):
    check(run_of(tmp_path, LEAKS[name].source, steps), LEAKS[name])


@pytest.mark.parametrize("thresholds", [(20, 0, 0), (75, 1, 10), (230, 1, 1)])
def test_a_cycle_is_found_whenever_the_collector_runs(thresholds, tmp_path):
    # With the older objects frozen, Python's own full collections come often.
    eager = f"gc.freeze(); gc.collect(); gc.set_threshold{thresholds}"
    leak = LEAKS["a reference cycle"]
    check(run_of(tmp_path, eager + textwrap.dedent(leak.source), "all"), leak)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_leak_on_a_gpu(name, tmp_path):
    check(run_of(tmp_path, LEAKS[name].source, "all"), LEAKS[name])


def keeping(condition, then="pass", steps=30):
    return f"""
    def main():
        kept, recent = [], []  # held
        for step in range(1, {steps} + 1):
            train()
            if {condition}:
                kept.append(torch.ones(32, 64, device=device))  # made
            {then}
    main()
    """


@pytest.mark.parametrize(
    ("source", "steps", "nbytes"),
    [
        pytest.param(keeping("step > 20"), "all", BATCH, id="begins late"),
        pytest.param(keeping("step % 2"), 8, BATCH // 2, id="every other step"),
        pytest.param(keeping("True", steps=5), 8, BATCH, id="the script ends first"),
        pytest.param(
            keeping("True", "recent = [*recent[-5:], batch()]"), 20, BATCH, id="by a bounded list"
        ),
    ],
)
def test_when_it_leaks(source, steps, nbytes, tmp_path):
    check(run_of(tmp_path, source, steps), Leak(source, nbytes, "input", "`kept`"))


@pytest.mark.parametrize("steps", [8, "all"])
def test_out_of_memory_after_a_leak(steps, tmp_path):
    source = keeping("True", "torch.empty(2**46 * (step == 6), device=device)")
    done = watch(tmp_path, source, "--steps", steps)
    assert done.status == 1 and done.run.out_of_memory["step"] == 7
    check(done, Leak(source, BATCH, "input", "`kept`"))


def test_a_rare_leak_gets_a_notice(tmp_path):
    run = run_of(tmp_path, keeping("step % 10 == 0", steps=45), "all").run
    assert run.leaks.empty and any("Memory grew" in notice for notice in run.notices)


def test_a_holder_in_another_thread(tmp_path):
    source = """
    import queue, threading
    def log():
        logged = []  # held
        while True:
            logged.append(inbox.get())
            inbox.task_done()
    inbox = queue.Queue()
    threading.Thread(target=log, daemon=True).start()
    for step in range(30):
        inbox.put(torch.ones(32, 64))  # made
        inbox.join()
        train()
    """
    check(run_of(tmp_path, source), Leak(source, BATCH, "input", "`logged`"))


def test_a_holder_that_cannot_be_seen_is_not_guessed(tmp_path):
    source = """
    import ctypes
    for step in range(30):
        inputs = torch.ones(32, 64)  # made
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inputs))
        if step == 0:
            first = inputs
        update(model(inputs))
    """
    (held_by,) = run_of(tmp_path, source).run.leaks["held_by"]
    assert held_by.startswith("unknown")


def loop(before, body):
    return f"{before}\nfor step in range(1, 31):\n" + textwrap.indent(body, "    ")


# With the fewest steps that tell each from a leak.
LOOK_ALIKES = {
    "optimizer state": (3, loop("", "loss = train()")),
    "item": (3, loop("losses = []", "losses.append(train().item())")),
    "a deque": (3, loop("recent = collections.deque(maxlen=20)", "recent.append(train())")),
    "a deque and the latest": (
        3,
        loop(
            "log = types.SimpleNamespace(recent=collections.deque(maxlen=20))",
            "log.latest = train()\nlog.recent.append(log.latest)",
        ),
    ),
    "a bounded lru_cache": (
        3,
        loop("load = functools.lru_cache(16)(lambda _: batch())", "update(model(load(step)))"),
    ),
    "a cache that fills once": (
        3,
        loop("cache = {}", "update(model(cache.setdefault('mask', batch())))"),
    ),
    "longer batches": (
        3,
        loop("", "x = torch.cat([batch()] * step)\noutput = model(x)\nupdate(output)"),
    ),
    "longer episodes": (
        3,
        loop("", "scores = [model(batch()) for _ in range(8 + step)]\nupdate(torch.cat(scores))"),
    ),
    "accumulation": (3, loop("", "for _ in range(3):\n  model(batch()).sum().backward()\ntrain()")),
    "an average of the weights": (
        3,
        loop(
            "ema = [p.detach().clone() for p in model.parameters()]",
            "train()\nema = [a.lerp(p.detach(), 0.1) for a, p in zip(ema, model.parameters())]",
        ),
    ),
    "a detached hidden state": (
        3,
        loop(
            "hidden = torch.zeros(32, 8, device=device)",
            "hidden = torch.tanh(hidden.detach() + model(batch()))\nupdate(hidden)",
        ),
    ),
    "the best so far": (
        3,
        loop("", "train()\nbest = {k: v.clone() for k, v in model.state_dict().items()}"),
    ),
    "the last two losses": (3, loop("loss = None", "previous, loss = loss, train()")),
    "gc.collect": (
        3,
        loop(
            "gc.freeze()",
            "cycle = [batch()]\ncycle.append(cycle)\ntrain()\ndel cycle\ngc.collect()",
        ),
    ),
    "a bounded list": (8, loop("recent = []", "recent.append(train())\ndel recent[:-4]")),
    "a cache of four": (
        8,
        loop("cache = {}", "update(model(cache.setdefault(step % 4, batch())))"),
    ),
    "a list that is emptied": (
        8,
        loop(
            "losses = []", "loss = train()\nlosses.append(loss)\nif step % 4 == 0: losses.clear()"
        ),
    ),
    "a bounded cat": (
        8,
        loop("memory = batch()", "memory = torch.cat([memory[-96:], batch()])\ntrain()"),
    ),
    "a cat that starts again": (
        8,
        loop(
            "seen = batch()", "seen = torch.cat([seen, batch()]) if step % 5 else batch()\ntrain()"
        ),
    ),
}


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike(name, is_whole, tmp_path):
    steps, source = LOOK_ALIKES[name]
    run = run_of(tmp_path, source, "all" if is_whole else steps).run
    assert run.leaks.to_dict("records") == []


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["optimizer state", "longer batches", "a list that is emptied"])
def test_a_look_alike_on_a_gpu(name, tmp_path):
    assert run_of(tmp_path, LOOK_ALIKES[name][1], "all").run.leaks.empty


@pytest.mark.cuda
def test_a_list_was_emptied_though_new_tensors_have_its_addresses(tmp_path):
    """A GPU's allocator always hands a freed block out again, and malloc sometimes does."""
    source = loop("kept = []", "if step == 5: kept.clear()\nkept.append(batch())\ntrain()")
    assert run_of(tmp_path, source, 8).run.leaks.to_dict("records") == []


def test_the_search_keeps_nothing_alive(tmp_path):
    source = """
    import weakref
    gc.disable()
    def main():
        kept = []
        for step in range(8):
            x = batch()
            output = model(x)
            kept.append(batch())
            update(output)
            references = weakref.ref(x), weakref.ref(output)
            del x, output
            assert [each() for each in references] == [None, None]
    main()
    """
    run = run_of(tmp_path, source, "all").run
    assert run.leaks["bytes_per_step"].tolist() == [BATCH]
    for column in ("end_bytes", "peak_bytes"):
        assert run.steps[column].diff().tolist()[2:] == [BATCH] * 6


def test_the_search_runs_none_of_the_scripts_code(tmp_path):
    source = """
    from torch.utils.checkpoint import checkpoint
    class Loud:
        def __getattr__(self, name):
            print("read", name)
    def part(x):
        print("ran")
        return model(x).exp()
    def main(rate=0.5):
        settings, loud, kept = locals(), Loud(), []
        for step in range(5):
            kept.append(checkpoint(part, batch(), use_reentrant=False))
            train()
        print(settings["rate"])
    main()
    """
    done = run_of(tmp_path, source, "all")
    assert done.stdout.split()[:6] == ["ran"] * 5 + ["0.5"]
    assert all("`kept`" in held_by for held_by in done.run.leaks["held_by"])
    assert done.run.leaks["bytes_per_step"].tolist()[0] == BATCH


@pytest.mark.parametrize(
    ("keep", "kind", "remedy"),
    [
        ("cycles.append(batch())", "variable", "Keep only a number"),
        ("cycles.append(model(batch()).sum())", "graph", "Call `.detach()`"),
        ("box = [batch()]; box.append(box)", "cycle", "Break the cycle"),
    ],
)
def test_the_advice_follows_the_holder_and_not_its_name(keep, kind, remedy, tmp_path):
    """Also in a file from before `holder_kind`, which has only the words."""
    source = f"gc.disable()\ncycles = []\nfor step in range(9):\n    {keep}\n    train()\n"
    (tmp_path / "cyclegan.py").write_text(PRELUDE + HELPERS + source)
    run = command(tmp_path, "--out", "out", "cyclegan.py").run
    data = json.loads((tmp_path / "out" / "run.json").read_text())
    for leak in data["leaks"]:
        del leak["holder_kind"], leak["variable"]
    (tmp_path / "old.json").write_text(json.dumps(data))
    old = inspector.load(tmp_path / "old.json")
    assert old.leaks.equals(run.leaks) and run.leaks["holder_kind"][0] == kind
    (row,) = run.advice.query("cause == 'leak'").itertuples()
    assert remedy in row.advice and pd.isna(row.bytes) == (kind == "cycle")
