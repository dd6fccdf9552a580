"""A script as one rank of several, in one process."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inspector.jobs.placement import choose_placement
from tests.support import rank_script, watching
from tests.support.rank_script import BLOCK_BYTES, HIDDEN, ROOT_BYTES, WEIGHT_BYTES, WIDTH

pytestmark = pytest.mark.slow  # a process each

JOINED = (
    watching.PRELUDE + "import os, torch.distributed as dist\ndist.init_process_group('nccl')\n"
)


def play(folder, source, rank=0, ranks=4, prelude=JOINED):
    return watching.watch(folder, source, "--ranks", ranks, "--rank", rank, prelude=prelude)


def wrapped(folder, kind, ranks=4):
    return watching.command(
        folder, "--ranks", ranks, "--out", "out", rank_script.__file__, kind
    ).run


@given(st.integers(1, 4096), st.data())
def test_the_nodes_hold_all_ranks(ranks, data):
    rank = data.draw(st.integers(0, ranks - 1))
    seen = {
        k: int(v) for k, v in choose_placement(ranks, rank, None).variables().items() if v.isdigit()
    }
    assert seen["GROUP_WORLD_SIZE"] * seen["LOCAL_WORLD_SIZE"] == seen["WORLD_SIZE"] == ranks
    assert (
        seen["GROUP_RANK"] * seen["LOCAL_WORLD_SIZE"] + seen["LOCAL_RANK"] == seen["RANK"] == rank
    )
    assert seen["LOCAL_RANK"] < seen["LOCAL_WORLD_SIZE"] <= 8


def test_collectives_give_what_twins_would_send(tmp_path):
    source = """
        assert (dist.get_backend(), dist.get_rank(), os.environ["WORLD_SIZE"]) == ("nccl", 2, "4")
        def after(collective, *tensors, **options):
            collective(*tensors, **options)
            return tensors[0].tolist()
        pair, empty = lambda: torch.tensor([1, 2]), lambda n: torch.full((n,), -1)
        assert after(dist.all_reduce, pair()) == [4, 8]
        assert after(dist.all_reduce, pair(), op=dist.ReduceOp.MAX) == [1, 2]
        assert after(dist.all_reduce, pair(), group=dist.new_group([0, 2])) == [2, 4]
        assert after(dist.broadcast, pair(), src=0) == [1, 2]
        assert after(dist.all_gather_into_tensor, empty(8), pair()) == [1, 2] * 4
        assert after(dist.reduce_scatter_tensor, empty(2), torch.arange(8)) == [16, 20]
        assert after(dist.all_to_all_single, empty(4), torch.arange(4)) == [2, 2, 2, 2]
        dist.all_gather(parts := [empty(2) for _ in range(4)], pair())
        assert torch.cat(parts).tolist() == [1, 2] * 4
        dist.all_gather_object(objects := [None] * 4, {"loss": 1})
        dist.broadcast_object_list(own := ["folder"], src=0)
        assert (objects, own) == ([{"loss": 1}] * 4, ["folder"])
        assert dist.all_reduce(pair(), async_op=True).get_future().wait()[0].tolist() == [4, 8]
        ring = [dist.P2POp(dist.irecv, got := empty(2), 1), dist.P2POp(dist.isend, pair(), 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert got.tolist() == [1, 2]
        dist.barrier()
        dist.destroy_process_group()
    """
    done = play(tmp_path, source, rank=2)
    assert done.status == 0, done.stderr
    assert "on cpu, played as rank 2 of 4" in done.stdout
    assert done.run.environment.items() >= {"rank": 2, "ranks": 4, "played": True}.items()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("dist.recv(torch.zeros(3), src=0)", "waits for a message from its own rank"),
        ("dist.send(torch.zeros(3), dst=7)", "needs rank 7, which does not exist"),
        ("dist.broadcast(torch.zeros(3), src=4)", "needs rank 4, which does not exist"),
        ("dist.TCPStore('127.0.0.1', 29511, 4, True).get('ready')", "another rank to set 'ready'"),
        ("dist.FileStore('store', 4).wait(['a'])", "another rank to set 'a'"),
        (
            "import sys, time\n"
            "sys.modules['inspector.runtime.ranks.playing']._MAX_SLEEP_SECONDS = 0.1\n"
            "while not os.path.exists('done'): time.sleep(0.05)",
            "it seems for another rank",
        ),
        (
            "dist.destroy_process_group()\ndist.init_process_group('gloo', rank=0, world_size=8)",
            "joins as rank 0 of 8, but rank 0 of 4 is played",
        ),
    ],
)
def test_what_needs_another_rank_gets_an_error_with_its_line(tmp_path, source, words):
    done = play(tmp_path, source)
    assert done.status == 1 and words in done.stderr and "Traceback" not in done.stderr
    assert f"error: {done.line(source.splitlines()[-1])} " in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ranks", 4, "--rank", 4], "There is no rank 4 in a world of 4 ranks"),
        (["--ranks", 4, "--rank", -1], "Give --rank from 0 to 3"),
        (["--ranks", 0], "Give --ranks from 1 to 65,536"),
        (["--rank", 1], "Say how many"),
        (["--gpu-count", 2], "Name one, as in --gpu h100"),
        ([], "no launcher has set RANK. Give the line with its launcher"),
    ],
)
def test_bad_flags(tmp_path, flags, words):
    done = watching.watch(tmp_path, "train()", *flags, prelude=JOINED)
    assert done.status == 1 and words in done.stderr and "Traceback" not in done.stderr


def test_a_script_that_waits_for_ranks_that_nobody_starts(tmp_path):
    source = """
        import datetime, sys
        sys.modules["inspector.runtime.ranks.joining"]._PATIENCE = datetime.timedelta(seconds=1)
        torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29513", rank=0, world_size=2)
    """
    done = watching.watch(tmp_path, source)
    assert done.status == 1 and "waits for other ranks, and none has been started" in done.stderr


def test_a_script_that_spawns_its_ranks(tmp_path):
    source = """
        def main(rank, ranks):
            torch.distributed.init_process_group("gloo", rank=rank, world_size=ranks)
            train(rows=1000 * rank)
        torch.multiprocessing.spawn(main, (4,), nprocs=4)
    """
    done = play(tmp_path, source, rank=3, prelude=watching.PRELUDE)
    assert done.status == 0 and done.run.at_peak["input"] == 3000 * 64 * 4
    assert "starts 4 processes" in play(tmp_path, source, ranks=2, prelude=watching.PRELUDE).stderr


def test_notices_on_a_script_without_a_group_and_on_a_missing_object(tmp_path):
    assert "No process group was made" in play(tmp_path, "train()", prelude=watching.PRELUDE).stdout
    done = play(tmp_path, "dist.broadcast_object_list([None], src=0)", rank=1)
    assert f"{done.line('[None]')} expects an object from another rank" in done.run.notices[0]


def test_heads_that_the_ranks_do_not_divide_are_named(tmp_path):
    source = """
        from torch.distributed.tensor import parallel
        from tests.support.rank_script import Block
        block = Block()
        block.num_heads = 4
        plan = dict.fromkeys("qkv", parallel.ColwiseParallel()) | {"o": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, dist.init_device_mesh("cpu", (8,)), plan)
        block(torch.ones(1, 8, 128))
    """
    done = play(tmp_path, source, ranks=8)
    assert done.status == 1 and "8 ranks do not divide the model's 4 heads" in done.stdout


def test_ddps_buckets_are_communication(tmp_path):
    plain, as_view = (wrapped(tmp_path, kind) for kind in ("ddp", "ddp+view"))
    assert (plain.at_peak["communication"], plain.at_peak["parameter"]) == (WEIGHT_BYTES,) * 2
    assert as_view.at_peak["communication"] == 0 and as_view.at_peak["gradient"] >= WEIGHT_BYTES
    buckets = plain.tensors.query("category == 'communication' and at_peak")
    assert buckets["source"].str.contains("rank_script.py").all()


@pytest.mark.parametrize(("kind", "element"), [("fsdp2", 4), ("fsdp2+bf16", 2)])
def test_a_shard_and_its_gathered_weight_have_the_weights_name(tmp_path, kind, element):
    run, count = wrapped(tmp_path, kind), WIDTH * HIDDEN
    rows = run.tensors.query("parameter == 'blocks.1.up.weight' and bytes > 4")
    alive = rows[rows["at_peak"]].groupby("category")["bytes"].sum()
    assert (alive["parameter"], alive["optimizer_state"]) == (count, 2 * count)  # a quarter
    assert set(rows.query("category == 'communication'")["bytes"]) == {count * element}
    assert run.at_peak["parameter"] == WEIGHT_BYTES // 4
    assert not run.tensors["parameter"].dropna().str.contains("<").any() and run.leaks.empty


@pytest.mark.parametrize("kind", ["fsdp", "fsdp+orig"])
def test_a_flat_shard_is_named_after_its_weights(tmp_path, kind):
    rows = wrapped(tmp_path, kind).tensors.query("at_peak and category == 'parameter'")
    blocks = {f"blocks.{number}.q.weight +5": BLOCK_BYTES // 4 for number in range(3)}
    assert dict(rows[["parameter", "bytes"]].values) == blocks | {
        "embedding.weight +1": ROOT_BYTES // 4
    }


def test_a_scripts_own_buffer_is_communication_and_what_backward_needs_is_not(tmp_path):
    source = """
        hidden = model[0](torch.ones(32, 64)).tanh()
        with torch.no_grad():
            dist.all_gather_into_tensor(torch.empty(4 * 32, 256), hidden)
        hidden.sum().backward()
        dist.all_reduce(torch.cat([weight.grad.flatten() for weight in model[0].parameters()]))
        dist.all_reduce(model[0].weight.grad)
    """
    rows = play(tmp_path, source).run.tensors.query("bytes > 100")
    categories = dict(rows[["op", "category"]].values)
    assert [categories[op] for op in ("tanh", "cat")] == ["activation", "communication"]
    assert set(rows.query("bytes == 4 * 32 * 256 * 4")["category"]) == {"communication"}
    assert "gradient" in set(rows.query("parameter == '0.weight'")["category"])
