"""One device's history as the lives of its blocks.

A history has requested sizes, and the allocator counts whole blocks. It leaves a remainder of up to
1 MiB on a large block, so a block's size follows from where its segment ends and its neighbour
begins.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from inspector.loading.snapshots.records import DeviceRecord, HistoryEntry
from inspector.loading.snapshots.stacks import Stack
from inspector.simulation.allocator import AddressMap, Allocator

_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_FREES = ("free_requested", "free_completed")


@dataclass(slots=True, eq=False)
class BlockLife:
    size: int
    stream: int | None
    stack: Stack  # of its allocation
    category: str | None  # if the file states one
    born: int | None = None  # these two are indices of changes
    freed: int | None = None


class BlockChange(NamedTuple):
    block: BlockLife
    is_free: bool
    stack: Stack


class FailedRequest(NamedTuple):
    entry: HistoryEntry
    position: int  # the number of changes before it
    reserved_bytes: int


class DeviceHistory:
    def __init__(self, device: DeviceRecord, allocator: Allocator) -> None:
        self.blocks: list[BlockLife] = []
        self.changes: list[BlockChange] = []
        self.failures: list[FailedRequest] = []
        self.mismatches = 0  # entries that contradict earlier ones or the final state
        self.is_recorded = bool(device.history)
        self._allocator = allocator
        self._alive: dict[int, BlockLife] = {}
        self._waiting: set[int] = set()  # freed, but another stream may still use them
        self._reserved = device.reserved_bytes - sum(map(_reserving, device.history))
        self.reserved_bytes = self._reserved  # the peak
        self._begin(device)
        for entry in device.history:
            self._replay(entry)
        self._end(device)
        self.allocated_bytes = max(self.levels())  # the peak

    @property
    def older(self) -> list[BlockLife]:
        return [block for block in self.blocks if block.born is None]

    @property
    def fatal_failure(self) -> FailedRequest | None:
        """The last failed request, unless it was caught: an allocation followed it."""
        last = self.failures[-1] if self.failures else None
        return last if last and self.next_allocation(last) is None else None

    def next_allocation(self, failure: FailedRequest) -> int | None:
        """The index of the first change after a failed request that allocates."""
        later = range(failure.position, len(self.changes))
        return next((at for at in later if not self.changes[at].is_free), None)

    def levels(self) -> list[int]:
        """The bytes allocated at the start, and after each change."""
        levels = [sum(block.size for block in self.older)]
        for block, is_free, _ in self.changes:
            levels.append(levels[-1] + (-block.size if is_free else block.size))
        return levels

    def _begin(self, device: DeviceRecord) -> None:
        """Find the blocks that are older than the history: it frees them first, or omits them."""
        first: dict[int, HistoryEntry] = {}
        for entry in device.history:
            if entry.action == "alloc" or entry.action in _FREES:
                first.setdefault(entry.address, entry)
        has_requests = any(entry.action == "free_requested" for entry in device.history)
        freed = {address: entry for address, entry in first.items() if entry.action in _FREES}
        kept = {address: block for address, block in device.blocks.items() if address not in first}
        addresses = sorted({*freed, *kept})
        self._layout = AddressMap(_first_segments(device), addresses)
        for address in addresses:
            if block := kept.get(address):
                is_allocated = block.is_allocated
                life = BlockLife(block.size, block.stream, block.stack, block.category)
            else:
                entry = freed[address]
                is_allocated = entry.action == "free_requested" or not has_requests
                life = BlockLife(self._size(entry), entry.stream, Stack(), entry.category)
            if is_allocated:
                self.blocks.append(life)
                self._alive[address] = life
            else:
                self._waiting.add(address)

    def _replay(self, entry: HistoryEntry) -> None:
        action, address = entry.action, entry.address
        if action == "alloc":
            self._allocate(entry)
        elif action in _FREES:
            if address in self._alive:
                self._free(address, entry.stack)
                self._waiting.add(address)
            elif action == "free_requested" or address not in self._waiting:
                self.mismatches += 1
            if action == "free_completed":
                self._waiting.discard(address)
                self._layout.set_block(address, False)
        elif action == "oom":
            self.failures.append(FailedRequest(entry, len(self.changes), self._reserved))
        else:
            self._reserved += _reserving(entry)
            self.reserved_bytes = max(self.reserved_bytes, self._reserved)
            if action in ("segment_alloc", "segment_free"):
                self._layout.set_segment(address, entry.size if action == "segment_alloc" else None)

    def _allocate(self, entry: HistoryEntry) -> None:
        address = entry.address
        if address in self._alive:
            self._free(address, Stack())
            self.mismatches += 1
        self._waiting.discard(address)
        # An older block may have a remainder that shows only now, by where this one begins.
        if (start := self._layout.block_before(address)) in self._alive:
            before = self._alive[start]
            gap = address - start - before.size
            if before.born is None and 0 < gap <= self._allocator.most_remainder(before.size):
                before.size += gap
        life = BlockLife(self._size(entry), entry.stream, entry.stack, entry.category)
        life.born = len(self.changes)
        self.blocks.append(life)
        self.changes.append(BlockChange(life, False, entry.stack))
        self._alive[address] = life
        self._layout.set_block(address, True)

    def _free(self, address: int, stack: Stack) -> None:
        life = self._alive.pop(address)
        life.freed = len(self.changes)
        self.changes.append(BlockChange(life, True, stack))

    def _size(self, entry: HistoryEntry) -> int:
        return self._allocator.taken_from(self._layout.room_at(entry.address), entry.size)

    def _end(self, device: DeviceRecord) -> None:
        """Take the true size of each block that is still there from the final state."""
        final = {address: block for address, block in device.blocks.items() if block.is_allocated}
        self.mismatches += len(final.keys() ^ self._alive.keys())
        for address in final.keys() & self._alive.keys():
            life = self._alive[address]
            life.size = final[address].size
            # context="state" keeps frames only here.
            if life.stack.is_empty and not final[address].stack.is_empty:
                life.stack = final[address].stack


def _first_segments(device: DeviceRecord) -> dict[int, int]:
    segments = dict(device.segments)
    for entry in reversed(device.history):
        if entry.action == "segment_alloc":
            segments.pop(entry.address, None)
        elif entry.action == "segment_free":
            segments[entry.address] = entry.size
    return segments


def _reserving(entry: HistoryEntry) -> int:
    return _RESERVING.get(entry.action, 0) * entry.size
