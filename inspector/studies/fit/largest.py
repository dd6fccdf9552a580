"""Finding the largest size that fits: guess it from how memory grows, and run it and the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from inspector.results.errors import InspectorError
from inspector.studies.fit.job import JobOutcome

NEXT_SHARE = 1.03  # of a large size, the next that counts
MAX_SIZE = 2**24
_MAX_INPUT_BYTES = 2**31  # they are made on the host
_MAX_GROWTH = 64  # from one guess to the next


class Largest(NamedTuple):
    size: int  # 0 if none fits
    obstacle: str | None = None  # why the next size fails, if not for lack of memory


def next_size(size: int, share: float = NEXT_SHARE) -> int:
    return max(size + 1, math.ceil(size * share))


def find_largest(
    attempt: Callable[[int], JobOutcome],
    known: Mapping[int, JobOutcome],
    capacity_bytes: int,
    share: float,
    margin: float = 0,
    most: int = MAX_SIZE,
) -> Largest:
    """Find a size that leaves `margin` free while one at most `share` times as large does not.

    `known` has one trial or more, by size. No size above `most` is run.

    Below the usual `share`, its `next_size` is run too, and does not fit either. The allocator can
    fail at one size and fit a larger.
    """
    search = _Search(attempt, capacity_bytes, margin, most)
    for size, trial in sorted(known.items()):
        search.note(size, trial)
    while True:
        low, high = search.bracket()
        if high is None and low >= search.most:
            return Largest(low, "larger inputs were not tried")
        obstacle = search.obstacles.get(high or 0)
        if high is None or high > (low + 1 if obstacle else next_size(low, share)):
            search.run(search.guess(low, high, share))
        elif share < NEXT_SHARE and low and not obstacle and next_size(low) not in search.failed:
            search.run(next_size(low))
        else:
            return Largest(low, obstacle)


class _Search:
    def __init__(
        self, attempt: Callable[[int], JobOutcome], capacity_bytes: int, margin: float, most: int
    ) -> None:
        self._attempt, self._margin = attempt, margin
        self._capacity = (1 - margin) * capacity_bytes
        self._fitting, self.failed = {0}, set[int]()
        self.obstacles: dict[int, str] = {}
        self._peaks: dict[int, int] = {}  # of forward and backward, with what is outside
        self._tries = self._misses = 0  # of the law, which knows nothing of fragmentation
        self.most = self._limit = most

    def bracket(self) -> tuple[int, int | None]:
        low = max(self._fitting)
        return low, min((size for size in self.failed if size > low), default=None)

    def run(self, size: int) -> None:
        try:
            self.note(size, self._attempt(size))
        except InspectorError as error:
            self.failed.add(size)
            self.obstacles[size] = str(error)

    def note(self, size: int, trial: JobOutcome) -> None:
        (self._fitting if trial.leaves(self._margin) else self.failed).add(size)
        if trial.pass_bytes is not None:
            # The allocator gives its cache back to fit, but not to leave a margin.
            cached = (trial.reserved_bytes or 0) - (trial.allocated_bytes or 0)
            beside = trial.outside_bytes + (cached if self._margin else 0)
            self._peaks[size] = trial.pass_bytes + beside
            self._peaks.setdefault(
                0, min(trial.lasting_bytes or 0, trial.pass_bytes) + trial.outside_bytes
            )
        if trial.input_bytes:
            self.most = min(self._limit, max(size, size * _MAX_INPUT_BYTES // trial.input_bytes))

    def guess(self, low: int, high: int | None, share: float) -> int:
        # A little below the law's size should fit, and the size after that should not.
        by_law = (exact := self._by_law()) and math.ceil(exact / math.sqrt(share))
        following = next_size(low, share)
        if (
            exact
            and low <= exact < following
            and (high is None or following < high)
            and not self._misses
        ):
            self._misses += 1
            return min(following, self.most)
        if high is None:
            if by_law is None or by_law <= low:
                self._misses += 1
                by_law = next_size(low, 1 + 0.01 * 2**self._misses) if by_law else 8 * low
            return min(max(by_law, low + 1), _MAX_GROWTH * low, self.most)
        middle = (low + high) // 2
        if by_law is None or high in self.obstacles:
            return middle
        self._tries += 1
        if low < by_law < high:
            return by_law if self._tries <= 3 else middle
        self._misses += 1
        if by_law >= high:  # the answer is a little lower
            return max(min(math.floor(high * (1 - 0.02 * 2**self._misses)), high - 1), middle)
        return min(next_size(low, 1 + 0.005 * 2**self._misses), middle)

    def _by_law(self) -> int | None:
        """Where the line through the two peaks that are nearest to the capacity reaches it."""
        real = [size for size in self._peaks if size]
        sizes = real if len(real) > 1 else list(self._peaks)
        nearest = sorted(sizes, key=lambda size: abs(self._peaks[size] - self._capacity))[:2]
        if len(nearest) < 2:
            return None
        first, second = nearest
        slope = (self._peaks[second] - self._peaks[first]) / (second - first)
        if slope <= 0:
            return None
        return max(math.floor(first + (self._capacity - self._peaks[first]) / slope), 1)
