"""`fit --shard auto`, as a user runs it."""

import json

import pytest

import inspector
from tests.support import browser, machines
from tests.support.users import User, needs_machines

pytestmark = [*needs_machines, pytest.mark.slow]
MODEL = """\
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(1024, 8192), nn.Linear(8192, 1024)

    def forward(self, x):
        return x + self.down(self.up(x).tanh().sin())

class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for at in range(4):  # so that a probe cannot do with fewer
            x = self.blocks[at](x)
        return x.square().mean()

class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2**15, 2**15, device="cuda"))

    def forward(self, x):
        return (x @ self.weight).sum()

def build(batch=1):
    return Stack(), (torch.zeros(batch, 8192, 1024),)

def plain(batch=1):
    return Plain(), (torch.zeros(batch, 2**15),)
"""
SCRIPT = """\
import torch
from model import build
torch.distributed.init_process_group("nccl")
model, (x,) = build({batch})
model.cuda()
{code}
optimizer, x = torch.optim.AdamW(model.parameters()), x.cuda()
for _ in range(3):
    for _ in range({accumulate}):
        model(x).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
JOB = "model.py:build --gpu h100 --gpu-memory 5GiB --ranks 2 --global-batch 4"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("user"), machines.NAMESPACES)
    user.has({"model.py": MODEL})
    return user


def answer_of(user, words, status=0):
    return json.loads(user.inspector("fit", "--json", *words.split(), status=status).stdout)


@pytest.fixture(scope="module")
def answer(user):
    return answer_of(user, f"{JOB} --shard auto --out answer --html answer/page.html")


def test_the_layouts_fit_and_the_first_is_the_verdict(user, answer):
    rows, first = answer["layouts"], answer["layouts"][0]
    assert {"fsdp=2", "tp=2", "pp=2"} <= {row["shard"] for row in rows}
    assert rows == sorted(rows, key=lambda row: row["step_seconds"])
    assert all(row["needed_bytes"] <= 0.95 * 5 * 2**30 for row in rows)
    # Unless it is checkpointed or split, each block keeps two tensors of 256 MiB.
    assert all(row["remedy"] for row in rows if "dp" in row["shard"])
    keys = "fits", "needed_bytes", "step_seconds"
    assert [answer[key] for key in keys] == [True, *(first[key] for key in keys[1:])]
    loaded = inspector.load(user.work / "answer/fit.json")
    assert list(loaded.layouts["shard"]) == [row["shard"] for row in rows]
    assert f"The quickest layout is {first['shard']}" in " ".join(loaded.summary().split())
    assert (user.work / "answer/layouts.csv").read_text().count("\n") == 1 + len(rows)


def test_a_row_typed_back_gives_its_figures(user, answer):
    row = next(row for row in answer["layouts"] if row["shard"] == "fsdp=2")
    alone = answer_of(user, f"{JOB} --no-remedies {' '.join(row['flags'])}")
    assert alone["needed_bytes"] == row["needed_bytes"]
    assert alone["step_seconds"] == pytest.approx(row["step_seconds"])


def test_the_printed_lines_do_what_was_measured(user):
    options = "--batch 1 --accumulate 2 --shard-set reduce_dtype=float32 --shard-set no_sync=false"
    answer = answer_of(user, f"{JOB} --shard auto {options}")
    row = answer["layouts"][0]
    assert all(each["shard_set"]["reduce_dtype"] == "float32" for each in answer["layouts"])
    user.has({"train.py": SCRIPT.format(code=answer["layout_search"]["code"], **row)})
    script = answer_of(user, "--gpu h100 --ranks 2 --steps 3 --no-remedies train.py")
    assert (row["shard"], row["accumulate"]) == ("fsdp=2", 2) and row["remedy"]
    assert script["allocated_bytes"] == pytest.approx(answer["allocated_bytes"], rel=0.02)


@pytest.mark.skipif(not browser.CHROMIUM, reason=browser.NO_CHROMIUM)
def test_the_report_plots_time_against_memory(user, answer):
    with browser.chromium() as chromium:  # noqa: SIM117
        with browser.opened(chromium, user.work / "answer/page.html") as page:
            points = page.locator("#layout-plot .listed").all()
            boxes = {int(each.inner_text()): each.bounding_box() for each in points}
    rows = dict(enumerate(answer["layouts"], 1))
    assert sorted(boxes, key=lambda at: (-boxes[at]["y"], at)) == list(rows)
    assert sorted(boxes, key=lambda at: (boxes[at]["x"], rows[at]["needed_bytes"])) == sorted(
        boxes, key=lambda at: rows[at]["needed_bytes"]
    )


def test_if_none_fits_it_gives_the_nearest_and_says_what_it_left_out(user):
    words = "fit model.py:plain --gpu t4 --ranks 2 --shard auto".split()
    screen = " ".join(user.inspector(*words, status=1).stdout.split())
    assert "Plain at a global batch of 2 DOES NOT FIT" in screen
    assert "Left out: tp." in screen and "Left out: pp. The model has no repeated" in screen
    assert "more --ranks" in screen
