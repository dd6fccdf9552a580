"""A loop that waits for made-up values ends, and every other loop runs as it is written."""

import runpy
import sys
import textwrap

import pytest

from inspector import InspectorError
from inspector.emulation import caveats
from inspector.emulation.convergence import rounds
from inspector.emulation.decisions import failed_check

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

START = """\
import itertools, math, time, torch
from torch.utils.checkpoint import checkpoint
model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x = torch.ones(64, 64, device="cuda")
z = model(x).detach()
rounds = []
def count():
    rounds.append(None)
    assert len(rounds) < 500, "it would not have ended"
def train():
    count()
    loss = model(x).mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""

# Programs are separated by blank lines. The loop's line ends with the code of its notice.
WAITING = """
centres, shift = z[:4].clone(), 1.0
while shift > 1e-4:  # supplied_values
    member = torch.nn.functional.one_hot(torch.cdist(z, centres).argmin(1), 4).float()
    new = member.T @ z / member.sum(0)[:, None].clamp(min=1)
    shift, centres, _ = (new - centres).norm().item(), new, count()

def sinkhorn(kernel):
    u = kernel[0]
    for step in itertools.count():  # supplied_values
        count()
        u, before = 1 / (kernel @ u), u
        if step % 3 == 0 and (u - before).abs().max() < 1e-9:
            return u
sinkhorn(z)

v, is_done = z[0], False
while not is_done:  # supplied_values
    count()
    v, before = z @ v, v
    if float(v @ before) > 0.9999:
        is_done = True

while True:  # supplied_values
    count()
    if torch.allclose(z @ z, x):
        break

while (z @ z).norm().item() > 1e-6 * z.norm().item(): count()  # supplied_values

while (z.sum(0).cpu().numpy() > 1e-3).any():  # supplied_values
    count()

kept = []
while len(kept) < 20:  # supplied_values
    count()
    if z.mean().item() > 0.99:
        kept.append(1)

total = 0
while total < 100:  # supplied_values
    count()
    total += len(x[z[:, 0] > 3])

t, dt = 0.0, 0.1
while t < 1:  # supplied_values
    count()
    error = (z * dt).norm().item()
    if error <= 1e-5:
        t, z = t + dt, z + dt * z
    dt *= min(5, max(0.2, (1e-5 / error) ** 0.2))

def advance(t, until):
    while until > t:  # supplied_values
        count()
        dt = z.norm()
        assert t + dt > t, "underflow"
        t = t + dt
    if not until <= t:
        raise ValueError("too early")
    return t
t = torch.zeros((), device="cuda")
for until in torch.linspace(0, 1, 200, device="cuda"):
    t = advance(t, until)
assert len(rounds) < 20

def solve(h):
    while (model(h) - h).norm() > 1e-3:  # unknown_size
        count()
        h = model(h).tanh()
    return h
checkpoint(solve, x, use_reentrant=False).sum().backward()
solve(x)

h, before = x, math.inf
while True:  # unknown_size
    count()
    h = model(h).tanh()
    if abs(before - (before := h.norm().item())) < 1e-3:
        break

class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(context, h, times):
        context.times = times
        return h.clone()
    @staticmethod
    def backward(context, gradient):
        t, end = -context.times.flip(0)
        assert t < end
        while t < end or gradient.norm() > 1e-3:  # supplied_values
            count()
            t, gradient = t + gradient.norm(), gradient / 2
        return gradient, None
Adjoint.apply(model(x), torch.tensor([0.0, 1], device="cuda")).sum().backward()

@torch.compile(backend="eager")
def settle(h):
    while (model(h) - h).norm() > 1e-3:  # supplied_values
        h = model(h)
        count()
with torch.no_grad():
    settle(x)

while train() > 0.01:  # supplied_values
    pass
assert len(rounds) > 40
"""

# Each makes 60 rounds, and keeps what it reads.
ORDINARY = """
while len(rounds) < 60:
    values.append(train())

step = 0
while True:
    values.append(loss := train())
    step += 1
    if not math.isfinite(loss) or loss < 1e-3 or step == 60:
        break

best, bad = math.inf, 0
while bad < 59:
    values.append(loss := train())
    best, bad = (loss, 0) if loss < best else (best, bad + 1)

