"""Each change's phase and each block's category, as far as frames and lifetimes tell."""

from __future__ import annotations

import itertools
from typing import Any

from inspector.loading.snapshots.history import BlockChange, BlockLife, DeviceHistory
from inspector.results.schema import UNKNOWN

# Code with no telling frame, by the phases around it: a loss, say, or a gradient's norm.
_BETWEEN = {
    ("forward", "forward"): "forward",
    ("forward", "backward"): "forward",
    ("backward", "optimizer"): "optimizer",
    ("optimizer", "optimizer"): "optimizer",
}


def phases_of(changes: list[BlockChange]) -> list[Any]:
    told = _told_phases(changes)
    phases: list[Any] = []
    for phase, group in itertools.groupby(told):
        start = len(phases)
        stop = start + len(list(group))
        if phase:
            phases += [phase] * (stop - start)
            continue
        before = phases[-1] if phases else UNKNOWN
        after = told[stop] if stop < len(told) else None
        # Frees belong to what came before them, until something is allocated.
        first = next((at for at in range(start, stop) if not changes[at].is_free), stop)
        phases += [before] * (first - start)
        phases += [_BETWEEN.get((before, after or UNKNOWN), UNKNOWN)] * (stop - first)
    return phases


def _told_phases(changes: list[BlockChange]) -> list[str | None]:
    """The phases that frames tell. With stacks="python", backward's own thread has no frames."""
    told: list[str | None] = []
    latest = None
    for _, is_free, stack in changes:
        is_backward = stack.is_empty and not is_free and latest in ("forward", "backward")
        told.append("backward" if is_backward else stack.phase)
        latest = told[-1] or latest
    return told


class BlockLabels:
    """The phases and categories of a history. A stretch is a run of changes in one phase."""

    def __init__(self, history: DeviceHistory) -> None:
        self._changes = changes = history.changes
        self.phases = phases = phases_of(changes)
        self._stretches = _numbered(phases)
        self._calls = _numbered([(each.stack.op, each.stack.source) for each in changes])
        self._last_backward = max(
            (at for at, p in enumerate(phases) if p == "backward"), default=-1
        )
        # What a failed request leaves behind was not meant to last, unless its phase went on.
        self._cut_short = {
            stretch
            for failure in history.failures
            if failure.position
            for stretch in [self._stretches[failure.position - 1]]
            if (at := history.next_allocation(failure)) is None or self._stretches[at] != stretch
        }
        self._zeroed = {
            self._stretches[block.born]
            for block, is_free, stack in changes
            if is_free and block.born is not None and "zero_grad" in stack.signs
        }

    def category_of(self, block: BlockLife) -> Any:
        """A block's category, by the first rule that applies."""
        made = block.stack.signs
        freed = frozenset() if block.freed is None else self._changes[block.freed].stack.signs
        if block.category:
            return block.category
        if "workspace" in made:
            return "temporary"
        if "moving" in made:
            return "parameter"
        if "new_state" in made:
            return "optimizer_state"
        if "zero_grad" in freed or "accumulate" in made | freed:
            return "gradient"
        if "distributing" in made:  # gathered weights, buckets or shards
            return UNKNOWN
        if "building" in made:
            return "temporary" if "building" in freed else "parameter"
        if self._is_scratch(block):
            return "temporary"
        if "recompute" in made or ("release" in freed and block.born is None):
            return "activation"
        if block.born is not None and self._changes[block.born].stack is block.stack:
            return self._by_lifetime(block, block.born)
        # Only the final state can have its frames.
        if block.stack.phase == "forward" and self._last_backward < 0:
            return "activation"
        return "optimizer_state" if block.stack.phase == "optimizer" and "step" in made else UNKNOWN

    def _by_lifetime(self, block: BlockLife, born: int) -> Any:
        phase, stretch = self.phases[born], self._stretches[born]
        if phase == "forward":
            # What outlasts backward for good may be a workspace, a cache or a lazy weight.
            return UNKNOWN if block.freed is None and born < self._last_backward else "activation"
        if phase == UNKNOWN:
            return UNKNOWN
        if block.freed is not None and self._stretches[block.freed] == stretch:
            return "activation_gradient" if phase == "backward" else "temporary"
        if stretch in self._cut_short:
            return UNKNOWN
        if phase == "optimizer":
            return "optimizer_state" if "step" in block.stack.signs else "temporary"
        # What stays when the gradients go is something else, such as a workspace.
        return UNKNOWN if block.freed is None and stretch in self._zeroed else "gradient"

    def _is_scratch(self, block: BlockLife) -> bool:
        if block.born is None or block.freed is None or not block.stack.op:
            return False
        return self._calls[block.born] == self._calls[block.freed]


def _numbered(values: list[Any]) -> list[int]:
    """For each value, the number of the run of equal ones that it is in."""
    return [number for number, (_, run) in enumerate(itertools.groupby(values)) for _ in run]
