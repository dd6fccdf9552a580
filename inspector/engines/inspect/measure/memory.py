"""Metering one trial, and naming the bytes that the meter counts."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.measure.aliases import AliasWatcher, sole_owner
from inspector.engines.inspect.measure.inventory import Inventory
from inspector.engines.inspect.measure.trial import Leaving, Trial, make_operands
from inspector.runtime.meters.base import Meter, Reading
from inspector.runtime.tensors import is_plain, layout_of, walk_graph
from inspector.simulation.costs import (
    CLOSURE,
    UNDEFINED,
    BackwardContext,
    Changes,
    Cost,
    Gradient,
    Keep,
    LocalStorage,
    Stage,
    layout_bytes,
    peak_of,
)
from inspector.torch_compat.autograd import (
    GradFn,
    is_compiled_node,
    is_recomputed,
    sequence_number,
    wrap_boxed_backward,
)
from inspector.torch_compat.tensors import base_of

_MAX_CHANGES = 4096  # in a stage. More are a long loop's, and would swell the profile


def measure_memory(job: NodeJob, context: BackwardContext, meter: Meter) -> Cost:
    probe = _Probe(job, context, meter)
    with meter.session() as readings, Trial(job, make_operands(job)).opened() as trial:
        probe.observe(trial)
    cost = probe.cost(readings)
    if context.own_casts:
        cost.changes = _changes_with_casts(job, cost, context.own_casts, meter)
    return cost


def _changes_with_casts(job: NodeJob, cost: Cost, casts: frozenset[int], meter: Meter) -> Changes:
    """The changes of a forward that makes its casts on the way, as the model's did."""
    with meter.session() as readings, Trial(job, make_operands(job), casts).opened() as trial:
        meter.mark()
        trial.run()
        meter.mark()
    made = [local.nbytes for local in cost.locals if local.role in ("output", "internal")]
    made += [layout_bytes(job.call.operands[cast].layout) for cast in casts]
    return _changes(readings[0], readings[1], made, [])


@dataclass
class _Interval:
    """What happened between two marks of backward."""

    born: list[int] = field(default_factory=list)
    freed: list[int] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    rank: int | None = None
    # Let go of at its end, though the trial has them for longer.
    returned: list[int] = field(default_factory=list)
    direct: list[Gradient] = field(default_factory=list)


