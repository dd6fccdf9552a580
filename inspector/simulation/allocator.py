"""How many bytes CUDA's caching allocator takes for a request.

It rounds a request up, which its settings decide. It then hands over a larger free block whole if
the remainder is not worth splitting off, which its history decides. The rules are those of
`round_size`, `should_split` and `get_free_block` in torch's CUDACachingAllocator.cpp.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Mapping
from typing import NamedTuple

from inspector.results.schema import AllocatorRecord
from inspector.results.sizes import round_up

_MIB = 2**20
_GRANULE = 512
_LARGEST_SMALL = _MIB  # up to here a block is always split. It is also the most that is left on one
_MIN_OWN_SEGMENT, _SEGMENT_STEP = 10 * _MIB, 2 * _MIB

# The allowance for what history does. `experiments/budgets.py` tests these.
_USUAL_REMAINDER = _MIB // 4
_MARGIN = 4 * _MIB
_REFILLS = 2  # how often each freed tensor's place is taken again
# Bytes that a kernel allocates for itself are taken to be at most so many large and small blocks.
_LARGE_PIECES, _SMALL_PIECES = 4, 8


class Allocator(NamedTuple):
    """The fields of an `AllocatorRecord`, with torch's defaults."""

    roundup_divisions: tuple[int, ...] = (0,)
    expandable_segments: bool = False
    max_split_bytes: int | None = None
    max_non_split_rounding_bytes: int = 20 * _MIB
    large_segment_bytes: int = 20 * _MIB
    workspace_bytes: int = 32 * _MIB  # the largest default

    @classmethod
    def of(cls, record: AllocatorRecord | None) -> Allocator:
        return cls(**record) if record else cls()

    def rounded(self, nbytes: int) -> int:
        """The least that a request takes."""
        divisions = self._divisions_up_to(nbytes)[-1]
        if divisions > 1 and nbytes > _GRANULE * divisions:
            return round_up(nbytes, (1 << nbytes.bit_length() - 1) // divisions)
        return round_up(nbytes)

    def most_remainder(self, size: int) -> int:
        """The most that stays on a block of this rounded size."""
        if self.expandable_segments or size <= _LARGEST_SMALL:
            return 0
        if self.is_oversize(size):
            largest = (size + self.max_non_split_rounding_bytes - 1) // _SEGMENT_STEP
            return largest * _SEGMENT_STEP - size
        return _LARGEST_SMALL

    def most_taken(self, nbytes: int) -> int:
        """The largest block that a request can get."""
        return (size := self.rounded(nbytes)) + self.most_remainder(size)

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
        return share + _GRANULE * min(nbytes, _SMALL_PIECES)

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
        """`requests` says how many tensors of each size the step has."""
        self.allocator = allocator
        self._requests = sorted(size for size in requests if size > 0)
        self._blocks: collections.Counter[int] = collections.Counter()
        for nbytes, count in requests.items():
            self._blocks[allocator.rounded(nbytes)] += count
        self._free: collections.Counter[int] = collections.Counter()
        for size, count in self._blocks.items():
            if size > _LARGEST_SMALL:
                self._free[size] += count
                self._free[allocator.segment(size)] += count
        self._remainders: dict[int, int] = {}

    def counted(self, nbytes: int) -> int:
        """For one tensor."""
        size = self.allocator.rounded(nbytes)
        if size not in self._remainders:
            self._remainders[size] = self._remainder(size)
        return size + self._remainders[size]

    def counted_unknown(self, nbytes: int) -> int:
        """For bytes that a call allocates for itself, in blocks that no profile lists."""
        if nbytes <= 0:
            return nbytes
        allocator = self.allocator
        # Most are a few temporaries of the size of one of the step's tensors.
        for count in range(1, _LARGE_PIECES + 1):
            position = bisect.bisect_right(self._requests, nbytes // count)
            size = self._requests[position - 1] if position else 0
            if (rest := nbytes - count * size) <= nbytes // 100:
                pieces = count * self.counted(size) + rest + allocator.most_rounding(rest)
                return max(pieces, self.counted(nbytes)) + _GRANULE * count
        most = nbytes + allocator.most_rounding(nbytes)
        least_piece = allocator.max_split_bytes if allocator.is_oversize(most) else None
        pieces = min(most // (least_piece or 2 * _LARGEST_SMALL), _LARGE_PIECES)
        return most + max(pieces, 1) * allocator.most_remainder(most)

    @property
    def margin(self) -> int:
        """Once for the step, since a few blocks can all be worse than usual."""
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
