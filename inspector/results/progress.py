"""How long work tells its caller how far it has come."""

from collections.abc import Callable
from typing import NamedTuple


class Counting(NamedTuple):
    """A phase that counts what it has done, such as Counting("Measuring", "nodes")."""

    name: str
    unit: str
    estimates_time: bool = False  # only if the units take about equally long


# Called with the phase, how many units are done, and how many there are if that is known.
Progress = Callable[[str | Counting, int, int | None], None]
