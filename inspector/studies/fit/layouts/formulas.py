"""A candidate's need and time, from the costs of the model's parts. It takes microseconds.

The formulas only decide what is worth a trial, and in which order. No user sees their figures.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from inspector.emulation.catalogue import NCCL_GROUP_BYTES, GpuSpec
from inspector.emulation.timing.links import collective_seconds
from inspector.emulation.timing.rates import rates_of
from inspector.emulation.timing.work import NcclCall
from inspector.studies.fit.layouts.candidate import LayoutCandidate, uses_ddp, uses_fsdp
from inspector.studies.fit.layouts.costs import ModelCosts, PartCosts

_WEIGHTS_IN_A_BLOCK = 9
_CACHED = 0.04  # the allocator's usual share beyond the tensors
_ZERO_BUBBLE = 0.4  # the share of the bubble that a split backward leaves


class LayoutEstimate(NamedTuple):
    needed_bytes: float
    seconds: float


class Training(NamedTuple):
    """What all candidates share. Copies are in multiples of a weight's bytes in a `PartCosts`."""

    gpu: GpuSpec
    per_node: int
    blocks: int
    stored_copies: float  # 2 for float32 weights that are computed in bfloat16
    reduced_copies: float
    state_copies: float  # of the optimizer
    scratch_copies: float
    update_passes: float  # how many copies the optimizer reads and writes
    needs_fsdp: bool  # for its mixed precision or its offloading, also over one rank
    is_offloaded: bool
    imbalance: float


class _Group(NamedTuple):
    """The ranks that have the same part of the model."""

    shards: int
    shard_nodes: int
    replicas: int
    replica_nodes: int


class _Traffic(NamedTuple):
    """What data parallelism makes of a part, on one rank."""

    own_bytes: float
    own_trained_bytes: float
    gather_seconds: float
    scatter_seconds: float
    reduce_seconds: float  # among replicas
    copy_seconds: float  # to or from a collective's buffer


class _Share(NamedTuple):
    """The parts on one rank of a pipeline."""

    blocks: int
    checkpointed: int
    has_first: bool
    has_last: bool


def estimate(candidate: LayoutCandidate, costs: ModelCosts, training: Training) -> LayoutEstimate:
    formulas = _Formulas(candidate, costs, training)
    return formulas.of_pipeline() if candidate.layout.pp > 1 else formulas.of_whole_model()


