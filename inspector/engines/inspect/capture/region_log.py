"""What a region does inside: which tensors it reaches for, and how it differs from others."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from inspector.engines.inspect.capture.registry import Registry
from inspector.engines.inspect.capture.snippet import flat_view
from inspector.results.graph import Graph, Target
from inspector.runtime.tensors import layout_of, shape_of
from inspector.torch_compat.tensors import outside_transforms


class RegionLog:
    def __init__(
        self, graph: Graph, registry: Registry, operands: list[Tensor], module_depth: int
    ) -> None:
        self._graph, self._registry, self._operands = graph, registry, operands
        self._first_storage = len(graph.storages)
        self._module_depth = module_depth
        self._made: set[int] = set()  # ids of tensors
        self._modules: set[str] = set()
        self.calls: list[object] = []  # regions that made equal calls are measured once
        self.outsiders: dict[int, Tensor] = {}  # by id
        self.before_writes: dict[int, Tensor] = {}  # an operand's flat values, by its id
        self.allocated: list[int] = []  # storages

    def note_module(self, name: str, depth: int) -> None:
        """Note that a module is entered, or makes a call, with `depth` modules running."""
        if depth == self._module_depth:
            self._modules.add(name)

    @property
    def only_module(self) -> str | None:
        """The module that does all of the region's work, as in `checkpoint(block, x)`."""
        return next(iter(self._modules)) if len(self._modules) == 1 else None

    def note_operands(self, tensors: list[Tensor]) -> None:
        for wrapped in tensors:
            if id(wrapped) in self._made:
                continue
            tensor = outside_transforms(wrapped)
            is_old = any(
                number < self._first_storage or self._graph.storages[number].kind != "activation"
                for number in self._registry.storages(tensor, "activation")
            )
            # A transform makes views of old storages that no call of ours returns.
            grad_fn = tensor.grad_fn
            if is_old and (tensor is wrapped or not grad_fn or self._registry.slots_of(grad_fn)):
                self.outsiders.setdefault(id(tensor), tensor)

    def note_write(self, tensors: list[Tensor]) -> None:
        """Copy the operands that a write will change, since a replay needs their old values."""
        touched = {s for tensor in tensors for s in self._registry.known_storages(tensor)}
        for operand in self._operands:
            if (
                id(operand) not in self.before_writes
                and layout_of(operand).kind == "dense"
                and touched.intersection(self._registry.known_storages(operand))
            ):
                self.before_writes[id(operand)] = flat_view(operand).clone()

    def note_call(
        self,
        target: Target,
        arguments: Iterable[object],
        operands: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        known = len(self._graph.storages)
        for tensor in outputs:
            self._made.add(id(tensor))
            self._registry.storages(tensor, "activation")
        self.allocated += range(known, len(self._graph.storages))
        flags = [value for value in arguments if type(value) in (bool, float, str)]
        described = [(shape_of(t), t.dtype, t.requires_grad) for t in (*operands, *outputs)]
        self.calls.append((target, *flags, *described))
