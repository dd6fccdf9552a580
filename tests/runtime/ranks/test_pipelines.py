"""A script's pipeline, with a process for each stage."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests.support import script_oracle, watching

pytestmark = pytest.mark.slow  # a process for each stage

MIB = 2**20
PRELUDE = """\
import os, sys, torch
import torch.distributed as dist

def join():
    global rank, device, model, optimizer
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, device = dist.get_rank(), "cpu"
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    model = torch.nn.Linear(64, 64).to(device)
    optimizer = torch.optim.SGD(model.parameters())

def step(first=0, last=1, rows=4):
    x = torch.ones(rows, 64, device=device)
    if rank == first:
        dist.send((y := model(x)).detach(), last)
        dist.recv(gradient := torch.empty_like(y), last)
        y.backward(gradient)
    else:
        dist.recv(x, first)
        model(x.requires_grad_()).sum().backward()
        dist.send(x.grad, first)
    optimizer.step()

"""


def play(folder, source, *flags, ranks=2):
    return watching.watch(folder, source, "--ranks", ranks, *flags, prelude=PRELUDE + "join()\n")


def start_emulated(folder, source, *line, command="watch"):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    words = [sys.executable, "-m", "inspector", command, "--gpu", "h100", "--out", "out", *line]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = script_oracle.environment("h100") | {"COLUMNS": "160"}
    return subprocess.Popen(list(map(str, words)), cwd=folder, env=variables, **pipes)


def emulated(folder, source, *line, command="watch"):
    with start_emulated(folder, source, *line, command=command) as process:
        streams = process.communicate()
    return watching.Watched(process.returncode, *streams, folder)


def rows_of(run, column):
    return dict(zip(run.ranks["rank"], run.ranks[column], strict=True))


def test_a_late_stage_catches_up_and_gets_what_was_really_sent(tmp_path):
    source = """
        name = [os.getpid() if rank == 0 else None]
        dist.broadcast_object_list(name)
        dist.barrier()
        if rank == 0:
            first, second = dist.isend(torch.arange(3), 4, tag=1), dist.isend(torch.ones(2), 4)
            second.wait(), first.wait()
            dist.send_object_list([{"rows": 2**20}], 4)
            assert dist.recv(pid := torch.zeros(1, dtype=torch.long), 4) == 4 and pid == name[0]
        else:
            assert dist.recv(ones := torch.zeros(3), src=0) == 0 and ones.tolist() == [1, 1, 0]
            dist.recv(numbers := torch.zeros(3, dtype=torch.long), 0, tag=1)
            dist.recv_object_list(facts := [None], 0)
            kept = torch.empty(facts[0]["rows"], numbers.sum(), dtype=torch.uint8)
            dist.send(torch.tensor(name), 0)
        for _ in range(9):
            step(0, 4)
            dist.broadcast_object_list(loss := [0.5 if rank else None], src=4)
            assert loss == [0.5]
    """
    done = play(tmp_path, source, "--steps", 2, ranks=8)
    assert done.status == 0, done.stderr
    run = done.run
    assert rows_of(run, "stage") == {0: 0, 4: 1} and run.environment["rank"] == 4
    assert run.peak_bytes // MIB == 3 and len(run.steps) == 2
    assert "other_ranks" in run.not_reached and "Stages: rank 4 is shown here" in done.stdout


def test_a_chosen_rank_is_shown_and_hears_from_any_rank(tmp_path):
    source = """
        kept = torch.empty(2**22 if rank == 0 else 0)
        if rank:
            assert dist.recv(got := torch.zeros(1)) == 0 and got == 7
        else:
            dist.send(torch.full((1,), 7.0), 1)
        try:
            while True:
                step()
        finally:
            dist.barrier()
    """
    done = play(tmp_path, source, "--rank", 1)
    assert done.status == 0, done.stderr
    run = done.run
    assert run.environment["rank"] == 1 and run.peak_bytes < MIB < rows_of(run, "peak_bytes")[0]
    assert set(run.ranks["ending"]) == {"stopped"} and "other_ranks" not in run.not_reached


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("dist.recv(torch.ones(2), 1)", "dist.recv(torch.ones(3), 0)", "wait for each other"),
        ("dist.send(torch.ones(2), 1)", "dist.send(torch.ones(3), 0)", "wait for each other"),
        ("dist.recv(torch.ones(2), 1)", "dist.barrier()", "wait for each other"),
        ("dist.send(torch.ones(3), 1)", "dist.recv(torch.ones(2), 0)", "has sent float32 [3]"),
    ],
    ids=["receives", "sends", "barrier", "sizes"],
)
def test_stages_that_would_hang_get_an_error_with_both_lines(tmp_path, first, second, words):
    done = play(tmp_path, f"if rank == 0:\n    {first}\nelse:\n    {second}")
    assert done.status == 1 and words in done.stderr and "Traceback" not in done.stderr
    assert f"{done.line(first)} " in done.stderr and f"{done.line(second)} " in done.stderr


def test_a_stage_that_finishes_without_sending(tmp_path):
    done = play(tmp_path, "for _ in range(2 - rank):\n    step()")
    assert done.status == 1 and "but that has finished" in done.stderr
    assert done.line("dist.send((y") in done.stderr and "Traceback" not in done.stderr


def test_a_reduction_that_only_one_stage_calls(tmp_path):
    source = """
        for _ in range(3):
            dist.all_reduce(torch.ones(1))
            step()
            for _ in range(3 * rank): dist.all_reduce(torch.ones(2))
    """
    done = play(tmp_path, source)
    assert done.status == 1 and f"calls all_reduce at {done.line('3 * rank')} " in done.stderr
    assert "(3 of 5), so the job would hang" in done.stderr


def test_a_schedule_without_an_optimizer_makes_one_step(tmp_path):
    source = """
        from torch.distributed import pipelining
        del optimizer
        stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = pipelining.ScheduleGPipe(stage, 4, torch.nn.functional.mse_loss)
        schedule.step(*[torch.ones(8, 64)][rank:], target=torch.ones(8, 64))
    """
    prelude = PRELUDE.replace("torch.optim.SGD(model.parameters())", "None") + "join()\n"
    done = watching.watch(tmp_path, source, "--ranks", 2, prelude=prelude)
    assert done.status == 0 and len(done.run.steps) <= 1, done.stderr


def test_a_causal_ring_has_the_pace_of_its_last_rank(tmp_path):
    source = """
        join()
        x, got = (torch.ones(8192, 8192, device=device, dtype=torch.bfloat16) for _ in "ab")
        for _ in range(3):
            for turn in range(4):
                ends = (dist.isend, x[0], (rank + 1) % 4), (dist.irecv, got[0], (rank - 1) % 4)
                for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in ends]):
                    work.wait()
                if turn <= rank:
                    for _ in range(10): x @ got
            model(torch.ones(64, device=device)).sum().backward()
            optimizer.step()
    """
    run = emulated(tmp_path, source, "--ranks", 4, "train.py").run
    # Forty products, at less than the H100's peak of 989 TFLOPS.
    assert run.step_seconds > 40 * 2 * 8192**3 / 989e12
    assert not any("ring" in each for each in run.notices)


def test_a_stage_that_catches_everything_is_still_stopped(tmp_path):
    source = """
        while True:
            try:
                step()
            except BaseException:
                pass
    """
    done = play(tmp_path, source, "--rank", 1, "--steps", 2)
    assert done.status == 0 and len(done.run.steps) == 2


def test_a_stages_own_error_is_the_jobs(tmp_path):
    source = """
        try:
            step()
            assert rank == 0, "no labels"
            step()
        finally:
            dist.barrier()
    """
    done = play(tmp_path, source)
    assert done.status == 1 and "error: Rank 1 has failed with AssertionError" in done.stderr
    assert 'assert rank == 0, "no labels"' in done.stderr
    assert rows_of(done.run, "ending") == {0: "stopped", 1: "raised"}


def test_rings_of_twins_start_nothing_and_too_many_stages_are_refused(tmp_path):
    source = """
        for _ in range(2):
            dist.send(torch.arange(3), 1)
            dist.recv(got := torch.zeros(3, dtype=torch.long), 63)
            assert got.tolist() == [0, 1, 2]
        print("the ring has worked")
        dist.recv(got)
    """
    done = play(tmp_path, source, ranks=64)
    assert "the ring has worked" in done.stdout
    assert done.status == 1 and "at least 64 ranks send to each other" in done.stderr


@pytest.mark.starts_emulation
def test_one_pipeline_of_a_mesh_runs_to_its_evaluation_and_has_bubbles(tmp_path):
    source = """
        join()
        model = torch.nn.Sequential(model, *(torch.nn.Linear(*n) for n in [(64, 8192), (8192, 64)]))
        model.to(device)
        first, last = rank % 2, rank % 2 + 2
        lengths = torch.tensor([5, 6], device=device) * (rank == first)
        (dist.send if rank == first else dist.recv)(lengths, first + last - rank)
        for _ in range(6):
            step(first, last, rows=2**16)
            dist.barrier()
        if rank == last:
            with torch.no_grad():
                model.eval()(torch.ones(lengths.prod().item() * 2**14, 64, device=device))
    """
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 4
    done = emulated(tmp_path, source, *launcher, "train.py")
    assert done.status == 0, done.stderr
    run = done.run
    assert rows_of(run, "stage") == {0: 0, 2: 1}
    assert run.not_reached == ["other_ranks"]  # the script tests for ranks, so 1 and 3 could differ
    assert run.environment["rank"] == 2 and "in evaluation" in done.stdout
    assert run.peak_bytes // 2**30 == 30 * 2**14 * 8192 * 4 // 2**30
    # With one micro-batch, each of two equal stages works while the other waits.
    assert run.step_time["bubble_seconds"] / run.step_seconds == pytest.approx(0.5, abs=0.08)


@pytest.mark.starts_emulation
def test_a_long_job_of_spawned_stages_is_stopped_and_says_what_it_missed(tmp_path):
    source = """
        def main(own):
            os.environ.update(RANK=str(own), WORLD_SIZE="3")
            sys.modules["inspector.engines.observe.lookahead.pace"]._FULL_WORK = 1000
            join()
            for number in range(1 if rank == 1 else 10**6):
                if rank != 1:
                    step(0, 2)
            torch.save(model.state_dict(), f"{rank}.pt")

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=3)
    """
    done = emulated(tmp_path, source, "--gpu-count", 3, "train.py")
    assert done.status == 0, done.stderr
    run = done.run
    assert rows_of(run, "ending") == {0: "stopped", 1: "finished", 2: "stopped"}
    assert list(run.steps["step"]) == list(range(1, len(run.steps) + 1)) and len(run.steps) >= 3
    assert run.not_reached == ["saving"]


@pytest.mark.starts_emulation
def test_a_stage_that_runs_out_of_memory_is_the_verdict(tmp_path):
    source = """
        def main(_):
            join()
            for number in range(5):
                step()
                torch.empty(2**37 * rank * (number == 3), dtype=torch.uint8, device=device)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    done = emulated(tmp_path, source, "--ranks", 2, "train.py")
    assert done.status == 1 and "DOES NOT FIT" in done.stdout and "rank 1 of 2" in done.stdout
    assert rows_of(done.run, "ending") == {0: "stopped", 1: "out_of_memory"}
    assert "stopped early" in done.stdout