class _Formulas:
    def __init__(self, candidate: LayoutCandidate, costs: ModelCosts, training: Training) -> None:
        self._candidate, self._costs, self._training = candidate, costs, training
        self._layout = layout = candidate.layout
        self._rates = rates_of(training.gpu)
        self._uses_ddp = uses_ddp(layout) and not training.needs_fsdp
        self._uses_fsdp = uses_fsdp(layout) or training.needs_fsdp
        self._first, self._block, self._last = (
            _traffic_of(part, candidate._replace(checkpointed=0), training) for part in costs[:3]
        )

    def of_whole_model(self) -> LayoutEstimate:
        candidate, (first, block, last, *_) = self._candidate, self._costs
        share = _Share(self._training.blocks, candidate.checkpointed, True, True)
        if self._uses_fsdp:
            is_once = candidate.no_sync or self._layout.fsdp == 1  # replicas reduce once
            synced = 1 if is_once else candidate.accumulate
            seconds = synced * self._seconds_under_fsdp(share)
            seconds += (candidate.accumulate - synced) * sum(self._passes(share))
        else:
            seconds = candidate.accumulate * sum(self._passes(share)) + self._exposed_by_ddp(share)
        gradients = self._gradient_bytes(share)
        gathered = root_gradients = 0.0
        if self._uses_fsdp:
            is_kept = not candidate.reshards or synced < candidate.accumulate
            whole = share.blocks + 1 if is_kept else 2
            gathered = first.weight_bytes + last.weight_bytes + whole * block.weight_bytes
            root_gradients = first.trained_bytes + last.trained_bytes
            if candidate.no_sync or (is_once and self._training.needs_fsdp):
                gathered += self._of_parts(share, "trained_bytes") * self._training.reduced_copies
        passes = max(
            self._activation_bytes(share, 1) + (gradients if candidate.accumulate > 1 else 0),
            gradients + root_gradients + first.scratch_bytes + self._costs.output_bytes,
        )
        peak = max(passes + gathered, gradients + self._update_bytes(share))
        return LayoutEstimate(self._need(share, peak), seconds + self._update_seconds(share))

    def of_pipeline(self) -> LayoutEstimate:
        candidate, shares = self._candidate, self._shares()
        count, ranks, chunks = candidate.accumulate, len(shares), candidate.stages_per_rank
        nodes = min(self._layout.ranks // self._training.per_node, 2)
        message = _collective("send", self._costs.hidden_bytes, 2, nodes, self._training.gpu)
        times = [sum(self._passes(share)) + chunks * message for share in shares]
        bubble = (sum(times) - max(times) + (ranks - 1) * chunks * message) / chunks
        if candidate.splits_backward:
            bubble *= _ZERO_BUBBLE
        ends = max(self._exposed_in_pipeline(each) + self._update_seconds(each) for each in shares)
        needs = (self._need_in_pipeline(rank, share) for rank, share in enumerate(shares))
        return LayoutEstimate(max(needs), count * max(times) + bubble + ends)

    def _shares(self) -> list[_Share]:
        candidate, ranks = self._candidate, self._layout.pp
        counts = blocks_by_stage(self._training.blocks, candidate.stages, self._costs)
        return [
            _Share(
                sum(counts[rank::ranks]),
                sum(min(each, candidate.checkpointed) for each in counts[rank::ranks]),
                rank == 0,
                rank == ranks - 1,
            )
            for rank in range(ranks)
        ]

    def _total(self, share: _Share, first: float, block: float, last: float) -> float:
        ends = (first if share.has_first else 0) + (last if share.has_last else 0)
        return ends + share.blocks * block

    def _of_parts(self, share: _Share, field: str) -> float:
        return self._total(share, *(getattr(part, field) for part in self._costs[:3]))

    def _of_traffic(self, share: _Share, field: str) -> float:
        parts = self._first, self._block, self._last
        return self._total(share, *(getattr(part, field) for part in parts))

    # Time

    def _passes(self, share: _Share) -> tuple[float, float]:
        """A micro-batch's forward and backward, with nothing of data parallelism."""
        again = share.checkpointed * self._costs.block.forward_seconds
        again *= _WEIGHTS_IN_A_BLOCK if self._candidate.splits_backward else 1
        forward = self._of_parts(share, "forward_seconds")
        return forward, self._of_parts(share, "backward_seconds") + again

    def _overlapped(self, computing: float, sending: float) -> float:
        slowdown = self._rates["network"]["slowdown"]
        return max(computing + slowdown * min(computing, sending), sending)

    def _seconds_under_fsdp(self, share: _Share) -> float:
        """A block's collectives run beside its neighbour. Nothing hides those of the root."""
        costs, traffic, root = self._costs.block, self._block, share._replace(blocks=0)
        gathers = 1 if self._candidate.reshards else 0
        sending = max(
            gathers * traffic.gather_seconds + traffic.scatter_seconds, traffic.reduce_seconds
        )
        computing = costs.backward_seconds + gathers * traffic.copy_seconds
        forward = costs.forward_seconds + traffic.copy_seconds
        seconds = share.blocks * self._overlapped(forward, traffic.gather_seconds)
        seconds += (share.blocks - share.checkpointed) * self._overlapped(computing, sending)
        seconds += share.checkpointed * self._overlapped(computing + costs.forward_seconds, sending)
        fields = ("gather_seconds", "scatter_seconds", "reduce_seconds", "copy_seconds")
        exposed = sum(self._of_traffic(root, field) for field in fields) + traffic.gather_seconds
        return seconds + sum(self._passes(root._replace(checkpointed=0))) + exposed

    def _exposed_by_ddp(self, share: _Share) -> float:
        if not self._uses_ddp:
            return 0
        backward, sending = self._passes(share)[1], self._of_traffic(share, "reduce_seconds")
        tail = (self._first if share.has_first else self._block).reduce_seconds
        hidden = self._overlapped(backward, sending - tail) - backward
        return hidden + tail + 2 * self._of_traffic(share, "copy_seconds")

    def _exposed_in_pipeline(self, share: _Share) -> float:
        """FSDP gathers once, and reduces after the stage's last backward."""
        if not self._uses_fsdp:
            return self._exposed_by_ddp(share)
        fields = ("gather_seconds", "scatter_seconds", "reduce_seconds", "copy_seconds")
        return sum(self._of_traffic(share, field) for field in fields)

    def _update_seconds(self, share: _Share) -> float:
        nbytes = self._of_traffic(share, "own_trained_bytes") * self._training.update_passes
        return self._rates.memory_seconds(nbytes)

    # Memory

    def _on_gpu(self, share: _Share, field: str) -> float:
        return 0 if self._training.is_offloaded else self._of_traffic(share, field)

    def _gradient_bytes(self, share: _Share) -> float:
        return self._on_gpu(share, "own_trained_bytes") * self._training.stored_copies

    def _update_bytes(self, share: _Share) -> float:
        return self._on_gpu(share, "own_trained_bytes") * self._training.scratch_copies

    def _activation_bytes(self, share: _Share, in_flight: float) -> float:
        """At the worse of two moments: in the head, or in the backward of the last block."""
        first, block, last, hidden, output = self._costs
        # The probes route evenly. About half of a block's tensors are of its experts' tokens.
        busiest = (1 + min(self._training.imbalance, self._layout.ep)) / 2
        block = block._replace(saved_bytes=busiest * block.saved_bytes)
        kept = (share.blocks - share.checkpointed) * block.saved_bytes
        kept += share.checkpointed * min(hidden, block.saved_bytes)
        kept += first.saved_bytes if share.has_first else 0
        in_block = block.scratch_bytes + block.trained_bytes
        in_block += block.saved_bytes if share.checkpointed == share.blocks else 0
        if not share.has_last:
            return in_flight * kept + in_block
        in_head = last.saved_bytes + max(last.scratch_bytes, output)
        if self._candidate.splits_backward:
            in_head += last.saved_bytes
        elif self._candidate.schedule == "gpipe":
            in_head += (in_flight - 1) * max(last.saved_bytes - output, 0)
        return in_flight * kept + max(in_head, in_block + output + last.trained_bytes)

    def _in_flight(self, rank: int) -> float:
        """How many micro-batches of all its blocks a rank keeps at most."""
        candidate, ranks = self._candidate, self._layout.pp
        chunks = candidate.stages_per_rank
        most = {
            "gpipe": candidate.accumulate,
            "1f1b": ranks - rank,
            "interleaved": ((chunks - 1) * ranks + 2 * (ranks - rank) - 1) / chunks,
        }
        if candidate.schedule in most:
            return min(most[candidate.schedule], candidate.accumulate)
        # A split backward keeps a layer's gradient too, until it gets to the layer's weights.
        return min(ranks, candidate.accumulate) + (rank + 1) / (2 * chunks)

    def _need_in_pipeline(self, rank: int, share: _Share) -> float:
        candidate = self._candidate
        ends = 2 * candidate.stages_per_rank - share.has_first - share.has_last
        buffers = ends * candidate.accumulate * self._costs.hidden_bytes
        gradients = whole = self._gradient_bytes(share)
        if self._uses_fsdp:
            whole = self._of_parts(share, "trained_bytes") * self._training.reduced_copies
            whole += self._of_parts(share, "weight_bytes")
        passes = whole + self._activation_bytes(share, self._in_flight(rank))
        return self._need(share, buffers + max(passes, gradients + self._update_bytes(share)))

    def _need(self, share: _Share, peak: float) -> float:
        training, gpu = self._training, self._training.gpu
        lasting = self._on_gpu(share, "own_bytes") * training.stored_copies
        lasting += self._on_gpu(share, "own_trained_bytes") * training.state_copies
        if self._uses_ddp:
            lasting += self._of_parts(share, "trained_bytes")  # its buckets
        pools = 0.0  # each of FSDP's streams keeps its own cache of the largest buffers
        if self._uses_fsdp:
            root = self._of_parts(share._replace(blocks=0), "weight_bytes")
            copies = training.reduced_copies + (1 if self._layout.fsdp > 1 else 0)
            pools = copies * max(root, 2 * self._costs.block.weight_bytes)
        groups = sum(size > 1 for size in self._layout)
        nccl = gpu.nccl_bytes + (groups - 1) * NCCL_GROUP_BYTES if groups else 0
        return (1 + _CACHED) * (lasting + peak) + pools + gpu.context_bytes + nccl


@functools.lru_cache(4096)
def _traffic_of(part: PartCosts, candidate: LayoutCandidate, training: Training) -> _Traffic:
    layout, gpu = candidate.layout, training.gpu
    experts = part.expert_bytes if layout.ep > 1 else 0
    trained = part.trained_bytes / (part.weight_bytes or 1)
    totals = [0.0] * len(_Traffic._fields)
    for nbytes, others in ((part.weight_bytes - experts, layout.ep), (experts, 1)):
        group = _group_of(candidate, others * layout.cp, training.per_node)
        reduced = trained * nbytes * training.reduced_copies
        shards, replicas = group[:2], group[2:]
        each = _Traffic(
            nbytes / group.shards,
            trained * nbytes / group.shards,
            _collective("all_gather", nbytes, *shards, gpu),
            _collective("reduce_scatter", reduced, *shards, gpu),
            _collective("all_reduce", reduced / group.shards, *replicas, gpu),
            rates_of(gpu).memory_seconds(2 * nbytes),
        )
        totals = [a + b for a, b in zip(totals, each, strict=True)]
    return _Traffic(*totals)


def _group_of(candidate: LayoutCandidate, others: int, per_node: int) -> _Group:
    """The ranks of cp and ep share the weights too, or without `fsdp` replicate them."""
    layout = candidate.layout
    stage = layout.ranks // layout.pp

    def nodes(ranks: int, span: int) -> int:
        return min(ranks, math.ceil(span / per_node))

    shards = layout.fsdp * others if layout.fsdp > 1 else 1
    replicas = layout.ddp * layout.fsdp * others // shards
    return _Group(shards, nodes(shards, stage // layout.ddp), replicas, nodes(replicas, stage))


def _collective(kind: str, nbytes: float, ranks: int, nodes: int, gpu: GpuSpec) -> float:
    if ranks == 1 or not nbytes:
        return 0
    return collective_seconds(NcclCall(kind, int(nbytes), ranks, nodes), rates_of(gpu))


@functools.lru_cache(1024)
def blocks_by_stage(blocks: int, stages: int, costs: ModelCosts) -> list[int]:
    """About as `even_cuts` would share them out, which takes too long for thousands of calls."""
    if stages == 1:
        return [blocks]
    first, block, last = (part.forward_seconds + part.backward_seconds for part in costs[:3])
    counts, ends = [1] * stages, [first, *[0] * (stages - 2), last]
    for _ in range(blocks - stages):
        counts[min(reversed(range(stages)), key=lambda at: counts[at] * block + ends[at])] += 1
    return counts
