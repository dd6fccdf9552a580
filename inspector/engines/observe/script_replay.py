"""Replaying a script's trace piece by piece, and bridging the stretches that have only counters."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import torch

from inspector.engines.observe import annotations as notes
from inspector.engines.observe.allocations import Block, StepLog, TrackedOp
from inspector.engines.observe.counters import Usage
from inspector.engines.observe.replay import Context, Replay
from inspector.results.notices import notice
from inspector.results.schema import UNKNOWN
from inspector.runtime.meters.base import Meter
from inspector.torch_compat.autograd import next_sequence_number
from inspector.torch_compat.profiler import FAILED_ALLOCATION, Entered, Memory

MAX_EVENTS = 300_000  # past these, only what lasts and what is alive at a high point is kept
_UNSEEN = -1  # the address of a block that stands for all that a GPU holds and we have not seen
_OWNED = ("parameter", "buffer", "optimizer_state")
_MIN_FOREIGN_BYTES = 2**20
_JOINS = ("cat", "concat", "concatenate", "vstack", "hstack")


@dataclasses.dataclass
class CountersOnlyInterval:
    """A stretch without detail."""

    watched: set[int]  # the addresses of the tensors that were known as it began
    peak_bytes: int = 0
    peak_step: int = 0
    watched_at_peak: set[int] = dataclasses.field(default_factory=set)


class ScriptReplay(Replay):
    def __init__(self, notebook: notes.RangeAnnotations, meter: Meter) -> None:
        super().__init__(notebook, meter, 0, {})
        self._meter = meter
        self._phases.latest = "setup"
        self._highest = self._foreign_bytes = 0
        self._step_start = 0  # the first event that has no step yet
        self._older: set[Block] = set()  # alive when the latest update ended
        self.refused_at: tuple[int, str | None] | None = None  # a time in the trace, and a line
        self.resident_bytes = 0  # of weights that torch's allocator did not make
        # A tensor that `cat` makes longer again and again is one chain.
        self.chains: dict[Block, object] = {}
        self.carried: set[tuple[str | None, object]] = set()  # line and shape; read by a later step

    @property
    def alive(self) -> Mapping[int, Block]:
        return self._space.alive

    @property
    def other_devices(self) -> set[torch.device]:
        return self._log.other_devices

    @property
    def garbage(self) -> list[Block]:
        return self._garbage

    def feed(self, trace: Iterable[Entered | Memory | None]) -> None:
        first_event, first_block, level = len(self._log.events), len(self._log.blocks), self._level
        super().feed(trace)
        if first_event > MAX_EVENTS and not (self.refused_at and self.refused_at[0] > first_event):
            self._thin_out(first_event, first_block, level)
        if self._device.type == "cpu":
            foreign = [block for block in self.alive.values() if block.maker is None]
            self.resident_bytes = sum(b.nbytes for b in foreign if b.label.category in _OWNED)
            uncounted = sum(block.nbytes for block in foreign) - self.resident_bytes
            self._foreign_bytes = max(self._foreign_bytes, uncounted)

    def assign_step(self, step: int) -> None:
        """To all that has been fed since the last call."""
        self._log.step_starts[self._step_start] = step - 1  # spans count from 0
        self._step_start = len(self._log.events)

    def note_update(self) -> None:
        self._older = set(self.alive.values())
        self.chains = {block: chain for block, chain in self.chains.items() if not block.is_freed}

    def bridge(
        self, blank: CountersOnlyInterval, blocks: Mapping[int, int], watched: set[int], step: int
    ) -> None:
        """Catch up with the allocator's `blocks`. `watched` has the known tensors' addresses."""
        gone = {
            address
            for address, block in self.alive.items()
            if (block.maker and not block.is_pinned and address not in blocks)
            or (
                address not in watched
                if address in blank.watched
                else block.nbytes != blocks.get(address)
            )
        }
        op = _unknown()
        for address in gone - blank.watched_at_peak:
            self._space.free(address, op)
        if blank.peak_bytes > max(self._highest, sum(blocks.values()), self._level):
            self._resize_unseen(blank.peak_bytes - self._level)
            self._resize_unseen(0)
            self.assign_step(blank.peak_step)
        for address in gone & blank.watched_at_peak:
            self._space.free(address, op)
        for address in blocks.keys() - self.alive.keys():
            self._space.allocate(address, blocks[address], op)
        self._resize_unseen(sum(blocks.values()) - self._level)
        self.assign_step(step)
        self._phases.latest = "forward"
        self._makers[False].claim(next_sequence_number(), None)

    def settle(self, usage: Usage) -> None:
        """Another thread may have allocated since the last event."""
        if self._device.type == "cuda":
            if usage.peak_bytes > max(self._highest, usage.end_bytes):
                self._agree_with(usage.peak_bytes)
            self._agree_with(usage.end_bytes)

    def mark_refusal(self, source: str | None) -> None:
        self.refused_at = len(self._log.events), source

    def finish(self) -> StepLog:
        self._hidden_bucket_bytes = 0  # a script is seen from its start, so they are counted
        log = super().finish()
        log.notices.pop(notice("compiled_here"), None)  # as every compiled script does
        uncounted = {b for b in log.blocks if b.maker is None and b.label.category not in _OWNED}
        if self.refused_at:
            time, source = self.refused_at
            self.refused_at = sum(e.block not in uncounted for e in log.events[:time]), source
        kept = list(itertools.accumulate((e.block not in uncounted for e in log.events), initial=0))
        log.step_starts = {kept[index]: step for index, step in log.step_starts.items()}
        log.blocks = [block for block in log.blocks if block not in uncounted]
        log.events = [event for event in log.events if event.block not in uncounted]
        if self._foreign_bytes >= _MIN_FOREIGN_BYTES:
            self._notice("foreign_memory", bytes=self._foreign_bytes)
        for block in log.blocks:  # a model can be built after a transform or a teacher has run
            maker, is_weight = block.maker, block.label.category in ("parameter", "buffer")
            if is_weight and maker and maker.phase == "forward" and not maker.module:
                maker.phase = "setup"
        return log

    @property
    def _level(self) -> int:
        return self._space.level

    def _on_memory(self, event: Memory, context: Context) -> None:
        if event is FAILED_ALLOCATION:
            self.mark_refusal(context.source)
        is_own_gpu = event.device == self._device and self._device.type == "cuda"
        if is_own_gpu and event.address not in self.alive and event.nbytes > 0:
            self._agree_with(event.allocated_bytes - event.nbytes)
        super()._on_memory(event, context)
        if is_own_gpu:
            self._agree_with(event.allocated_bytes)
        self._highest = max(self._highest, self._level)

    def _agree_with(self, allocated_bytes: int) -> None:
        if difference := allocated_bytes - self._level:
            self._resize_unseen(self._unseen_bytes() + difference)

    def _unseen_bytes(self) -> int:
        return self.alive[_UNSEEN].nbytes if _UNSEEN in self.alive else 0

    def _resize_unseen(self, nbytes: int) -> None:
        if max(nbytes, 0) != self._unseen_bytes():
            self._space.free(_UNSEEN, op := _unknown())
            if nbytes > 0:
                self._space.allocate(_UNSEEN, nbytes, op)
        self._highest = max(self._highest, self._level)

    def _of_storages(self, storage_refs: list[notes.StorageRef], context: Context) -> list[Block]:
        for each in storage_refs:
            block = self.alive.get(each.address)
            if block is None and each.device == self._device and each.device.type == "cuda":
                nbytes = self._meter.block_size(each.nbytes)  # another thread has made it
                self._resize_unseen(self._unseen_bytes() - nbytes)
                self._space.allocate(each.address, nbytes, _unknown())
            elif each.role == "computed" and block in self._older and block and block.maker:
                self.carried.add((block.maker.source, block.shape))
        return super()._of_storages(storage_refs, context)

    def _finish(self, op: TrackedOp, differentiable: bool) -> None:
        if op.name in _JOINS and op.made and op.reads:
            longest = max(op.reads, key=lambda block: (block.nbytes, block in self.chains))
            self.chains[op.made[-1]] = self.chains.get(longest) or object()
        super()._finish(op, differentiable)

    def _thin_out(self, first_event: int, first_block: int, level: int) -> None:
        """Drops what the latest piece made and freed, unless it was alive at that piece's peak."""
        log = self._log
        events = log.events[first_event:]
        changes = (
            (-1 if is_free else 1) * block.nbytes * bool(block.maker)
            for _, block, is_free in events
        )
        levels = list(itertools.accumulate(changes, initial=level))
        peak = levels.index(max(levels))
        before, after = events[:peak], events[peak:]
        dropped = set()
        for part in (before, after):
            made = {block for _, block, is_free in part if not is_free}
            dropped |= {block for _, block, is_free in part if is_free and block in made}
        log.events[first_event:] = [event for event in events if event.block not in dropped]
        log.blocks[first_block:] = [b for b in log.blocks[first_block:] if b not in dropped]
        if dropped:
            self._notice("thinned_trace", events=MAX_EVENTS)


def _unknown() -> TrackedOp:
    return TrackedOp(None, None, None, UNKNOWN)
