"""Leaks into the host's RAM while the job runs on a GPU, and loops that only look like them."""

import pytest

from tests.support.watching import watch

pytestmark = [pytest.mark.slow, pytest.mark.cuda]

ROWS = 64
OUTPUT, BATCH = ROWS * 8 * 4, ROWS * 64 * 4
LOOP = f"""
import collections, numpy, types
from torch.utils.data import DataLoader, TensorDataset

def loader(**options):
    return DataLoader(TensorDataset(torch.randn(12 * {ROWS}, 64)), {ROWS}, **options)

SETUP
for step, (batch,) in enumerate(BATCHES):
    out = model(batch.cuda())  # first read
    out.sum().backward()
    BODY
    optimizer.step()
"""


def watched(folder, setup, body, batches, steps):
    source = LOOP.replace("SETUP", "\n".join(setup)).replace("BODY", "\n    ".join(body))
    done = watch(folder, source.replace("BATCHES", batches), "--steps", steps)
    assert done.status == 0, done.stderr
    return done


# By its holder: its first value, the line that leaks, and the bytes of each step.
LEAKS = {
    "copies": ("[]", "copies.append(out.detach().cpu())", OUTPUT),
    "arrays": ("[]", "arrays.append(out.detach().double().cpu().numpy())", 2 * OUTPUT),
    "by_step": ("{}", "by_step[step] = torch.randn(1000)", 4000),
    "joined": ("torch.zeros(0, 8)", "joined = torch.cat([joined, out.detach().cpu()])", OUTPUT),
    "seen": ("[]", "seen.append(batch)", BATCH),
}


@pytest.mark.parametrize("steps", [3, "all"])
def test_each_has_its_line_its_holder_and_its_size(tmp_path, steps):
    setup = [f"{name} = {first}" for name, (first, _, _) in LEAKS.items()]
    body = [line for _, line, _ in LEAKS.values()]
    done = watched(tmp_path, setup, body, "loader(num_workers=1)", steps)
    expected = {
        (
            done.line("# first read" if name == "seen" else line),
            f"`{name}` in train.py:{done.line(f'{name} = {first}').rpartition(':')[2]}",
            nbytes,
            "cpu",
        )
        for name, (first, line, nbytes) in LEAKS.items()
    }
    rows = done.run.leaks[["source", "held_by", "bytes_per_step", "device"]]
    assert set(rows.itertuples(index=False, name=None)) == expected
    assert "Leaks into the host's RAM" in done.stdout and "No leak" not in done.stdout
    advice = done.run.advice.query("cause == 'leak'")
    assert advice["advice"].str.contains("host's RAM").sum() == len(LEAKS)
    assert advice["bytes"].isna().all()  # the GPU's peak would stay


@pytest.mark.parametrize("batches", ["loader()", "loader(num_workers=1)", "preloaded"])
def test_loaders_a_queue_with_a_limit_and_a_log_of_losses_are_none(tmp_path, batches):
    setup = ["latest, losses = collections.deque(maxlen=9), []"]
    setup += ["preloaded = [[torch.from_numpy(numpy.ones((64, 64), 'f'))] for _ in range(9)]"]
    body = ["latest.append(out.detach().cpu())", "losses.append(out.sum().detach().cpu())"]
    done = watched(tmp_path, setup, body, batches, 3)
    assert done.run.leaks.empty and "No leak was found on cuda:0" in done.stdout


def test_buffers_that_stop_growing_are_none(tmp_path):
    setup = ["window, cache, joined = [], types.SimpleNamespace(outputs={}), torch.zeros(0, 8)"]
    body = [
        "window = [*window[-4:], out.detach().cpu()]",
        "cache.outputs.setdefault(step % 6, out.detach().cpu())",
        "joined = torch.cat([joined[: 0 if step == 7 else None], out.detach().cpu()])",
    ]
    assert watched(tmp_path, setup, body, "loader()", "all").run.leaks.empty
