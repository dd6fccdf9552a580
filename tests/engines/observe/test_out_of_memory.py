"""A script that runs out of memory."""

import pytest

from tests.support.watching import command, watch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("a_gpu_only_if_marked")]

HUGE = 2**46
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
SCRIPT = f"""
def fail():
    held = torch.ones(2**17, device=device)  # a size that no workspace of cuBLAS has
    torch.empty({HUGE}, dtype=torch.uint8, device=device)

for step in range(1, 20):
    if step == FAILING:
        fail()
    train()
"""


@on_both
@pytest.mark.parametrize("step", [1, 2, 8])
def test_the_request_its_line_and_what_was_alive(device, step, tmp_path):
    done = watch(tmp_path, SCRIPT.replace("FAILING", str(step)), "--steps", "all")
    failure, run = done.run.out_of_memory, done.run
    assert (failure["requested_bytes"], failure["step"]) == (HUGE, step)
    assert failure["source"] == done.line("torch.empty(") and done.status == 1
    alive = run.tensors[
        (run.tensors["allocated_at"] <= failure["event"])
        & (run.tensors["freed_at"] > failure["event"]).fillna(True)
    ]
    assert alive.query("bytes == 2**19")["source"].tolist() == [
        done.line("held =") if step < 4 else None
    ]
    assert len(alive.query("category == 'parameter'")) == 4
    assert (
        f"65,536.00 GiB  by train.py:{failure['source'].split(':')[1]} in step {step}"
        in done.stdout
    )
    assert (tmp_path / "out" / "report.html").exists() and "Traceback" in done.stderr


@pytest.mark.cuda
@pytest.mark.parametrize("steps", [0, 5])
def test_what_is_reserved_but_unusable(steps, tmp_path):
    source = f"""
    for _ in range({steps}):
        train()
    blocks = [torch.empty(2**19, dtype=torch.uint8, device=device) for _ in range(64)]
    del blocks[::2]
    try:
        torch.empty({HUGE}, dtype=torch.uint8, device=device)
    finally:
        print(torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
    """
    done = watch(tmp_path, source, "--steps", "all")
    assert done.run.out_of_memory["reserved_unusable_bytes"] == int(done.stdout.split()[0]) > 2**23


@on_both
def test_in_backward_the_line_is_its_forwards(device, tmp_path):
    source = """
    weight = torch.ones(1, device=device, requires_grad=True)
    first = weight.expand(2**42)[0]
    first.backward()
    """
    done = watch(tmp_path, source)
    assert done.run.out_of_memory["source"] == done.line("first =")


@on_both
def test_a_script_that_catches_it_goes_on(device, tmp_path):
    source = """
    for rows in (2**40, 32):
        try:
            for _ in range(5):
                train(rows)
        except RuntimeError:
            print("too large")
    """
    done = watch(tmp_path, source, "--steps", "all")
    assert (done.status, done.run.out_of_memory, len(done.run.steps)) == (0, None, 5)
    assert "failed in step 1, and the script went on" in done.run.notices[0]


def test_without_out_the_run_and_the_report_go_to_our_cache(tmp_path, monkeypatch):
    """They have the script's source lines, which nobody has asked to have in the project."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    watch(project, SCRIPT.replace("FAILING", "1"))
    before = set(project.rglob("*"))
    done = command(project, "train.py")
    (folder,) = tmp_path.glob("cache/inspector/out-of-memory/*")
    assert (done.status, set(project.rglob("*"))) == (1, before) and str(folder) in done.stdout
    assert {"run.json", "report.html"} < {path.name for path in folder.iterdir()}
