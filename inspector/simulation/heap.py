"""Writing down a step's actions, while counting who refers to each allocation."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from inspector.results.schema import Action, KeepRecord


@dataclass(slots=True)
class Allocation:
    nbytes: int
    node: int
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    kind: str = "activation"
    leaf: int | None = None  # the storage in whose `.grad` it ends up
    references: int = 1
    # What to write down when the last reference goes. Set on what autograd's engine holds.
    ending: list[Action] | None = None


class _Request(NamedTuple):
    nbytes: int
    stage: list[Action]
    position: int  # of its action in the stage, which is filled in once its number is known
    keep: int | None = None  # instead of those two, if forward made it


class Heap:
    """The allocations, by number. Any other number is a resident storage, and counts nothing."""

    def __init__(self, first_free_number: int) -> None:
        self._numbers = itertools.count(first_free_number)
        self._keep_numbers: dict[tuple[int, int], int] = {}  # by node and local
        self.allocations: dict[int, Allocation] = {}
        self.alive: dict[int, Allocation] = {}
        self.keeps: list[KeepRecord] = []
        self.stage: list[Action] = []

    def begin_stage(self, stages: list[list[Action]]) -> None:
        self.stage = []
        stages.append(self.stage)

    def allocate(
        self, allocation: Allocation, number: int | None = None, request: _Request | None = None
    ) -> int:
        """Add an allocation, and give its number. The caller owns the first reference."""
        number = next(self._numbers) if number is None else number
        self.alive[number] = self.allocations[number] = allocation
        if allocation.kind != "activation":
            allocation.ending = [("drop", number)]
        if request:
            request.stage[request.position] = ("allocate", number)
        else:
            self.stage.append(("allocate", number))
        return number

    def acquire(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if allocation := self.alive.get(number):
                allocation.references += 1

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if allocation := self.alive.get(number):
                allocation.references -= 1
                if allocation.references == 0:
                    self.stage += self.alive.pop(number).ending or ()

    def drop(self, numbers: list[int]) -> None:
        """Note that Python lets go of these storages."""
        self.stage += (("drop", number) for number in numbers)
        self.release(numbers)

    def keep(self, node: int, local: int, number: int, is_droppable: bool) -> None:
        self._keep_numbers[node, local] = len(self.keeps)
        self.keeps.append((node, number, is_droppable))
        self.acquire([number])

    def keep_of(self, node: int, local: int) -> KeepRecord:
        return self.keeps[self._keep_numbers[node, local]]

    def end_keep(self, node: int, local: int) -> None:
        """End a keep. If backward has passed the tensor on as a gradient, it lasts as that does."""
        keep = self._keep_numbers[node, local]
        allocation = self.alive.get(number := self.keeps[keep][1])
        is_passed_on = allocation and allocation.ending is not None
        (allocation.ending if is_passed_on else self.stage).append(("release", keep))  # type: ignore[union-attr]
        self.release([number])


class Requests:
    """The allocations of one call that have not been matched to a tensor.

    A meter gives no addresses, so a free or a tensor is matched to the latest request of its size.
    """

    def __init__(self, heap: Heap, node: int, lasting_kind: str = "temporary") -> None:
        """Begin a call. `lasting_kind` is for requests that outlast the stage that made them."""
        self._heap, self._node, self._lasting_kind = heap, node, lasting_kind
        self._open: list[_Request] = []

    def add_keep(self, local: int, nbytes: int) -> None:
        """Add bytes that forward kept without a tensor, and that only the meter will see go."""
        self._open.append(_Request(nbytes, [], 0, local))

    def play(self, change: int) -> None:
        """Play an allocation, or if negative a free."""
        if change > 0:
            self._open.append(_Request(change, self._heap.stage, len(self._heap.stage)))
            self._heap.stage.append(("allocate", -1))
        elif change and (request := self._take(-change)):
            self._free(request)

    def claim(self, allocation: Allocation, number: int | None = None) -> int:
        """Allocate a tensor's storage, at the time of its request if there was one."""
        request = self._take(allocation.nbytes) if allocation.nbytes else None
        if request and request.keep is not None:
            self._free(request)
            request = None
        return self._heap.allocate(allocation, number, request)

    def has(self, nbytes: int) -> bool:
        return any(each.nbytes == nbytes for each in reversed(self._open))

    def take_over(self, number: int, stage: list[Action]) -> None:
        """Move a storage's allocation from an earlier stage to this call, which really makes it."""
        nbytes = self._heap.allocations[number].nbytes
        if self.has(nbytes) and (request := self._take(nbytes)):
            stage.remove(("allocate", number))
            request.stage[request.position] = ("allocate", number)

    def close(self, are_freed: bool) -> None:
        for request in self._open:
            if are_freed:
                self._free(request)
            elif request.keep is None:
                self._allocate(request)

    def _take(self, nbytes: int) -> _Request | None:
        """The latest request of this size. Without one, free as many bytes of the latest ones."""
        for position in reversed(range(len(self._open))):
            if self._open[position].nbytes == nbytes:
                return self._open.pop(position)
        while nbytes > 0 and self._open:
            nbytes -= self._open[-1].nbytes
            self._free(self._open.pop())
        self.play(max(-nbytes, 0))
        return None

    def _free(self, request: _Request) -> None:
        if request.keep is None:
            self._heap.release([self._allocate(request)])
        else:
            self._heap.end_keep(self._node, request.keep)

    def _allocate(self, request: _Request) -> int:
        kind = "temporary" if request.stage is self._heap.stage else self._lasting_kind
        return self._heap.allocate(Allocation(request.nbytes, self._node, kind=kind), None, request)
