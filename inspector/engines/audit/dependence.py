"""Finding out by experiment whether a call's gradients depend on the values that it saved."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from inspector.engines.audit import samples
from inspector.engines.audit.call_runner import CallRunner
from inspector.engines.audit.taint import Flow, TaintPass, UntestableError
from inspector.engines.inspect.measure.inventory import Inventory, MismatchError
from inspector.engines.inspect.measure.schedule import gradient_like
from inspector.engines.inspect.measure.trial import Namespace, Trial
from inspector.results.errors import InspectorError, describe
from inspector.runtime.tensors import is_plain, parts_of, saved_tensors, walk_graph
from inspector.torch_compat.tensors import overrides_off

_ENOUGH_WILD_ELEMENTS, _MAX_WILD_DRAWS = 256, 16
_MAX_TESTED_SINGLY = 4
_MILD: tuple[samples.Distribution, ...] = ("normal", "zero")
_NOT_DENSE = "it saves a tensor that is not dense, which cannot be changed"


class _Change(NamedTuple):
    locals: frozenset[int]
    kind: samples.Distribution
    seed: int = 0


class DependenceTest:
    """Tests whether a call's gradients depend on a saved tensor. Any doubt counts as yes.

    One saved tensor's values can hide the dependence on another's, as a weight of zeros does. So
    there are two backgrounds: what forward saved, and random values in place of all of that.
    A taint pass comes first, and says which tensors can be changed without harm.
    """

    def __init__(self, runner: CallRunner) -> None:
        self._runner = runner
        self._operands: Namespace | None = None
        self._baselines: dict[bool, list[Tensor] | None] = {}  # by whether all is scrambled
        self._flow: Flow | None = None
        self._obstacle: str | None = None
        self._floats: set[int] = set()  # locals
        self.positions: dict[int, list[int]] = {}
        self._alike: dict[int, list[int]] = {}
        self._fewest_elements = _ENOUGH_WILD_ELEMENTS
        gets_gradient = {local.position for local in runner.cost.locals if local.role == "incoming"}
        # Never a broadcast gradient: that of a softmax or a norm would then be zero.
        self._incoming = tuple(
            gradient_like(output.layout) if position in gets_gradient else None
            for position, output in enumerate(runner.job.call.outputs)
        )

    def group_of(self, local: int) -> frozenset[int]:
        """The locals tested together with this one. A recurrent layer has thousands alike."""
        self.flow()
        alike = self._alike.get(local, [])
        return frozenset(alike if len(alike) > _MAX_TESTED_SINGLY else [local])

    def flow(self) -> Flow:
        if self._flow is None and self._obstacle is None:
            try:
                with _failure_explained():
                    self._flow = self._run_taint_pass()
            except UntestableError as error:
                self._obstacle = str(error)
        if self._flow is None:
            raise UntestableError(self._obstacle)
        return self._flow

    def reads(self, group: frozenset[int]) -> bool:
        flow = self.flow()
        if group & (flow.indices | flow.numbers):
            return True
        for local in group & flow.unknown.keys():
            raise UntestableError(flow.unknown[local])
        if self._changes_matter(group):
            return True
        # The model's own values stay in those that are fixed, and may hide a use in this batch.
        hiding = self._floats & (flow.fixed if group & flow.touched else flow.numbers)
        if hiding and self._runner.job.live:
            raise UntestableError(
                "what its backward reads may depend on saved values that cannot safely be changed"
            )
        return False

    def _changes_matter(self, group: frozenset[int]) -> bool:
        """Whether changing these tensors changes a gradient. Mild changes are tried first."""
        if any(self._differs(False, _Change(group, kind)) for kind in _MILD):
            return True
        scrambled = self._baseline(True)
        backgrounds = [] if scrambled is None else [True]
        if scrambled is None or not _is_telling(scrambled):
            backgrounds.append(False)
        draws = min(_ENOUGH_WILD_ELEMENTS // self._fewest_elements, _MAX_WILD_DRAWS)
        for background, seed in itertools.product(backgrounds, range(draws)):
            if self._differs(background, _Change(group, "wild", seed)):
                return True
        # Gradients that were never anything but zero or NaN have shown nothing.
        return not any(_is_telling(each) for each in self._baselines.values() if each is not None)

    def _baseline(self, scrambled: bool) -> list[Tensor] | None:
        if scrambled not in self._baselines:
            try:
                with _failure_explained():
                    self._baselines[scrambled] = self._gradients(scrambled, None)
            except UntestableError:
                if not scrambled:
                    raise
                self._baselines[scrambled] = None
        return self._baselines[scrambled]

    def _differs(self, scrambled: bool, change: _Change) -> bool:
        baseline = self._baseline(scrambled) or []
        try:
            gradients = self._gradients(scrambled, change)
        except (InspectorError, UntestableError):
            raise
        except Exception:
            return True  # it minds the values, or none could be found to try
        return len(gradients) != len(baseline) or not all(map(_same, baseline, gradients))

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[tuple[Trial, Inventory]]:
        """A trial whose forward has run, and whose backward is ready to."""
        runner = self._runner
        if self._operands is None or any(operand.written for operand in runner.job.call.operands):
            self._operands = runner.operands("valid")
        with runner.forward(self._operands) as (trial, inventory):
            with overrides_off():
                _randomize(list(trial.seed(self._incoming).values()))
            yield trial, inventory

    def _run_taint_pass(self) -> Flow:
        with self._seeded() as (trial, inventory):
            with overrides_off():
                self._alike = _saved_alike(inventory)  # all runs save the same
                self.positions = inventory.save_positions()
                kept = inventory.kept_tensors()
                taint_pass = TaintPass(kept)
                for local, tensors in kept.items():
                    if not all(map(is_plain, tensors)):
                        taint_pass.flow.unknown[local] = _NOT_DENSE
                    if any(map(samples.is_real_or_complex, tensors)):
                        self._floats.add(local)
            with taint_pass.watching(walk_graph(trial.seeded_roots, trial.first_grad_fn)[0]):
                _backward(trial)
        return taint_pass.flow

    def _gradients(self, scrambled: bool, change: _Change | None) -> list[Tensor]:
        fixed = self.flow().fixed
        with self._seeded() as (trial, inventory), contextlib.ExitStack() as stack:
            with overrides_off():
                for local, tensors in inventory.kept_tensors().items():
                    if change and local in change.locals:
                        self._change(tensors, change, local, stack)
                    elif scrambled and local not in fixed:
                        _scramble(tensors, local, stack)
            found = _backward(trial)
        with overrides_off():
            return [part.detach() for _, gradient in found for part in parts_of(gradient)]

    def _change(
        self, tensors: list[Tensor], change: _Change, local: int, stack: contextlib.ExitStack
    ) -> None:
        for position, tensor in enumerate(tensors):
            if tensor.numel():
                self._fewest_elements = min(self._fewest_elements, tensor.numel())
                seed = hash((local, change.seed, position)) % 2**32
                other = samples.changed(
                    tensor, change.kind, seed, self._runner.job.live is not None
                )
                if other is None:
                    raise ValueError("no other values are known to be valid")
                stack.enter_context(_swapped(tensor, other))


@contextlib.contextmanager
def _failure_explained() -> Iterator[None]:
    try:
        yield
    except (InspectorError, UntestableError):
        raise
    except Exception as error:
        cause = error if isinstance(error, MismatchError) else f"it raised {describe(error)}"
        raise UntestableError(f"run alone on random values, {cause}") from error


def _backward(trial: Trial) -> list[tuple[int, Tensor]]:
    found: list[tuple[int, Tensor]] = []
    if trial.seeded_roots:
        trial.forget(empty_data=False)
        trial.backward(
            lambda: found.extend(trial.accumulated()),
            after_node=lambda _, leaving: found.extend(
                (operand, each) for operand, each in leaving if each is not None
            ),
        )
    return found


def _saved_alike(inventory: Inventory) -> dict[int, list[int]]:
    """For each local, all that the same kinds of autograd node have saved in the same places."""
    roles = collections.defaultdict(set)
    for node in inventory.saved_by:
        wanted = tuple(following is not None for following, _ in node.next_functions)
        for position, tensor in enumerate(saved_tensors(node)):
            for local in inventory.locals.of(tensor, "internal"):
                roles[local].add((node.name(), wanted, position))
    groups = collections.defaultdict(list)
    for local, places in roles.items():
        if inventory.locals.all[local].role != "operand":
            groups[frozenset(places)].append(local)
    return {local: group for group in groups.values() for local in group}


def _randomize(gradients: list[Tensor]) -> None:
    for position, part in enumerate(part for gradient in gradients for part in parts_of(gradient)):
        if samples.is_real_or_complex(part):
            samples.fill(part, "normal", 1000 + position)


def _scramble(tensors: list[Tensor], local: int, stack: contextlib.ExitStack) -> None:
    for tensor in tensors:
        if is_plain(tensor) and samples.is_real_or_complex(tensor) and tensor.numel():
            other = samples.changed(tensor, "normal", 2000 + local)
            assert other is not None
            stack.enter_context(_swapped(tensor, other))


@contextlib.contextmanager
def _swapped(tensor: Tensor, other: Tensor) -> Iterator[None]:
    """Give a tensor other data for the block. Its own may be the model's, so is never written."""
    own = tensor.data
    try:
        tensor.data = other
        yield
    finally:
        with overrides_off():
            tensor.data = own


def _is_telling(gradients: list[Tensor]) -> bool:
    """Whether a dependence would have shown. With no gradients at all, there is none."""
    finite = all(bool(gradient.sum().isfinite()) for gradient in gradients)
    return finite and (not gradients or any(bool(gradient.any()) for gradient in gradients))


def _same(old: Tensor, new: Tensor) -> bool:
    if old.shape != new.shape:
        return False
    if torch.equal(old, new):
        return True
    if not samples.is_real_or_complex(old) or (old.is_cpu and old.sum().isfinite()):
        return False
    # A GPU adds in a different order each time. The wild values make any real change far larger.
    scale = 0.0 if old.is_cpu else float(old.abs().nan_to_num(0, 0, 0).max())
    slack = 8 * torch.finfo(old.dtype).eps * scale
    return torch.allclose(old, new, rtol=0, atol=slack, equal_nan=True)
