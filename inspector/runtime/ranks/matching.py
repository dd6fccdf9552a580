"""Finding a collective that one stage calls and another never joins. A played one does not wait."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from inspector.torch_compat.distributed import Collective
from inspector.torch_compat.source_lines import script_line

# A played receiver of objects makes no broadcast or scatter, and barriers do wait.
_COUNTED = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_MAX_STEPS, _MAX_NAMED = 100, 32  # calls of a group in a step. Finding a line is slow


class GroupCalls(NamedTuple):
    members: Sequence[int]  # those that are stages
    total: int
    by_step: Sequence[int]  # the total at each step's end
    lines: Sequence[str]  # each as in "all_reduce at train.py:7"


class CollectiveCounts:
    def __init__(self) -> None:
        self._totals: collections.Counter[str] = collections.Counter()
        self._members: dict[str, list[int]] = {}
        self._lines: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self._steps: list[collections.Counter[str]] = []

    def note(self, call: Collective) -> None:
        if call.kind in _COUNTED:
            self._totals[name := call.group.group_name] += 1
            if name not in self._members:
                self._members[name] = dist.get_process_group_ranks(call.group)
            if self._totals[name] - (self._steps[-1][name] if self._steps else 0) <= _MAX_NAMED:
                self._lines[name][f"{call.kind} at {script_line()}"] = None

    def end_step(self) -> None:
        if len(self._steps) < _MAX_STEPS:
            self._steps.append(self._totals.copy())

    def among(self, stages: Collection[int]) -> dict[str, GroupCalls]:
        found = {}
        for name, ranks in self._members.items():
            if len(members := [rank for rank in stages if rank in ranks]) > 1:
                by_step = [each[name] for each in self._steps]
                found[name] = GroupCalls(members, self._totals[name], by_step, [*self._lines[name]])
        return found


def unmatched_collective(
    calls: Mapping[int, Mapping[str, GroupCalls]], steps: Mapping[int, int]
) -> str | None:
    """A stage that has ended a step must have joined what the others called in the step before."""
    for rank, other in itertools.permutations(calls, 2):
        for name, fields in calls[rank].items():
            members, _, by_step, lines = fields
            before = by_step[: max(steps.get(other, 0) - 1, 0)]
            _, joined, _, theirs = calls[other].get(name, GroupCalls([], 0, [], []))
            if other in members and before and before[-1] > joined:
                line = next((each for each in lines if each not in theirs), lines[-1])
                return (
                    f"Rank {rank} calls {line} in a group with rank {other}, which does not join "
                    f"all its calls ({joined} of {before[-1]}), so the job would hang. Call it on "
                    "every rank of the group, or give it a group of only that stage's ranks."
                )
    return None
