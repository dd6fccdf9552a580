"""Metering one trial, and naming the bytes that the meter counts."""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from inspector import _torch_compat as compat
from inspector._torch_compat import GradFn
from inspector.capture.recording import Job
from inspector.measure.costs import Block, Cost, Gradient, Incoming, Keep, Stage
from inspector.measure.trial import Leaving, Trial, make_operands
from inspector.meters.base import Meter, Reading
from inspector.tensors import (
    allocated_bytes,
    dtype_name,
    find_tensors,
    layout_of,
    parts_of,
    saved_tensors,
    shape_of,
    walk_graph,
)


class MismatchError(Exception):
    """The snippet did not do what the recorded call did."""


def measure_memory(job: Job, incoming: Incoming, meter: Meter) -> Cost:
    probe = _Probe(job, meter)
    with meter.session() as readings, Trial(job, make_operands(job)).opened() as trial:
        probe.observe(trial, incoming)
    return probe.cost(readings)


class _Blocks:
    """Numbers the storages of a trial, without keeping any alive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers: dict[int, int] = {}
        self._references: list[weakref.ref[UntypedStorage]] = []
        self.all: list[Block] = []

    def of(self, tensor: Tensor, role: str, position: int = 0) -> list[int]:
        return [
            self.add(
                part.untyped_storage(),
                Block(
                    role,
                    position,
                    index,
                    allocated_bytes(part, self._device),
                    shape_of(part),
                    dtype_name(part.dtype),
                ),
            )
            for index, part in enumerate(parts_of(tensor))
        ]

    def add(self, storage: UntypedStorage, block: Block) -> int:
        key = compat.storage_key(storage)
        known = self._numbers.get(key)
        # `resize_` and `out=` put a new, larger allocation behind an operand's storage object.
        if known is None or not self.is_alive(known) or block.nbytes > self.all[known].nbytes:
            self._numbers[key] = len(self.all)
            self._references.append(weakref.ref(storage))
            self.all.append(block)
        return self._numbers[key]

    def is_alive(self, number: int) -> bool:
        return self._references[number]() is not None

    def size(self, numbers: Iterable[int]) -> int:
        return sum(self.all[n].nbytes for n in numbers if self.all[n].role != "operand")


@dataclass
class _Interval:
    """What happened between two marks of backward."""

    born: list[int] = field(default_factory=list)
    freed: list[int] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)


class _Probe:
    def __init__(self, job: Job, meter: Meter) -> None:
        self._job, self._meter = job, meter
        self._blocks = _Blocks(meter.device)
        self._aliases: list[weakref.ref[Tensor]] = []
        self._keeps: dict[int, Keep] = {}
        self._outputs: set[int] = set()
        self._saved_by: dict[GradFn, set[int]] = {}
        self._savers_left: collections.Counter[int] = collections.Counter()
        self._on_context: set[int] = set()
        self._watched: set[int] = set()
        self._tensors: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._next_tensor = itertools.count(len(job.call.outputs))
        self._intervals: list[_Interval] = []
        self._open = _Interval()

    def observe(self, trial: Trial, incoming: Incoming) -> None:
        """Make four marks for forward, and one more for each interval of backward."""
        job, meter = self._job, self._meter
        self._number_operands(trial)
        hooked = job.live is None or job.live.allows_hooks
        hooks = torch.autograd.graph.saved_tensors_hooks(self._alias, lambda alias: alias)
        with hooks if hooked else contextlib.nullcontext():
            meter.mark()
            trial.run()
            meter.mark()
        try:
            trial.find_outputs()
            self._number_outputs(trial)
            self._find_keeps(trial, hooked)
            self._number_incoming(trial.seed(incoming))
            meter.mark()
            trial.forget(empty_data=hooked and job.call.target.form != "object")
            meter.mark()
            if trial.seeded_roots:
                self._observe_backward(trial)
        finally:
            self._saved_by.clear()

    def _alias(self, tensor: Tensor) -> Tensor:
        """Saving an alias costs no memory, shows what is saved, and survives emptying `.data`."""
        alias = tensor.detach()
        self._aliases.append(weakref.ref(alias))
        return alias

    def _number_operands(self, trial: Trial) -> None:
        for position, operand in enumerate(trial.operands):
            if operand.tensor is not None:
                self._blocks.of(operand.tensor, "operand", position)
            elif operand.storage is not None:
                self._blocks.add(
                    operand.storage, Block("operand", position, 0, operand.storage.nbytes())
                )

    def _number_outputs(self, trial: Trial) -> None:
        expected = self._job.call.outputs
        if len(trial.outputs) != len(expected):
            raise MismatchError(f"it gave {len(trial.outputs)} tensors, not {len(expected)}")
        for position, (output, spec) in enumerate(zip(trial.outputs, expected, strict=True)):
            if not parts_of(output):
                raise MismatchError(f"it gave a {output.layout} tensor, whose memory is hidden")
            if compat.is_fake(output):
                raise MismatchError("it still depends on tensors that have no memory")
            known = len(self._blocks.all)
            self._blocks.of(output, "output", position)
            self._outputs.update(range(known, len(self._blocks.all)))
            layout = layout_of(output)
            found = (layout.shape, layout.order, layout.dtype, len(self._blocks.all) > known)
            wanted = (spec.layout.shape, spec.layout.order, spec.layout.dtype, spec.is_new)
            if found != wanted and spec.base_of is None:
                raise MismatchError(
                    f"its output's shape, strides, dtype and novelty were {found}, not {wanted}"
                )

    def _find_keeps(self, trial: Trial, hooked: bool) -> None:
        def blocks(tensors: Iterable[Tensor]) -> set[int]:
            return {number for tensor in tensors for number in self._blocks.of(tensor, "internal")}

        seen_by_hook = blocks(alias for ref in self._aliases if (alias := ref()) is not None)
        outputs_by_root = collections.defaultdict(set)
        for position, root in enumerate(trial.roots):
            if root is not None:
                outputs_by_root[root].add(position)
        needed_by: dict[int, set[int]] = collections.defaultdict(set)
        for root, positions in outputs_by_root.items():
            for node in walk_graph([root], trial.first_grad_fn)[0]:
                if node not in self._saved_by:
                    self._saved_by[node] = blocks(saved_tensors(node))
                stashed = blocks(find_tensors(getattr(node, "__dict__", None)))
                self._on_context |= stashed
                for number in self._saved_by[node] | stashed:
                    needed_by[number] |= positions
        for number in sorted(seen_by_hook | set(needed_by)):
            # Without hooks, tell a Python scalar, which they never see, by its look.
            block = self._blocks.all[number]
            scalar = block.role == "internal" and block.shape == () and block.nbytes == 8
            visible = number in seen_by_hook if hooked else not scalar
            outputs = frozenset(needed_by[number]) or None
            self._keeps[number] = Keep(number, outputs, visible and number not in self._on_context)

    def _number_incoming(self, gradients: dict[int, Tensor]) -> None:
        for position, gradient in gradients.items():
            self._watched.update(self._blocks.of(gradient, "incoming", position))
            self._tensors[id(gradient)] = (weakref.ref(gradient), position)

    def _observe_backward(self, trial: Trial) -> None:
        self._watched.update(n for n in self._keeps if self._blocks.all[n].role != "operand")
        self._watched = set(filter(self._blocks.is_alive, self._watched))
        for node in walk_graph(trial.seeded_roots, trial.first_grad_fn)[0]:
            self._savers_left.update(self._saved_by[node])
        walked = set().union(*self._saved_by.values())

        def finish() -> None:
            # What only the pack hook saw, such as a checkpoint's inputs, goes with the last node.
            self._open.freed += self._releasable(set(self._keeps) - walked)
            self._open.gradients += self._describe(trial.accumulated())
            self._close_interval()

        trial.backward(finish, before_node=self._close_interval, after_node=self._after_node)

    def _after_node(self, node: GradFn, leaving: Leaving) -> None:
        gradients = self._describe(leaving)
        self._close_interval()
        # The engine frees the node's saved tensors first, and passes its gradients on after.
        self._open.gradients = gradients
        self._savers_left.subtract(self._saved_by[node])
        self._open.freed = self._releasable(
            n for n in self._saved_by[node] if not self._savers_left[n]
        )

    def _releasable(self, numbers: Iterable[int]) -> list[int]:
        """Operands outlive the trial, so their release is inferred. All others are watched."""
        operands = (n for n in numbers if self._blocks.all[n].role == "operand")
        return [n for n in operands if n not in self._on_context]

    def _describe(self, leaving: Leaving) -> list[Gradient]:
        gradients = []
        for operand, tensor in leaving:
            known = len(self._blocks.all)
            blocks = tuple(self._blocks.of(tensor, "gradient"))
            self._open.born += range(known, len(self._blocks.all))
            if id(tensor) not in self._tensors or self._tensors[id(tensor)][0]() is not tensor:
                self._tensors[id(tensor)] = (weakref.ref(tensor), next(self._next_tensor))
            is_view = compat.base_of(tensor) is not None
            identity = self._tensors[id(tensor)][1]
            gradients.append(Gradient(operand, blocks, layout_of(tensor), is_view, identity))
        return gradients

    def _close_interval(self) -> None:
        self._meter.mark()
        self._watched.update(self._open.born)
        gone = [number for number in self._watched if not self._blocks.is_alive(number)]
        self._watched.difference_update(gone)
        self._open.freed += gone
        self._intervals.append(self._open)
        self._open = _Interval()

    def cost(self, readings: list[Reading]) -> Cost:
        """Call this once the trial is closed."""
        blocks = self._blocks
        start, ran, seeded, forgot = readings[:4]
        internal = [n for n in self._keeps if blocks.all[n].role == "internal"]
        unnamed = ran.requested - start.requested - blocks.size([*self._outputs, *internal])
        lasting = list(filter(blocks.is_alive, internal))
        if unnamed < -self._meter.noise:
            # The meter never saw them made: they are constants that the call found somewhere.
            unnamed += blocks.size(lasting)
            for number in lasting:
                blocks.all[number] = blocks.all[number]._replace(nbytes=0)
        cost = Cost(
            blocks.all,
            list(self._keeps.values()),
            unnamed=unnamed if unnamed > self._meter.noise else 0,
            peak=ran.requested_peak - start.requested,
            mem_run=ran.used - start.used,
            mem_fgt=seeded.used - forgot.used,
            overhead_fwd=ran.peak - ran.used,
        )
        marks = readings[3:]
        for interval, (before, after) in zip(
            self._intervals, itertools.pairwise(marks), strict=True
        ):
            named = blocks.size(interval.born) - blocks.size(interval.freed)
            cost.stages.append(
                Stage(
                    after.requested_peak - before.requested,
                    after.requested - before.requested - named,
                    tuple(interval.born),
                    tuple(interval.freed),
                    tuple(interval.gradients),
                )
            )
        cost.overhead_bwd = _backward_overhead(cost)
        return cost


def _backward_overhead(cost: Cost) -> int:
    """The peak of backward on its own, less the gradients that it leaves behind."""
    used = peak = 0
    for stage in cost.stages:
        peak = max(peak, used + stage.peak)
        used += stage.unnamed_change + sum(cost.blocks[number].nbytes for number in stage.born)
        freed = (cost.blocks[number] for number in stage.freed)
        used -= sum(block.nbytes for block in freed if block.role in ("output", "internal"))
    return max(peak - sum(block.nbytes for block in cost.blocks if block.role == "gradient"), 0)
