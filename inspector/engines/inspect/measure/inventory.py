"""The storages that take part in one trial's forward, and which of them its backward keeps."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.measure.trial import Trial
from inspector.runtime.tensors import (
    allocated_bytes,
    dtype_name,
    layout_of,
    parts_of,
    saved_tensors,
    shape_of,
    stashed_tensors,
    walk_graph,
)
from inspector.simulation.costs import Keep, LocalStorage
from inspector.torch_compat.autograd import GradFn
from inspector.torch_compat.calls import never_compiled
from inspector.torch_compat.tensors import is_fake, is_wrapper, storage_key, storage_key_of


class MismatchError(Exception):
    """The snippet did not do what the recorded call did."""


class LocalStorages:
    """Numbers the storages of a trial, without keeping any alive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers: dict[int, int] = {}
        self._references: list[weakref.ref[UntypedStorage]] = []
        self.all: list[LocalStorage] = []

    def of(self, tensor: Tensor, role: str, position: int = 0) -> list[int]:
        return [
            self.add(
                part.untyped_storage(),
                LocalStorage(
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

    def add(self, storage: UntypedStorage, local: LocalStorage) -> int:
        key = storage_key(storage)
        known = self._numbers.get(key)
        # `resize_` and `out=` put a new, larger allocation behind an operand's storage object.
        if known is None or not self.is_alive(known) or local.nbytes > self.all[known].nbytes:
            self._numbers[key] = len(self.all)
            self._references.append(weakref.ref(storage))
            self.all.append(local)
        return self._numbers[key]

    def find(self, tensor: Tensor) -> int | None:
        """The number of a dense tensor's storage, if it has one already."""
        is_dense = layout_of(tensor).kind == "dense"
        number = self._numbers.get(storage_key_of(tensor)) if is_dense else None
        return number if number is not None and self.is_alive(number) else None

    def add_twin(self, tensor: Tensor, number: int) -> Callable[[], object]:
        """Give this number to another storage over the same memory. Returns what undoes it."""
        key = storage_key_of(tensor)
        self._numbers[key] = number
        return functools.partial(self._numbers.pop, key, None)

    def is_alive(self, number: int) -> bool:
        return self._references[number]() is not None

    def size(self, numbers: Iterable[int]) -> int:
        return sum(self.all[n].nbytes for n in numbers if self.all[n].role != "operand")


class Inventory:
    """What a trial makes and keeps, numbered alike in each trial. Close it before the trial."""

    def __init__(self, job: NodeJob, device: torch.device) -> None:
        self._job = job
        self._aliases: list[weakref.ref[Tensor]] = []
        self.hooked = job.live is None or job.live.allows_hooks
        self.locals = LocalStorages(device)
        self.outputs: set[int] = set()
        self.keeps: dict[int, Keep] = {}
        self.saved_by: dict[GradFn, set[int]] = {}
        self.on_context: set[int] = set()
        self.hook_only: set[int] = set()  # saved, but by no autograd node: a checkpoint's inputs
        self._aliases_of: dict[int, list[weakref.ref[Tensor]]] = collections.defaultdict(list)

    def run(
        self,
        trial: Trial,
        mark: Callable[[], None] = lambda: None,
        unpack: Callable[[Tensor], Tensor] = lambda alias: alias,
    ) -> None:
        """Run the trial's forward, between two marks."""
        self._number_operands(trial)
        hooks = torch.autograd.graph.saved_tensors_hooks(self._alias, unpack)
        with hooks if self.hooked else contextlib.nullcontext():
            mark()
            trial.run()
            mark()
        trial.find_outputs()
        self._number_outputs(trial)
        self._find_keeps(trial)

    def abandon(self, trial: Trial, outputs: frozenset[int]) -> None:
        """Drop these outputs' histories. What goes with them is kept for them alone."""
        trial.roots = [None if i in outputs else root for i, root in enumerate(trial.roots)]
        self.saved_by = {
            node: self.saved_by[node] for node in walk_graph(trial.roots, trial.first_grad_fn)[0]
        }
        for number in self.hook_only - self.still_saved():
            self.keeps[number] = self.keeps[number]._replace(outputs=outputs)
            self.hook_only.remove(number)

    def still_saved(self) -> set[int]:
        """The locals that the pack hook saw, and that autograd still keeps."""
        return {number for number, aliases in self._aliases_of.items() if any(map(_lives, aliases))}

    def close(self) -> None:
        self.saved_by.clear()

    def save_positions(self) -> dict[int, list[int]]:
        """By local, which calls of a pack hook get it, counted from 0."""
        positions = collections.defaultdict(list)
        for position, reference in enumerate(self._aliases):
            alias = reference()
            for number in () if alias is None else self.locals.of(alias, "internal"):
                positions[number].append(position)
        return positions

    def kept_tensors(self) -> dict[int, list[Tensor]]:
        """By local, the very objects that backward will read."""
        tensors = [alias for reference in self._aliases if (alias := reference()) is not None]
        for node in self.saved_by:
            tensors += (*saved_tensors(node), *stashed_tensors(node))
        # Backward reads a wrapper through the tensors inside it.
        tensors = [p for t in tensors for p in (parts_of(t) if is_wrapper(t) else [t])]
        by_local = collections.defaultdict(list)
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            for number in self.locals.of(tensor, "internal"):
                by_local[number].append(tensor)
        return by_local

    @never_compiled
    def _alias(self, tensor: Tensor) -> Tensor:
        """An alias to save: it is free, shows what is saved, and survives emptying `.data`."""
        alias = tensor.detach()
        self._aliases.append(weakref.ref(alias))
        return alias

    def _number_operands(self, trial: Trial) -> None:
        for position, operand in enumerate(trial.operands):
            if operand.tensor is not None:
                self.locals.of(operand.tensor, "operand", position)
            elif operand.storage is not None:
                self.locals.add(
                    operand.storage, LocalStorage("operand", position, 0, operand.storage.nbytes())
                )

    def _number_outputs(self, trial: Trial) -> None:
        expected = self._job.call.outputs
        if len(trial.outputs) != len(expected):
            raise MismatchError(f"it gave {len(trial.outputs)} tensors, not {len(expected)}")
        for position, (output, spec) in enumerate(zip(trial.outputs, expected, strict=True)):
            if not parts_of(output):
                raise MismatchError(f"it gave a {output.layout} tensor, whose memory is hidden")
            if is_fake(output):
                raise MismatchError("it still depends on tensors that have no memory")
            known = len(self.locals.all)
            self.locals.of(output, "output", position)
            self.outputs.update(range(known, len(self.locals.all)))
            layout = layout_of(output)
            found = (layout.shape, layout.order, layout.dtype, len(self.locals.all) > known)
            wanted = (spec.layout.shape, spec.layout.order, spec.layout.dtype, spec.is_new)
            if found != wanted and spec.base_of is None:
                raise MismatchError(
                    f"its output's shape, strides, dtype and novelty were {found}, not {wanted}"
                )

    def _find_keeps(self, trial: Trial) -> None:
        def numbers(tensors: Iterable[Tensor]) -> set[int]:
            return {number for tensor in tensors for number in self.locals.of(tensor, "internal")}

        for reference in self._aliases:
            for number in () if (alias := reference()) is None else numbers([alias]):
                self._aliases_of[number].append(reference)
        seen_by_hook = set(self._aliases_of)
        outputs_by_root = collections.defaultdict(set)
        for position, root in enumerate(trial.roots):
            if root is not None:
                outputs_by_root[root].add(position)
        needed_by: dict[int, set[int]] = collections.defaultdict(set)
        for root, positions in outputs_by_root.items():
            for node in walk_graph([root], trial.first_grad_fn)[0]:
                if node not in self.saved_by:
                    self.saved_by[node] = numbers(saved_tensors(node))
                stashed = numbers(stashed_tensors(node))
                self.on_context |= stashed
                for number in self.saved_by[node] | stashed:
                    needed_by[number] |= positions
        self.hook_only = seen_by_hook - set(needed_by)
        for number in sorted(seen_by_hook | set(needed_by)):
            # Without hooks, tell a Python scalar, which they never see, by its look.
            local = self.locals.all[number]
            scalar = local.role == "internal" and local.shape == () and local.nbytes == 8
            visible = number in seen_by_hook if self.hooked else not scalar
            outputs = frozenset(needed_by[number]) or None
            self.keeps[number] = Keep(number, outputs, visible and number not in self.on_context)


def _lives(reference: weakref.ref[Tensor]) -> bool:
    return reference() is not None
