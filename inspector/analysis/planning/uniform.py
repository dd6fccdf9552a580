"""Plans that treat all blocks of a kind alike, and so need only a few lines of plain PyTorch."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Sequence

from inspector.analysis.planning.options import Choice, Option, Options
from inspector.results.schema import ModuleCallRecord

_MAX_CANDIDATES, _MAX_KINDS = 10, 3
_NORMS = ("BatchNorm", "InstanceNorm")


def _kind_of(module: str, type_name: str) -> tuple[str, str]:
    return re.sub(r"\d+", "*", module), type_name


class UniformSolver:
    """Tries every set of a few kinds of block. A kind is a type and a name without its numbers."""

    def __init__(self, options: Options, offered: Sequence[Option], offload: bool) -> None:
        self._step = step = options.step
        self._types = {row["module"]: row["type"] for row in step.document["modules"]}
        self._options, self._ways = options, [False, True] if offload else [False]
        members = collections.defaultdict(list)
        for module in options.calls:
            members[_kind_of(module, self._types[module])].append(module)
        wanted = {_kind_of(each.module, self._types[each.module]) for each in offered}
        self._kinds = [
            names
            for kind, names in members.items()
            if kind in wanted and all(map(options.is_possible, names))
            if all(self._is_plain(call) for name in names for call in options.calls[name])
        ]

    @functools.cached_property
    def _plans(self) -> list[tuple[int, float, list[Option]]]:
        plans: list[list[Option]] = [[]]
        for offload in self._ways:
            kinds = [[self._options.of(Choice(n, offload=offload)) for n in k] for k in self._kinds]
            kinds.sort(key=lambda kind: -sum(each.freed_bytes(self._step) for each in kind))
            for count in range(1, _MAX_KINDS + 1):
                for some in itertools.combinations(kinds[:_MAX_CANDIDATES], count):
                    chosen = list(itertools.chain(*some))
                    runs = sorted((r.start, r.stop) for each in chosen for r in each.calls)
                    if all(a[1] <= b[0] for a, b in itertools.pairwise(runs)):
                        plans.append(chosen)
        return [
            (int(self._step.levels_under(plan).max()), sum(o.time_ms for o in plan), plan)
            for plan in plans
        ]

    @property
    def lowest(self) -> list[Option]:
        return min(self._plans, key=lambda plan: plan[:2])[2]

    @property
    def least_bytes(self) -> int:
        return min(peak for peak, _, _ in self._plans)

    def quickest(self, limit: int) -> list[Option] | None:
        fitting = [plan for plan in self._plans if plan[0] <= limit]
        return min(fitting, key=lambda plan: plan[1])[2] if fitting else None

    def _is_plain(self, call: ModuleCallRecord) -> bool:
        """Whether the short code is right for it, which copies neither arguments nor buffers."""
        step = self._step
        if call["arguments"]["has_containers"]:
            return False
        for number in set[int]().union(*step.used[call["start"] : call["stop"]]):
            if step.storages[number]["kind"] == "buffer":
                owner = self._types.get(
                    (step.storages[number]["name"] or "").rpartition(".")[0], ""
                )
                is_replaced = call["buffer_bytes"] and number not in call["outputs"]
                is_changed = number in self._options.written or is_replaced
                if is_changed and not any(norm in owner for norm in _NORMS):
                    return False
        return True