class Stopper:
    best, bad = math.inf, 0
    def __call__(self, loss):
        if loss < self.best:
            self.best = loss
        else:
            self.bad += 1
        return self.bad == 59
stopper = Stopper()
while True:
    values.append(loss := train())
    if stopper(loss):
        break

settings, error = {"most": 60}, 1
while error > 1e-6 and len(rounds) < settings["most"]:
    count()
    values.append(error := z.norm().item())

for _ in range(60):
    count()
    values.append(error := z.norm().item())
    if error < 1e-6:
        break

batches = iter(range(59))
while True:
    values.append(loss := train())
    if loss < 1e-3 or next(batches, None) is None:
        break

ids = torch.zeros(1, 0, dtype=torch.long, device="cuda")
while True:
    count()
    token = z[:1].argmax(1, keepdim=True)
    ids = torch.cat([ids, token], 1)
    values.append(token.item())
    if token.item() == 2 or ids.size(1) >= 60:
        break

for _ in range(30):
    before = math.inf
    while True:
        count()
        values.append(now := z.norm().item())
        if abs(now - before) < 1e-6:
            break
        before = now
"""


def programs(text):
    return [pytest.param(each + "\n", id=str(i)) for i, each in enumerate(text[1:].split("\n\n"))]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "LONG_PATIENCE", 40)
    monkeypatch.setattr(rounds, "MAX_ROUNDS", 100)

    def run(program):
        (path := tmp_path / "train.py").write_text(START + textwrap.dedent(program))
        tracing = sys.gettrace()
        try:
            with caveats.collected() as noted:
                return runpy.run_path(str(path), {"values": []}), noted.supplied_notices()
        finally:
            assert sys.gettrace() is tracing

    return run


def line_with(words, program):
    lines = (START + textwrap.dedent(program)).splitlines()
    return next(f"train.py:{number}" for number, text in enumerate(lines, 1) if words in text)


@pytest.mark.parametrize("program", programs(WAITING))
def test_a_loop_that_waits_ends_and_is_named(program, run):
    variables, notices = run(program)
    sources = {each.code: dict(each.fields)["sources"].split(", ") for each in notices}
    code = program.partition("# ")[2].split()[0]
    assert len(variables["rounds"]) > 1
    assert line_with("# ", program) in sources[code]
    assert code == "unknown_size" or "kept" in program or "total" in program or len(sources) == 1


@pytest.mark.parametrize("program", programs(ORDINARY))
def test_other_loops_are_left_alone(program, run):
    variables, notices = run(program)
    assert len(variables["rounds"]) == len(variables["values"]) == 60
    assert len(set(variables["values"])) == 1
    assert "unknown_size" not in [each.code for each in notices]


@pytest.mark.parametrize("test", ["abs(z.sum().item() - 7) > 1e-3", "z.argmax() != 2"])
def test_a_loop_that_no_value_ends_is_stopped_with_its_line(test, run):
    program = f"while {test}:\n    count()\n"
    with pytest.raises(InspectorError, match=f"{line_with('while', program)} did not end"):
        run(program)


def test_watching_a_loop_keeps_none_of_its_tensors(run):
    program = """
        def solve():
            levels, error = set(), 1
            while error > 1e-3:
                large = torch.empty(1024, 256, device="cuda")
                error = (large @ large.T).norm().item()
                del large
                levels.add(torch.cuda.memory_allocated() - before)
            return levels
        import gc
        gc.collect()
        before = torch.cuda.memory_allocated()
        levels = solve()
    """
    assert run(program)[0]["levels"] == {0}


@pytest.mark.parametrize(
    ("program", "is_made_up"),
    [
        ("assert z.sum() > 5  # here", True),
        ("value = z.sum().item()\nassert value > 5, 'small'  # here", True),
        ("if z.sum().item() < 5:\n    raise ValueError  # here", True),
        ("torch.testing.assert_close(z, x)  # here", True),
        ("print(z.sum().item())\nassert x.sum() < 5  # here", False),
    ],
)
def test_a_failed_check_is_blamed_on_made_up_values_only_if_it_read_them(program, is_made_up, run):
    with pytest.raises((AssertionError, ValueError)) as raised:
        run(program)
    line = failed_check(raised.value)
    assert (line and line.rpartition("/")[2]) == (
        line_with("# here", program) if is_made_up else None
    )
