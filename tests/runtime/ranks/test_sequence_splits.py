"""Scripts that split their sequence among ranks, against arithmetic on what they keep."""

import pytest
import torch
import torch.distributed as dist

from inspector.emulation.timing.work import NcclCall
from inspector.jobs.placement import Placement
from inspector.runtime.ranks.playing import playing
from tests.support import sequence_script, watching
from tests.support.launches import launched
from tests.support.sequence_script import HIDDEN, LAYERS, TOKENS, WIDTH, WORDS

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

RANKS = 4
# For a token: a block keeps eight tensors of its width and two of its MLP's, and the head its
# input and the logits' softmax.
KEPT = LAYERS * (8 * WIDTH + 2 * HIDDEN) + WIDTH + WORDS


@pytest.mark.parametrize(
    ("kind", "elements"),
    [
        # Attention's output is kept twice, because joining its heads copies it.
        ("allgather", (KEPT + LAYERS * WIDTH) / RANKS),
        ("alltoall", (KEPT + LAYERS * WIDTH) / RANKS),
        ("ulysses", (KEPT + LAYERS * WIDTH) / RANKS),
        # Attention keeps all ranks' keys and values.
        ("ring", KEPT / RANKS + LAYERS * 2 * WIDTH * (1 - 1 / RANKS)),
        # The layers that are split by column keep their gathered input.
        ("sequence", KEPT / RANKS + (2 * LAYERS + 1) * WIDTH * (1 - 1 / RANKS)),
    ],
)
def test_a_rank_keeps_its_share(tmp_path, kind, elements):
    flags = "--ranks", RANKS, "--out", "out"
    timeline = watching.command(tmp_path, *flags, sequence_script.__file__, kind).run.timeline
    kept = timeline.query("phase == 'backward'")["activation"].iloc[0]
    assert kept == pytest.approx(2 * TOKENS * elements, rel=0.02)


def test_a_rings_all_to_all_sends_everything_to_the_next_rank():
    with playing(Placement(0, RANKS, RANKS)):
        dist.init_process_group("nccl", rank=0, world_size=RANKS, store=dist.HashStore())
        try:
            sent, arriving = torch.arange(8, device="cuda"), torch.empty(8, device="cuda").long()
            splits = [0, 0, 0, 8], [0, 8, 0, 0]
            works = launched(lambda: dist.all_to_all_single(arriving, sent, *splits))
        finally:
            dist.destroy_process_group()
    assert NcclCall("send", 64, 2, 1) in works and arriving.tolist() == [*range(8)]
