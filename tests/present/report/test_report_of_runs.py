"""In a browser: the reports of tracked blocks, scripts, snapshots, ranks and `fit`."""

import json
import re

import torch
from playwright.sync_api import expect
from torch import nn

import inspector
from examples.tiny_gpt import build
from inspector.results.result import document_of
from inspector.results.sizes import format_size
from tests.support import snapshots
from tests.support.browser import NEEDS_BROWSER, cell, click_on, figures, point_at, rows
from tests.support.paths import DATA
from tests.support.watching import watch

pytestmark = NEEDS_BROWSER

KIB, MIB = 2**10, 2**20


def tracked_step(model, args):
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(2):
        with inspector.track(model, optimizer) as run:
            model(*args).backward()
            optimizer.step()
            optimizer.zero_grad()
    return run


def test_a_run_alone_counts_its_modules_and_zooms_back_to_the_peak(show):
    def shown_range():
        return page.evaluate("byId('timeline').layout.xaxis.range")

    with show(tracked_step(*build(batch=2, seq=64, width=32, fused=True))) as page:
        click_on(page, cell(page, "6 × mlp"))
        expect(page.locator("#trail button")).to_have_text(["TinyGPT", "6 × blocks.*", "6 × mlp"])
        expect(cell(page, "12 × Linear")).to_be_visible()

        area = page.locator("#timeline .nsewdrag")
        x, y = point_at(page, area, across=0.1)
        page.mouse.down()
        page.mouse.move(x + 0.2 * area.bounding_box()["width"], y, steps=3)
        page.mouse.up()
        expect(page.locator("#zoom-out")).to_be_visible()
        assert [round(end, 1) for end in shown_range()] == [0.1, 0.3]
        page.mouse.dblclick(*point_at(page, area), delay=50)
        expect(page.locator("#zoom-out")).to_be_hidden()
        assert shown_range() == [0, 1]
        expect(page.locator("#moment")).to_contain_text("at the peak")


def test_a_run_with_its_profile_has_one_peak_and_one_resident(show):
    model, args = build(batch=2, seq=16, width=32, layers=1)
    weights = sum(weight.nbytes for weight in model.parameters())
    with show([tracked_step(model, args), inspector.inspect(model, args, timing=False)]) as page:
        assert [name for name, _ in figures(page)] == ["peak", "resident", "rise", "held"]
        assert dict(figures(page))["resident"] == format_size(2 * weights + args[0].nbytes)
        expect(page.locator("#legend")).to_contain_text(f"optimizer state {format_size(weights)}")
        expect(page.locator("#timeline .xtick text")).to_have_text(
            ["forward", "backward", "optimizer"]
        )
        assert rows(page, "saved")[0]["kept by"] == "cross_entropy"
        expect(page.locator("footer")).to_contain_text("needs times")


def test_a_block_in_which_nothing_happens(show):
    with inspector.track(nn.ReLU()) as run:
        pass
    with show(run) as page:
        expect(page.locator("#sentence")).to_have_text("The block had no tensors in memory.")


def test_a_script_that_leaks_and_runs_out_of_memory(show, tmp_path):
    source = """
    history = []
    for step in range(6):
        history.append(
            torch.ones(2**18)
        )
        train()
    torch.empty(2**46, dtype=torch.uint8)
    """
    done = watch(tmp_path, source, "--steps", "all")
    asking, leaking = (done.line(words).rpartition("/")[2] for words in ("empty(", "ones("))
    with show(done.run) as page:
        expect(page.locator("#sentence")).to_have_text(
            f"Memory ran out in step 7, when {asking} asked for 65,536.00 GiB."
        )
        expect(page.locator("#failure .source")).to_contain_text("torch.empty(2**46")
        expect(page.locator("#leaks summary")).to_contain_text(f"1.0 MiB each step, from {leaking}")
        expect(page.locator("#leaks summary code")).to_have_text("history")
        assert page.inner_text("#leaks .source") == "history.append(\n    torch.ones(2**18)\n)"
        assert [row["growth"] for row in rows(page, "by-step")] == ["", *["+1.0 MiB"] * 5]

        # The weights with Adam's two moments, its four counters, and what has leaked.
        alive = format_size(3 * 4 * (65 * 256 + 257 * 8) + 16 + 6 * MIB)
        assert dict(figures(page))["in use"] == alive
        expect(page.locator("#moment")).to_contain_text(f"{alive} is alive when memory ran out")
        expect(page.locator("#icicle .slice").first).to_contain_text(alive)
        marks = page.locator("#timeline .annotation").all_text_contents()
        assert {f"peak {dict(figures(page))['peak']}", "out of memory", "step 2"} <= set(marks)
        page.click("#to-peak")
        expect(page.locator("#moment")).to_contain_text("at the peak, in step 6")
        page.click("#to-failure")
        expect(page.locator("#moment")).to_contain_text("when memory ran out")


