"""Making a played rank the busiest of those that share a model's experts.

Experts show as a selection such as `topk`, an exchange of counts, and then an all-to-all of tokens.
In an uneven step, an emulated GPU's routers favour this rank's experts. The other ranks are its
twins and do the same, so the script works out every count itself, and a capacity still limits them.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

from inspector.emulation.values.routers import Favour, Selection
from inspector.jobs.job import DEFAULT_IMBALANCE
from inspector.results.notices import Notice, notice
from inspector.results.schema import Environment
from inspector.torch_compat.distributed import Collective

_MAX_EXPERTS, _MAX_COUNTS = 4096, 65_536
_COPIES = 16  # of the tokens that arrive: a guess at what experts make of them, if no step ends
_SAME = 1.02  # two loads that are this close differ by rounding
_SHORT = 0.9  # of a factor. Below it, the favoured experts may be another rank's


class _Placing(enum.Enum):
    """Which experts a rank has. Only the tokens that arrive can tell."""

    IN_BLOCKS = enum.auto()
    IN_TURN = enum.auto()


class _Load(NamedTuple):
    """The most that an all-to-all has carried, in elements for each of the router's rows."""

    received: float = 0
    sent: float = 0
    rows: int = 0

    def joined(self, other: _Load) -> _Load:
        return _Load._make(map(max, self, other))


def is_count_exchange(call: Collective) -> bool:
    """Whether ranks may be telling each other how many tokens they will send."""
    is_shared = call.kind in ("all_to_all", "all_gather")
    if not (is_shared or (call.kind == "all_reduce" and not call.is_sum)):
        return False
    counts = call.read()
    return sum(map(torch.numel, counts)) <= _MAX_COUNTS and all(
        each.dtype in (torch.int64, torch.int32) for each in counts
    )


def carries_tokens(call: Collective) -> bool:
    """Eight-bit floats are sent as bytes."""
    return call.kind == "all_to_all" and all(
        each.is_floating_point() or each.dtype is torch.uint8 for each in call.read()
    )


