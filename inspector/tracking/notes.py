"""What Python knows about a step and the profiler does not, as plain data.

Each note has a range in the profiler's trace, which places it among the allocator's events.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import NamedTuple

from inspector import _torch_compat as compat
from inspector.schema import Category

BACKWARD_OPS = ("backward", "grad")  # the calls that start the engine

_PREFIX = "inspector: "


class Sighting(NamedTuple):
    """A storage, seen through one of its tensors. The address is its own only at that moment."""

    address: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    role: str  # "parameter", "leaf" if another that wants a gradient, "computed", or ""
    borrowed: bool  # NumPy's memory, a mapped file, or another process's


class Label(NamedTuple):
    """What a storage is to its owner."""

    category: Category | None
    parameter: str | None = None
    module: str | None = None
    name: str | None = None  # of a buffer, or of an entry in the optimizer's state


@dataclass(slots=True)
class Call:
    """A torch call or a region, which counts as one op."""

    op: str
    source: str
    sequence: int  # of the first autograd node that it could make
    operands: list[Sighting]
    sealed: bool = False  # it may use weights that are not among its operands
    outputs: list[Sighting] = field(default_factory=list)
    written: list[Sighting] = field(default_factory=list)


class Scope(NamedTuple):
    """A module, or a function that is checkpointed. The calls inside are ops of their own."""

    module: str
    arguments: list[Sighting]  # given only for the outermost module


class Backward(NamedTuple):
    makes_graph: bool


class Labels(NamedTuple):
    entries: list[tuple[Sighting, Label]]


class Accumulated(NamedTuple):
    """The running `AccumulateGrad` has updated a leaf's `.grad`."""

    label: Label
    leaf: list[int]  # addresses
    gradient: list[int]


class Released(NamedTuple):
    """The CPU allocator does not report the freeing of what it allocated before the trace."""

    address: int


Note = Call | Scope | Backward | Labels | Accumulated | Released


class Notebook:
    FIRST_RANGE = f"{_PREFIX}0"

    def __init__(self) -> None:
        self._notes: list[Note] = []
        self.is_open = True

    def during(self, note: Note) -> contextlib.AbstractContextManager[None]:
        if not self.is_open:
            return contextlib.nullcontext()
        number = len(self._notes)
        self._notes.append(note)
        return compat.named_range(f"{_PREFIX}{number}")

    def add(self, note: Note) -> None:
        with self.during(note):
            pass

    def find(self, range_name: str) -> Note | None:
        number = range_name.removeprefix(_PREFIX)
        return None if number == range_name else self._notes[int(number)]

    def clear(self) -> None:
        self._notes.clear()