class _Probe:
    def __init__(self, job: NodeJob, context: BackwardContext, meter: Meter) -> None:
        self._job, self._context, self._meter = job, context, meter
        self._inventory = inventory = Inventory(job, meter.device)
        self._locals, self._keeps = inventory.locals, inventory.keeps
        self._savers_left: collections.Counter[int] = collections.Counter()
        self._watched: set[int] = set()
        self._tensors: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._next_tensor = itertools.count(len(job.call.outputs))
        self._intervals: list[_Interval] = []
        self._open = _Interval()
        self._ranks: dict[int, int] = {}  # by sequence number
        self._recomputing: set[GradFn] = set()  # nodes that still need a checkpoint's function
        self._watchers: dict[int, AliasWatcher] | None = None  # by local, while compiled code runs
        # Gradients from one graph of a region to another, each with the interval that let go.
        self._passed: dict[int, _Interval | None] = {}
        self._diverted: list[Tensor] = []
        self._abandoned: list[int] = []  # locals that went with the abandoned outputs
        self._adds_gradients = self._lacked_cache = False

    def observe(self, trial: Trial) -> None:
        """Make five marks for forward, and one more for each interval of backward."""
        meter, inventory = self._meter, self._inventory
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            inventory.run(trial, meter.mark, self._lend)
            numbers = sorted(map(sequence_number, inventory.saved_by), reverse=True)
            self._ranks = {number: rank for rank, number in enumerate(numbers)}
            trial.seed(self._context.incoming, self._number_incoming)
            meter.mark()
            trial.forget(empty_data=inventory.hooked and self._job.call.target.form != "object")
            meter.mark()
            if self._context.abandoned:
                alive = list(filter(self._locals.is_alive, self._keeps))
                inventory.abandon(trial, self._context.abandoned)
                self._abandoned = [n for n in alive if not self._locals.is_alive(n)]
            meter.mark()
            if trial.seeded_roots:
                self._observe_backward(trial)
                self._lacked_cache = trial.lacked_cache

    def _close(self) -> None:
        self._inventory.close()
        self._recomputing.clear()
        self._diverted.clear()
        self._watchers = None

    def _number_incoming(self, position: int, gradient: Tensor) -> Tensor:
        numbers = self._locals.of(gradient, "incoming", position)
        self._watched.update(numbers)
        if position in self._context.exclusive and gradient.numel() and is_plain(gradient):
            gradient = sole_owner(gradient)
            self._locals.add_twin(gradient, numbers[0])
        self._tensors[id(gradient)] = (weakref.ref(gradient), position)
        return gradient

    def _observe_backward(self, trial: Trial) -> None:
        self._watched.update(n for n in self._keeps if self._locals.all[n].role != "operand")
        self._watched = set(filter(self._locals.is_alive, self._watched))
        nodes, exits = walk_graph(trial.seeded_roots, trial.first_grad_fn)
        for node in nodes:
            self._savers_left.update(self._inventory.saved_by[node])
            if is_compiled_node(node):
                wrap_boxed_backward(node, self._lend_all)
        outside = {(None, 0), *exits}
        edges = [edge for node in nodes for edge in node.next_functions if edge not in outside]
        self._adds_gradients = len(set(edges)) < len(edges) or len(trial.seeded_roots) > 1
        self._recomputing = set(filter(is_recomputed, nodes)) if self._job.live else set()

        def finish() -> None:
            accumulated = self._describe(trial.accumulated())
            self._close_interval()
            self._intervals[-1].gradients += accumulated

        trial.backward(finish, None, self._before_node, self._after_node, self._on_direct)

    def _before_node(self, node: GradFn) -> None:
        self._settle_passed()
        self._close_interval()
        self._open.rank = self._ranks[sequence_number(node)]
        self._watchers = {} if is_compiled_node(node) else None

    def _after_node(self, node: GradFn, leaving: Leaving) -> None:
        gradients = self._describe(leaving)
        self._close_interval()
        self._watchers = None
        # The engine frees the node's saved tensors first, and passes its gradients on after.
        self._open.gradients = gradients
        saved = self._inventory.saved_by[node]
        self._savers_left.subtract(saved)
        self._open.freed = self._releasable(n for n in saved if not self._savers_left[n])
        if node in self._recomputing:
            self._recomputing.remove(node)
            if not self._recomputing:
                self._open.freed.append(CLOSURE)

    def _on_direct(self, operand: int, gradient: Tensor) -> None:
        """Note a gradient that goes straight to a leaf. It is kept, so the meter sees no free."""
        self._diverted.append(gradient)
        described = self._describe([(operand, gradient)])[0]._replace(is_direct=True)
        self._open.direct.append(described)
        self._open.returned += (n for n in described.locals if n in self._open.born)
        self._close_interval()

    def _lend_all(self, gradients: list[Any]) -> None:
        for gradient in gradients:
            if gradient is not None and is_plain(gradient) and self._locals.find(gradient) is None:
                number = self._locals.of(gradient, "gradient")[0]
                self._open.born.append(number)
                self._passed[number] = None
        gradients[:] = [each if each is None else self._lend(each) for each in gradients]

    def _lend(self, tensor: Tensor) -> Tensor:
        """A watched twin of a tensor that compiled code may drop while the step shares it."""
        number = self._locals.find(tensor) if self._watchers is not None else None
        if self._watchers is None or number is None or not self._may_be_shared(number):
            return tensor
        if number not in self._watchers:
            on_return = functools.partial(self._on_return, number)
            self._watchers[number] = AliasWatcher(tensor.untyped_storage(), on_return)
        twin = self._watchers[number].twin_of(tensor)
        weakref.finalize(twin.untyped_storage(), self._locals.add_twin(twin, number))
        return twin

    def _may_be_shared(self, number: int) -> bool:
        local = self._locals.all[number]
        is_last_use = self._savers_left[number] <= 1 and number not in self._inventory.on_context
        return local.role != "internal" and is_last_use and local.nbytes > 0

    def _on_return(self, number: int) -> None:
        if self._watchers is not None and number not in self._inventory.still_saved():
            self._open.returned.append(number)
            if number in self._passed:
                self._passed[number] = self._open
            self._close_interval()

    def _settle_passed(self) -> None:
        """Count as shared the passed gradients that outlive their node, and our hook's hold."""
        for number, interval in self._passed.items():
            if interval and self._locals.is_alive(number):
                interval.returned.remove(number)
        self._passed = {}

    def _releasable(self, numbers: Iterable[int]) -> list[int]:
        """The operands among these, whose release is inferred since they outlive the trial."""
        operands = (n for n in numbers if self._locals.all[n].role == "operand")
        return [n for n in operands if n not in self._inventory.on_context]

    def _describe(self, leaving: Leaving) -> list[Gradient]:
        gradients = []
        for operand, tensor in leaving:
            if tensor is None:
                gradients.append(Gradient(operand, (), UNDEFINED, False, next(self._next_tensor)))
                continue
            known = len(self._locals.all)
            numbers = tuple(self._locals.of(tensor, "gradient"))
            self._open.born += range(known, len(self._locals.all))
            if id(tensor) not in self._tensors or self._tensors[id(tensor)][0]() is not tensor:
                self._tensors[id(tensor)] = (weakref.ref(tensor), next(self._next_tensor))
            is_view = base_of(tensor) is not None
            identity = self._tensors[id(tensor)][1]
            gradients.append(Gradient(operand, numbers, layout_of(tensor), is_view, identity))
        return gradients

    def _close_interval(self) -> None:
        self._meter.mark()
        self._watched.update(self._open.born)
        gone = [number for number in self._watched if not self._locals.is_alive(number)]
        self._watched.difference_update(gone)
        self._open.freed += gone
        if self._open.gradients:
            alive = {number for tensor, number in self._tensors.values() if tensor() is not None}
            self._open.gradients = [
                each._replace(is_shared=each.tensor in alive) for each in self._open.gradients
            ]
        if hook_only := self._inventory.hook_only:
            unsaved = hook_only - self._inventory.still_saved()
            self._open.freed += self._releasable(unsaved)
            hook_only -= unsaved
        self._intervals.append(self._open)
        self._open = _Interval()

    def cost(self, readings: list[Reading]) -> Cost:
        """The call's cost, from the meter's readings. The trial must be closed."""
        storages = self._locals
        start, ran, seeded, forgot, abandoned = readings[:5]
        internal = [n for n in self._keeps if storages.all[n].role == "internal"]
        unnamed = (
            ran.requested - start.requested - storages.size([*self._inventory.outputs, *internal])
        )
        lasting = list(filter(storages.is_alive, internal))
        if unnamed < -self._meter.noise:
            # The meter never saw them made: they are constants that the call found somewhere.
            unnamed += storages.size(lasting)
            for number in lasting:
                storages.all[number] = storages.all[number]._replace(nbytes=0)
        # Such as the random state of a checkpoint that no gradient will reach.
        part = min(forgot.requested - abandoned.requested - storages.size(self._abandoned), unnamed)
        if part > self._meter.noise:
            number = len(storages.all)
            storages.all.append(LocalStorage("internal", 0, 0, part))
            self._keeps[number] = Keep(number, self._context.abandoned, checkpointable=False)
            internal, unnamed = [*internal, number], unnamed - part
        cost = Cost(
            storages.all,
            list(self._keeps.values()),
            unnamed=unnamed if unnamed > self._meter.noise else 0,
            changes=_changes(start, ran, self._sizes([*self._inventory.outputs, *internal]), []),
            mem_run=ran.used - start.used,
            mem_fgt=seeded.used - forgot.used,
            overhead_fwd=ran.peak - ran.used,
            context=None if self._lacked_cache else self._context,
            adds_gradients=self._adds_gradients,
        )
        marks = list(itertools.pairwise(readings[4:]))
        for interval, pair, made in zip(self._intervals, marks, self._made(marks), strict=True):
            changes = _changes(*pair, made, self._sizes(interval.freed))
            born, freed = tuple(interval.born), tuple(interval.freed)
            cost.stages.append(Stage(changes, born, freed, (*interval.gradients,), interval.rank))
            if interval.returned or interval.direct:
                returned, direct = tuple(interval.returned), tuple(interval.direct)
                cost.stages.append(Stage(freed=returned, gradients=direct))
        cost.overhead_bwd = _backward_overhead(cost)
        return cost

    def _sizes(self, numbers: Iterable[int]) -> list[int]:
        return [size for n in numbers if n != CLOSURE and (size := self._locals.size([n]))]

    def _made(self, marks: list[tuple[Reading, Reading]]) -> list[list[int]]:
        """The sizes of the locals that each interval allocates. A later one may first show them."""
        made: list[list[int]] = [[] for _ in marks]
        unexplained = []
        for now, (interval, (before, after)) in enumerate(zip(self._intervals, marks, strict=True)):
            unexplained.append(
                after.requested - before.requested + sum(self._sizes(interval.freed))
            )
            for size in self._sizes(interval.born):
                when = next((at for at in range(now, -1, -1) if unexplained[at] >= size), now)
                made[when].append(size)
                unexplained[when] -= size
        return made


def _changes(before: Reading, after: Reading, made: list[int], freed: list[int]) -> Changes:
    """The meter's changes, or else an order of these sizes with the same peak and end."""
    if after.changes is not None and len(after.changes) <= _MAX_CHANGES:
        return after.changes
    peak, net = after.requested_peak - before.requested, after.requested - before.requested
    rest = net - sum(made) + sum(freed)
    rises, falls = [*made, max(rest, 0)], [*(-size for size in freed), min(rest, 0)]
    if (scratch := peak - sum(rises)) >= 0:
        order = [*rises, scratch, -scratch, *falls]
    else:
        order = [*([peak, -peak] if peak > net else []), *falls, *rises]
    return tuple(filter(None, order))


def _backward_overhead(cost: Cost) -> int:
    """The peak of backward on its own, less the gradients that it leaves behind."""
    used = peak = 0
    for stage in cost.stages:
        peak = max(peak, used + peak_of(stage.changes))
        freed = (cost.locals[n] for n in stage.freed if n != CLOSURE and stage.changes)
        used += sum(stage.changes)
        used += sum(local.nbytes for local in freed if local.role in ("incoming", "gradient"))
    return max(peak - sum(local.nbytes for local in cost.locals if local.role == "gradient"), 0)
