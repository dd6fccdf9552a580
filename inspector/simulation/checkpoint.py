"""One call of a module under `torch.utils.checkpoint`, without reentry.

It holds the call's inputs until the last of the call's saved tensors is released. It recomputes
when backward first needs one of them, and stops as soon as it has them all.

To a checkpoint around it, it is a call that saves its positional inputs before it runs.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from inspector.results.schema import MatmulRecord, ModuleCallRecord
from inspector.simulation.step import Change, LiveRange, Simulation, levels_of

_RANDOM_STATE_BYTES = 5056  # of the CPU's generator. A GPU's is on the host too
# What checkpointing costs in Python, roughly: for each call, and for each operator if selective.
_CALL_MS, _KERNEL_MS = 0.3, 0.05


class _Matmul(NamedTuple):
    label: str
    node: int
    storage: int
    other_bytes: int
    nbytes: int  # with the others
    ms: float  # 0 if the recomputation stops before it


class Checkpoint:
    _nodes: range

    def __init__(
        self,
        step: Simulation,
        call: ModuleCallRecord,
        written: dict[int, int],
        inner: Sequence[Checkpoint] = (),
    ) -> None:
        self._step, self.call, self._inner = step, call, inner
        self.movable = set(call["arguments"]["movable"])
        self._positional = set(call["arguments"]["positional"])
        self._covered = {index for each in inner for index in each._nodes}
        self._nodes = nodes = range(call["start"], call["stop"])
        savers = [index for index in nodes if step.droppable[index]]
        ends = [end for index in savers for end in step.droppable[index].values()]
        self._end = max([step.starts[nodes.stop], *ends])
        needs = (step.backward_starts[i] for i in savers if i in step.backward_starts)
        self._trigger = min(needs, default=None)

        # An operator saves its operands before it runs, so the last one may not run at all.
        self._reached = self._run = range(0)
        if self._trigger is not None:
            last = savers[-1]
            self._reached = self._run = range(nodes.start, last + 1)
            if last in self._covered or (inner and last < inner[-1]._nodes.start):
                self._reached = self._run = range(nodes.start, inner[-1]._nodes.start)
            elif step.calls[last]["op"] == "checkpoint":  # the model's own
                if step.calls[last]["keywords"].get("use_reentrant") is False:
                    self._reached = self._run = self._run[:-1]
            elif self._saves_early(last):
                self._run = self._run[:-1]
        self._made = [number for index in nodes for number in step.made[index]]
        # Casts that were cached before the call are gone by backward, so it makes them anew.
        casts = step.casts.intersection(itertools.chain(*step.used[nodes.start : nodes.stop]))
        self._casts = sorted(casts.difference(self._made))
        self._takers = collections.defaultdict(list)  # by storage: the inner ones given it
        for each in inner:
            for number in each.call["inputs"]:
                self._takers[number].append(each)
        self._kept_until = {
            number: self._needed_until(number) for number in (*self._made, *self._casts)
        }
        # Whatever a later node keeps is an input of any checkpoint there, and stays.
        self._freeable = {
            number
            for number, until in self._kept_until.items()
            if until > step.least_death[number] and all(i in nodes for i in step.keepers[number])
        }
        self._freeable_bytes = sum(step.sizes[number] for number in self._freeable)
        self._plain_ms = _CALL_MS + sum(self._ms(index) for index in self._run)
        self._plain_ms += sum(self._ms(step.storages[n]["maker"] or 0) for n in self._casts)
        self._plain_ms += sum(each._plain_ms for each in inner)
        on_cpu = step.document["environment"]["device"] == "cpu"
        self._buffer_bytes = step.size_of_unlisted(call["buffer_bytes"])
        self._state_bytes = self._buffer_bytes + _RANDOM_STATE_BYTES * on_cpu

        self._kernels = {i: kernels for i in nodes if (kernels := step.calls[i]["kernels"])}
        self._extra_bytes = {
            i: step.size_of_unlisted(kernels["extra_bytes"]) for i, kernels in self._kernels.items()
        }
        self.can_be_selective = len(self._kernels) == len(nodes) and not self._casts
        self._kernel_count = sum(
            k["count"] * (1 + (i in self._run)) for i, k in self._kernels.items()
        )
        self.matmuls: list[_Matmul] = []
        self.spoiled_labels: set[str] = set()
        for index, kernels in self._kernels.items():
            for record in kernels["products"]:
                self._add_matmul(index, record, written)

    def _ms(self, index: int) -> float:
        return self._step.rows[index]["time_fwd_ms"] or 0.0

    def _needed_until(self, number: int) -> int:
        """The tick at which backward lets go of the recomputation's copy of a storage."""
        keepers = self._step.keepers[number].items()
        ends = [end for i, end in keepers if i in self._nodes and i not in self._covered]
        for each in self._takers.get(number, ()):
            if number in each._positional:
                ends.append(each._input_until(number))
        return max(ends, default=0)

    def _input_until(self, number: int) -> int:
        """The tick at which backward lets go of an input that returns for the recomputation."""
        if self._trigger is None:
            return self._end
        return max(self._trigger + 1, self._needed_until(number))

    def _saves_early(self, index: int) -> bool:
        call, operands = self._step.calls[index], self._step.used[index]
        is_plain = call["is_torch_function"] and not call["written"]
        return is_plain and operands.issuperset(self._step.droppable[index])

    def _add_matmul(self, index: int, record: MatmulRecord, written: dict[int, int]) -> None:
        step, position = self._step, record["output"]
        numbers = () if position is None else step.nodes[index]["outputs"][position][0]
        if len(numbers) != 1 or numbers[0] in written or numbers[0] not in step.born:
            self.spoiled_labels.add(record["label"])
            return
        other = step.size_of_unlisted(record["other_bytes"])
        saved = min(record["ms"], self._ms(index))
        size, saved = step.sizes[numbers[0]] + other, saved if index in self._run else 0.0
        self.matmuls.append(_Matmul(record["label"], index, numbers[0], other, size, saved))

    def _kept(self, keep: Sequence[str]) -> list[_Matmul]:
        return [matmul for matmul in self.matmuls if matmul.label in keep]

    def freeable_bytes(self, keep: Sequence[str]) -> int:
        """The most bytes that it can free, which is if others keep its inputs anyway."""
        step = self._step
        cached = sum(
            matmul.nbytes
            for matmul in self._kept(keep)
            if matmul.storage in self._freeable or step.death[matmul.storage] < self._end
            if all(index in self._nodes for index in step.keepers[matmul.storage])
        )
        return self._freeable_bytes - cached - self._state_bytes

    def time_ms(self, keep: Sequence[str]) -> float:
        selective = _KERNEL_MS * self._kernel_count if keep else 0
        return self._plain_ms + selective - sum(matmul.ms for matmul in self._kept(keep))

    def transfer_ms(self, bytes_per_second: float) -> float:
        """The time that offloading adds. Only the copy to the host runs beside forward."""
        nbytes = sum(self._step.storages[number]["bytes"] for number in self.movable)
        one_way = 1000 * nbytes / bytes_per_second
        return one_way + max(one_way - sum(map(self._ms, self._nodes)), 0)

    def add_to(self, change: Change, keep: Sequence[str], offload: bool = False) -> None:
        """Add this checkpoint to a change. `keep` labels the matmuls that are not recomputed."""
        step, kept, trigger = self._step, self._kept(keep), self._trigger
        change.calls.append(self._nodes)
        extras = [LiveRange(step.starts[self._nodes.start], self._end, self._state_bytes)]
        moved = self.movable if offload else set()
        for number in self.call["inputs"]:
            if number in step.born and number not in moved:
                change.hold(number, self._end)
        inside = Change()
        for each in self._inner:
            each.add_to(inside, ())
            for number in set(each.call["inputs"]).difference(each._positional) & step.born.keys():
                change.hold(number, each._end)
        extras += inside.extras
        recomputations = dict(inside.recomputations)
        for matmul in kept:
            until = trigger if trigger is not None and matmul.node in self._run else self._end
            change.hold(matmul.storage, until)
            extras.append(LiveRange(step.starts[matmul.node], until, matmul.other_bytes))
        selective = [
            LiveRange(step.starts[index], step.starts[index + 1], nbytes)
            for index, nbytes in self._extra_bytes.items()
            if keep
        ]
        if trigger is not None:
            again = [
                LiveRange(trigger, until, step.sizes[number])
                for number, until in self._kept_until.items()
                if until > trigger
            ]
            again.append(LiveRange(trigger, self._end, self._buffer_bytes))
            extras += again
            peak = self._recomputation_peak(kept, selective) + self._lead(trigger)
            above = peak + self._state_bytes - sum(extra.nbytes for extra in again)
            above -= sum(extra.nbytes for extra in inside.extras if extra.start == trigger)
            recomputations[trigger] = max(above, recomputations.get(trigger, above))
            extras += (
                LiveRange(trigger, self._input_until(n), step.sizes[n]) for n in sorted(moved)
            )
        change.recomputations += recomputations.items()
        change.extras += (extra for extra in (*extras, *selective) if extra.nbytes)

    def _lead(self, trigger: int) -> int:
        """What the first node's backward may allocate before it needs a saved tensor."""
        step = self._step
        position = step.position_at(trigger)
        index = step.schedule[position][0]
        if step.calls[index]["op"] == "checkpoint":  # it recomputes first, and so needs its inputs
            return sum(
                step.sizes[n] for numbers, _ in step.nodes[index]["outputs"] for n in numbers
            )
        first_release = min(step.droppable[index].values())
        last = min(step.stage_at(first_release) - 1, step.stage_at(step.starts[position + 1] - 1))
        ticks = [trigger, *step.stage_starts[step.stage_at(trigger) : last + 1]]
        return int(step.levels[ticks].max() - step.levels[trigger])

    def _recomputation_peak(self, kept: list[_Matmul], selective: list[LiveRange]) -> int:
        """The peak of the recomputation, which repeats forward with the kept matmuls there."""
        step = self._step
        ticks = range(step.starts[self._reached.start], step.starts[self._reached.stop])
        cached = {matmul.storage: matmul for matmul in kept if matmul.node in self._run}
        numbers = [number for index in self._reached for number in step.temporaries[index]]
        numbers += (number for index in self._run for number in step.made[index])
        lives = [
            LiveRange(0 if n in cached else step.born[n], self._death(n), step.sizes[n])
            for n in numbers
        ]
        others = sum(matmul.other_bytes for matmul in cached.values())
        casts = sum(step.sizes[number] for number in self._casts)
        states = sum(each._state_bytes for each in self._inner)
        return int(levels_of([*lives, *selective], ticks).max(initial=0)) + others + casts + states

    def _death(self, number: int) -> int:
        """When a storage dies in a recomputation, where inner checkpoints save only inputs."""
        if number in self._takers:
            return self._step.end
        return self._step.death_without(number, self._covered)