def test_a_snapshot_with_a_request_that_failed_after_its_peak(show, tmp_path):
    step = snapshots.Recorder()
    step.alloc("cached", 3 * MIB, snapshots.forward(20))
    step.alloc("saved", MIB, snapshots.forward(21))
    step.free("cached", snapshots.forward(21))
    step.alloc("passing", 8 * MIB, snapshots.forward(23))
    step.free("passing", snapshots.forward(23))
    step.fail(2**40, snapshots.forward(22))
    with show(snapshots.loaded(tmp_path, step.snapshot())) as page:
        expect(page.locator(".origin")).to_contain_text(re.compile("^Snapshot .* not known to be"))
        expect(page.locator("#moment")).to_contain_text("1.0 MiB is alive when memory ran out")
        assert [row["line"] for row in rows(page, "alive")] == ["net.py:21"]
        marks = page.locator("#timeline .annotation")
        expect(marks).to_have_text(["peak 9.0 MiB", "out of memory", "reserved 12.0 MiB"])
        expect(page.locator("#use")).to_have_count(0)  # a snapshot does not know its GPU


def test_ranks_and_devices_of_a_real_gpu(show, tmp_path):
    """The files are tracked on the CPU, and then say what a GPU's would."""
    gpu = {"device": "cuda:0", "gpu_name": "Tesla T4", "gpu_total_bytes": 512 * KIB, "ranks": 3}
    for rank, batch in enumerate([8, 24, 8]):
        model = nn.Linear(256, 256, bias=False)
        with inspector.track(model) as run:
            model(torch.ones(batch, 256))
        document = json.loads(json.dumps(document_of(run)))
        document["other_devices"] = [{**document, "device": "cpu"}]
        document["environment"] |= {**gpu, "rank": rank}
        document["reserved_bytes"] = 384 * KIB
        (tmp_path / f"run-{rank}.json").write_text(json.dumps(document))
    with show(tmp_path) as page:
        expect(page.locator(".origin")).to_have_text(
            "Real GPU Measured on cuda:0 (real Tesla T4), rank 1 of 3."
        )
        total = "304.0 KiB"  # the weight's 256, and 1 for each row of the input and the output
        assert figures(page)[0] == ("peak", total)
        assert figures(page)[3:] == [
            ("reserved", "384.0 KiB"),
            ("capacity", "512.0 KiB"),
        ]
        expect(page.locator("#use")).to_contain_text("Reserved memory is 75.0% of the GPU's")
        expect(page.locator("#timeline .annotation").last).to_have_text("capacity 512.0 KiB")
        cells = page.locator("#spread td:nth-child(-n + 2)")
        expect(cells).to_have_text(["1", total, "0, 2", "272.0 KiB", "cuda:0", total, "cpu", total])
        expect(page.locator("#spread th:nth-child(2)")).to_have_text(["peak", "peak"])


def test_the_verdict_and_the_remedies_of_fit(show):
    stored = json.loads((DATA / "fit-v1.json").read_text())
    with show(DATA / "fit-v1.json", width=390) as page:
        expect(page.locator(".origin")).to_contain_text("Emulated GPU No GPU ran this.")
        expect(page.locator("#sentence")).to_have_text(  # 61,933,092,864 and 15,828,254,720 bytes
            "The job at batch 32 does not fit: it needs 57.68 GiB, and the GPU has 14.74 GiB."
        )
        expect(page.locator("#remedies")).to_contain_text("The largest batch that fits as it is: 6")
        remedies = page.locator("#remedies details")
        expect(remedies.locator("b")).to_have_text([row["remedy"] for row in stored["remedies"]])
        expect(remedies.first.locator(".facts span")).to_have_text(["8.58 GiB", "7", "+1%"])
        remedies.nth(1).locator("summary").click()
        assert remedies.nth(1).locator("pre").first.inner_text() == stored["remedies"][1]["code"]
        expect(page.locator("#not-enough li")).to_have_count(len(stored["not_enough"]))
        assert page.evaluate("document.documentElement.scrollWidth") == 390
