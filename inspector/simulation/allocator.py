"""The model of CUDA's caching allocator: what a request takes, and what is reserved for it.

It rounds a request up, which its settings decide. It then hands over a larger free block whole if
the remainder is not worth splitting off, which its history decides. The rules are those of
`round_size`, `should_split`, `get_free_block` and `try_allocate_expandable_block` in torch's
CUDACachingAllocator.cpp.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from inspector.results.schema import AllocatorRecord
from inspector.results.sizes import round_up

_MIB = 2**20
GRANULE = 512
LARGEST_SMALL = _MIB  # up to here a block is always split. It is also the most that is left on one
SMALL_SEGMENT, _LARGE_SEGMENT = 2 * _MIB, 20 * _MIB  # also the pages of expandable ones
_MIN_OWN_SEGMENT, _SEGMENT_STEP = 10 * _MIB, 2 * _MIB

# The allowance for what history does. `experiments/budgets.py` tests these.
_USUAL_REMAINDER = _MIB // 4
_MARGIN = 4 * _MIB
_REFILLS = 2  # how often each freed tensor's place is taken again
# Bytes that a kernel allocates for itself are taken to be at most so many large and small blocks.
_LARGE_PIECES, _SMALL_PIECES = 4, 8


def in_granules(nbytes: int) -> int:
    """A request as the default settings round it."""
    return round_up(nbytes, GRANULE)


def could_take(nbytes: int, size: int) -> bool:
    """Whether a request can be behind a block of this size, with the default settings."""
    return 0 <= size - nbytes <= GRANULE + LARGEST_SMALL


class Allocator(NamedTuple):
    """The fields of an `AllocatorRecord`, with torch's defaults."""

    roundup_divisions: tuple[int, ...] = (0,)
    expandable_segments: bool = False
    max_split_bytes: int | None = None
    max_non_split_rounding_bytes: int = _LARGE_SEGMENT
    large_segment_bytes: int = _LARGE_SEGMENT
    workspace_bytes: int = 32 * _MIB  # the largest default

    @classmethod
    def of(cls, record: AllocatorRecord | None) -> Allocator:
        return cls(**record) if record else cls()

    def rounded(self, nbytes: int) -> int:
        """The least that a request takes."""
        divisions = self._divisions_up_to(nbytes)[-1]
        if divisions > 1 and nbytes > GRANULE * divisions:
            return round_up(nbytes, (1 << nbytes.bit_length() - 1) // divisions)
        return in_granules(nbytes)

    def most_remainder(self, size: int) -> int:
        """The most that stays on a block of this rounded size."""
        if self.expandable_segments or size <= LARGEST_SMALL:
            return 0
        if self.is_oversize(size):
            largest = (size + self.max_non_split_rounding_bytes - 1) // _SEGMENT_STEP
            return largest * _SEGMENT_STEP - size
        return LARGEST_SMALL

    def most_taken(self, nbytes: int) -> int:
        """The largest block that a request can get."""
        return (size := self.rounded(nbytes)) + self.most_remainder(size)

    def taken_from(self, room: int | None, nbytes: int) -> int:
        """The block that a request gets of a free one with this much room, if that is known."""
        size = self.rounded(nbytes)
        if room is None or room < nbytes:
            return size
        return room if room - size <= self.most_remainder(size) else size

    def is_oversize(self, size: int) -> bool:
        return self.max_split_bytes is not None and size >= self.max_split_bytes

    def segment(self, size: int) -> int:
        """What it asks the driver for, when no free block fits a large request."""
        if size < _MIN_OWN_SEGMENT:
            return self.large_segment_bytes
        return round_up(size, _SEGMENT_STEP)

    def most_rounding(self, nbytes: int) -> int:
        """What rounding can add to a few requests of this total."""
        divisions = [count for count in self._divisions_up_to(nbytes) if count > 1]
        share = nbytes // min(divisions) if divisions else 0
        return share + GRANULE * min(nbytes, _SMALL_PIECES)

    def _divisions_up_to(self, nbytes: int) -> tuple[int, ...]:
        return self.roundup_divisions[: max((nbytes // _MIB).bit_length(), 1)]


class BlockSizes:
    """What a budget counts for each request of one step: its rounded size, and an allowance.

    The worst case is 1 MiB on every large block, which would nearly double the smallest of them. It
    comes about only where free blocks are a little larger than the request. Free blocks mostly have
    the size of one of the step's tensors or segments, so those that fit badly are counted in full,
    and all others at a usual remainder.
    """

    def __init__(self, allocator: Allocator, requests: Mapping[int, int]) -> None:
        """Take in the step's `requests`: how many tensors it has of each size."""
        self.allocator = allocator
        self._requests = sorted(size for size in requests if size > 0)
        self._blocks: collections.Counter[int] = collections.Counter()
        for nbytes, count in requests.items():
            self._blocks[allocator.rounded(nbytes)] += count
        self._free: collections.Counter[int] = collections.Counter()
        for size, count in self._blocks.items():
            if size > LARGEST_SMALL:
                self._free[size] += count
                self._free[allocator.segment(size)] += count
        self._remainders: dict[int, int] = {}

    def counted(self, nbytes: int) -> int:
        """What is counted for one tensor."""
        size = self.allocator.rounded(nbytes)
        if size not in self._remainders:
            self._remainders[size] = self._remainder(size)
        return size + self._remainders[size]

    def counted_unknown(self, nbytes: int) -> int:
        """What is counted for bytes that a call allocates for itself, in unlisted blocks."""
        if nbytes <= 0:
            return nbytes
        allocator = self.allocator
        # Most are a few temporaries of the size of one of the step's tensors.
        for count in range(1, _LARGE_PIECES + 1):
            position = bisect.bisect_right(self._requests, nbytes // count)
            size = self._requests[position - 1] if position else 0
            if (rest := nbytes - count * size) <= nbytes // 100:
                pieces = count * self.counted(size) + rest + allocator.most_rounding(rest)
                return max(pieces, self.counted(nbytes)) + GRANULE * count
        most = nbytes + allocator.most_rounding(nbytes)
        least_piece = allocator.max_split_bytes if allocator.is_oversize(most) else None
        pieces = min(most // (least_piece or 2 * LARGEST_SMALL), _LARGE_PIECES)
        return most + max(pieces, 1) * allocator.most_remainder(most)

    @property
    def margin(self) -> int:
        """What is counted once for the step, since a few blocks can all be worse than usual."""
        short = (
            count * (size + self.allocator.most_remainder(size) - self.counted(size))
            for size, count in self._blocks.items()
        )
        return min(sum(short), _MARGIN)

    def _remainder(self, size: int) -> int:
        most = self.allocator.most_remainder(size)
        if not most or self.allocator.is_oversize(size):
            return most
        # Blocks fill a free one from its start, and the last of them takes what is left.
        fits = [
            (free % size // (free // size), _REFILLS * count * (free // size))
            for free, count in self._free.items()
            if free >= size and free % size <= most
        ]
        total, left = 0, (blocks := max(self._blocks[size], 1))
        for remainder, room in sorted(fits, reverse=True):
            total += max(remainder, _USUAL_REMAINDER) * min(room, left)
            left -= min(room, left)
        return (total + left * _USUAL_REMAINDER) // blocks


class AddressMap:
    """Where the segments and the occupied blocks begin, which tells the sizes of free blocks."""

    def __init__(self, segments: dict[int, int], blocks: list[int]) -> None:
        self._sizes, self._starts, self._blocks = segments, sorted(segments), sorted(blocks)

    def set_segment(self, address: int, size: int | None) -> None:
        """Note a new segment, or with None a freed one."""
        self._sizes[address] = size or 0
        _set_member(self._starts, address, size is not None)

    def set_block(self, address: int, is_occupied: bool) -> None:
        _set_member(self._blocks, address, is_occupied)

    def room_at(self, address: int) -> int | None:
        """The bytes up to the next block or the segment's end. None in an expandable segment."""
        if (start := self._segment_of(address)) is None:
            return None
        following = bisect.bisect_right(self._blocks, address)
        return min([start + self._sizes[start], *self._blocks[following : following + 1]]) - address

    def block_before(self, address: int) -> int:
        """The address of the nearest earlier block in the same segment, or -1."""
        start, position = self._segment_of(address), bisect.bisect_left(self._blocks, address)
        before = self._blocks[position - 1] if position else -1
        return before if start is not None and start <= before else -1

    def _segment_of(self, address: int) -> int | None:
        if not (position := bisect.bisect_right(self._starts, address)):
            return None
        start = self._starts[position - 1]
        return start if address < start + self._sizes[start] else None


def _set_member(ordered: list[int], value: int, is_member: bool) -> None:
    place = slice(bisect.bisect_left(ordered, value), bisect.bisect_right(ordered, value))
    ordered[place] = [value] if is_member else []


class _Segment:
    """An expandable segment. A request takes the smallest gap that fits, or else the end."""

    def __init__(self) -> None:
        self.end = self.highest_end = 0
        self._gaps: list[tuple[int, int]] = []  # sizes and starts, in order
        self._stops: dict[int, int] = {}  # of gaps, by their starts
        self._starts: dict[int, int] = {}

    def take(self, size: int) -> int:
        if (position := bisect.bisect_left(self._gaps, (size, 0))) == len(self._gaps):
            self.end += size
            self.highest_end = max(self.highest_end, self.end)
            return self.end - size
        start = self._gaps[position][1]
        self._open(start + size, self._close(start))
        return start

    def give_back(self, start: int, stop: int) -> None:
        if start in self._starts:
            self._close(start := self._starts[start])
        if stop in self._stops:
            stop = self._close(stop)
        if stop == self.end:
            self.end = start
        else:
            self._open(start, stop)

    def _open(self, start: int, stop: int) -> None:
        if start < stop:
            self._stops[start], self._starts[stop] = stop, start
            bisect.insort(self._gaps, (stop - start, start))

    def _close(self, start: int) -> int:
        del self._starts[stop := self._stops.pop(start)]
        del self._gaps[bisect.bisect_left(self._gaps, (stop - start, start))]
        return stop


class ExpandableAllocator:
    """What is reserved with expandable segments: each stream has a small and a large one."""

    def __init__(self) -> None:
        self._segments: dict[tuple[int, int], _Segment] = collections.defaultdict(_Segment)
        self._blocks: dict[Hashable, tuple[_Segment, int, int]] = {}

    @property
    def reserved_bytes(self) -> int:
        return sum(round_up(each.highest_end, page) for (_, page), each in self._segments.items())

    def allocate(self, key: Hashable, nbytes: int, stream: int) -> None:
        if size := in_granules(nbytes):
            page = SMALL_SEGMENT if size <= LARGEST_SMALL else _LARGE_SEGMENT
            segment = self._segments[stream, page]
            self._blocks[key] = segment, (start := segment.take(size)), start + size

    def free(self, key: Hashable) -> None:
        if block := self._blocks.pop(key, None):
            block[0].give_back(*block[1:])