class Routing:
    """The first step is even, and shows the experts. Choices change only between steps, because a
    checkpoint's recomputation has to repeat them."""

    def __init__(self) -> None:
        self.imbalance = DEFAULT_IMBALANCE
        self.is_uneven = False  # the running step
        self.even_peak_bytes: int | None = None  # of a steady step
        self._selections: dict[int, Selection] = {}  # since tokens were sent, by their options
        self._has_counted = self._has_splits = False
        self._routers: dict[int, tuple[int, int]] = {}  # by its options: our rank, and how many
        self._placing, self._wanted = _Placing.IN_BLOCKS, 1.0
        self._even, self._uneven = _Load(), dict[_Placing, _Load]()
        self._lasting_bytes: int | None = None  # beside the step's first tokens
        self._steady_rows = 0  # of a script's second even step, whose batch may be another
        self._passing_bytes = 0  # the most that an even step has added to those

    @property
    def has_experts(self) -> bool:
        """Whether a step has shown some that are to get an imbalance."""
        return bool(self._routers) and self.imbalance > 1

    @property
    def has_missed_largest(self) -> bool:
        """Whether the largest batch so far has only been routed evenly."""
        has_run_out = self._wanted > 1 and not self._uneven
        return self.has_experts and not has_run_out and self._even.rows > _SAME * self._best().rows

    @property
    def wants_another_try(self) -> bool:
        """Whether the uneven step has fallen short, and the experts may be placed otherwise."""
        has_several = any(options > ranks for options, (_, ranks) in self._routers.items())
        return has_several and len(self._uneven) == 1 and self._factor() < _SHORT * self._wanted

    def begin_step(self, is_uneven: bool) -> None:
        self._selections, self._has_counted, self._lasting_bytes = {}, False, None
        self.is_uneven = is_uneven and self.has_experts
        if self.is_uneven and not self._uneven:
            torch.cuda.empty_cache()  # these blocks are too small from now on, and would add up
        if self.wants_another_try:
            self._placing = _Placing.IN_TURN
        elif self._uneven:
            self._placing = max(self._uneven, key=lambda each: self._uneven[each].received)

    def end_scripts_step(self, peak_bytes: int | None) -> None:
        """A script may have few steps, so its second is uneven. One later step is even again."""
        if not self.is_uneven and self._lasting_bytes is not None:
            self._passing_bytes = max(self._passing_bytes, (peak_bytes or 0) - self._lasting_bytes)
            self.even_peak_bytes = peak_bytes if self._uneven else None
        is_even_due = bool(self._uneven) and self.even_peak_bytes is None
        self.begin_step(self.wants_another_try or not is_even_due)

    def favour_for(self, selection: Selection) -> Favour | None:
        if selection.options > _MAX_EXPERTS or selection.rows == 1:
            return None
        self._selections[selection.options], self._has_counted = selection, False
        if not (self.is_uneven and selection.options in self._routers):
            return None
        rank, ranks = self._routers[selection.options]
        share = selection.options // ranks
        own = range(rank * share, (rank + 1) * share)
        if self._placing is _Placing.IN_TURN:
            own = range(rank, selection.options, ranks)
        self._wanted = min(self.imbalance, selection.highest_factor(share))
        return Favour(own, self._wanted)

    def note_collective(self, call: Collective) -> None:
        if not self._selections or call.group.size() == 1:
            return
        if is_count_exchange(call):
            self._has_counted = True
        elif carries_tokens(call):
            selections, self._selections = self._selections.values(), {}
            routers = [each for each in selections if each.options % call.group.size() == 0]
            if routers and self._has_counted:
                self._note_tokens(call, routers)

    def _note_tokens(self, call: Collective, routers: list[Selection]) -> None:
        allocated = torch.cuda.memory_allocated(call.device)
        self._lasting_bytes = self._lasting_bytes or allocated
        self._has_splits |= call.has_splits
        rows = max(each.rows for each in routers)
        received, sent = (sum(map(torch.numel, side)) for side in (call.written(), call.read()))
        load = _Load(received / rows, sent / rows, rows)
        if self.is_uneven:
            self._uneven[self._placing] = load.joined(self._uneven.get(self._placing, _Load()))
            return
        self._even = load.joined(self._even)
        self._steady_rows = max(self._steady_rows, rows) if self._uneven else 0
        passing = allocated - self._lasting_bytes + _COPIES * call.written()[0].nbytes
        self._passing_bytes = max(self._passing_bytes, passing)
        for each in routers:
            self._routers.setdefault(each.options, (call.group.rank(), call.group.size()))

    def _best(self) -> _Load:
        return max(self._uneven.values(), default=_Load())

    def _factor(self) -> float:
        """How many times its even share has arrived."""
        if not self._uneven:  # memory has run out before any could
            return self._wanted
        factor = self._best().received / (self._even.received or 1)
        return self._wanted if factor * _SAME >= self._wanted else factor

    def facts(self) -> Environment:
        if (factor := self._factor()) < min(_SAME, self._wanted) or factor <= 1:
            return {}
        rows = sorted([self._steady_rows, self._best().rows])
        is_comparable = self.even_peak_bytes and (rows[1] <= _SAME * rows[0] or not all(rows))
        peak = {"even_peak_bytes": self.even_peak_bytes} if is_comparable else {}
        return {"imbalance": round(factor, 2), **peak}

    def notices(self) -> list[Notice]:
        facts = self.facts()
        stated = [notice("uneven_routing", factor=facts["imbalance"])] if facts else []
        # A capacity has dropped tokens, or pads them to the same size however they are routed.
        is_capped = self._uneven and (
            not self._has_splits or _SAME * self._best().sent < self._even.sent
        )
        if not self.has_experts or (not self.has_missed_largest and (facts or is_capped)):
            return stated
        most = min(self.imbalance, max(ranks for _, ranks in self._routers.values()))
        allowance = int((most - 1) * self._passing_bytes)
        return [*stated, notice("even_routing", factor=most, missing_bytes=allowance)]