@pytest.mark.starts_emulation
def test_ctrl_c_leaves_no_stage_behind(tmp_path):
    source = """
        join()
        step()
        dist.broadcast_object_list(pid := [os.getpid()], src=1)
        print(*pid, flush=True)
        while True:
            step()
    """
    with start_emulated(tmp_path, source, "--ranks", 2, "--steps", "all", "train.py") as process:
        stage = psutil.Process(int(process.stdout.readline()))
        assert stage.pid != process.pid
        guard = stage.parent()
        os.kill(process.pid, signal.SIGINT)
        process.communicate()
    assert process.returncode == -signal.SIGINT
    for each in (stage, guard):
        with pytest.raises(psutil.NoSuchProcess):
            for _ in range(600):
                if each.status() == psutil.STATUS_ZOMBIE:
                    raise psutil.NoSuchProcess(each.pid)
                time.sleep(0.05)


@pytest.mark.starts_emulation
@pytest.mark.timeout(600)
def test_fit_judges_a_size_on_every_stage(tmp_path):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--gib", type=int)
        join()
        nbytes = parser.parse_args().gib * 2**30 * (1 + rank)
        kept = torch.empty(nbytes, dtype=torch.uint8, device=device)
        for _ in range(3):
            step()
    """
    flags = "--gpu-memory", "9GiB", "--ranks", 2, "--vary", "gib", "--json"
    done = emulated(tmp_path, source, *flags, "--", "train.py", "--gib", 4, command="fit")
    fit = json.loads(done.stdout)
    # CUDA and NCCL take about 2 GiB, and the second stage keeps twice as much as the first.
    assert (done.status, fit["fits"], fit["largest"]) == (1, False, 3)
    first, second = (row["needed_bytes"] for row in fit["stages"])
    assert second == fit["needed_bytes"] == pytest.approx(first + 4 * 2**30, rel=0.01)
