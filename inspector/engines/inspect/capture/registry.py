"""Giving storages and gradient slots their numbers, and noting when each goes away.

Nothing here keeps a tensor or an autograd node alive: their lifetimes are what is recorded.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from inspector.results.graph import Graph, Slot, Storage
from inspector.runtime.compiled.origins import FindOrigin
from inspector.runtime.tensors import (
    allocated_bytes,
    dtype_name,
    layout_of,
    parts_of,
    shape_of,
    storages_of,
)
from inspector.torch_compat.autograd import Edge, GradFn, leaf_of
from inspector.torch_compat.calls import never_compiled
from inspector.torch_compat.tensors import base_or_self, storage_key

_TAG, _OWNER = "inspector: slots", "inspector: node"


class _Tag:
    """Rides in an autograd node's metadata, and so dies with it."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.slots: dict[int, int] = {}

    def __del__(self) -> None:
        self.registry.release_slots(list(self.slots.values()))


class Registry:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph = graph
        self._device = device
        self._alive: dict[int, int] = {}
        self._references: list[Any] = []  # by storage number
        self._leaves: dict[int, tuple[int, weakref.ref[Tensor]]] = {}
        self._reported: dict[int, tuple[weakref.ref[torch.UntypedStorage], FindOrigin]] = {}
        self.origins: dict[int, FindOrigin] = {}  # by storage number, of those from compiled code
        self._forward_is_over = False

    def storages(self, tensor: Tensor, kind: str, name: str | None = None) -> tuple[int, ...]:
        """The numbers of a tensor's storages. Any that is new to us is of the given kind."""
        return tuple([self._storage(part, kind, name) for part in parts_of(tensor)])

    def known_storages(self, tensor: Tensor) -> list[int]:
        keys = [storage_key(part.untyped_storage()) for part in parts_of(tensor)]
        return [self._alive[key] for key in keys if key in self._alive]

    def _storage(self, part: Tensor, kind: str, name: str | None) -> int:
        storage = part.untyped_storage()
        key = storage_key(storage)
        if (known := self._alive.get(key)) is not None:
            return known
        if isinstance(base_or_self(part), torch.nn.Parameter) and kind != "buffer":
            kind = "parameter"
        nbytes = allocated_bytes(part, self._device, self._graph.on_meta)
        if kind != "activation" and part.device == self._device:
            nbytes = storage.nbytes()  # a mapped file is resident too
        index = len(self._graph.storages)
        self._graph.storages.append(
            Storage(kind, nbytes, shape_of(part), dtype_name(part.dtype), name, storage.resizable())
        )
        self._alive[key] = index
        if (reported := self._reported.pop(key, None)) and reported[0]() is storage:
            self.origins[index] = reported[1]
        self._references.append(weakref.ref(storage, functools.partial(self._release, key)))
        return index

    def note_origin(self, tensor: Tensor, find: FindOrigin) -> None:
        """Note how to find a storage's origin. It gets no number, as it may soon be gone."""
        for storage in storages_of(tensor):
            key = storage_key(storage)
            if key in self._alive:
                self.origins.setdefault(self._alive[key], find)
            elif key not in self._reported or self._reported[key][0]() is not storage:
                self._reported[key] = (weakref.ref(storage), find)

    def live_storage(self, index: int) -> torch.UntypedStorage | None:
        return self._references[index]()

    def renew_if_resized(self, tensor: Tensor) -> bool:
        """Forget a storage that `resize_` or `out=` has reallocated. True if there is one."""
        grew = False
        for part in parts_of(tensor):
            key = storage_key(part.untyped_storage())
            known = self._alive.get(key)
            size = allocated_bytes(part, self._device, self._graph.on_meta)
            if known is not None and size > self._graph.storages[known].nbytes:
                self._references[known] = lambda: None
                self._release(key)
                grew = True
        return grew

    @never_compiled
    def _release(self, key: int, reference: object = None) -> None:
        index = self._alive.pop(key)
        if not self._forward_is_over:
            self._graph.storages[index].released_at = len(self._graph.nodes)

    def end_forward(self) -> None:
        self._forward_is_over = True

    def alive(self) -> set[int]:
        return set(self._alive.values())

    def close(self) -> None:
        self.end_forward()
        self._references.clear()

    def leaf_slot(self, leaf: Tensor) -> int:
        known = self._leaves.get(id(leaf))
        if known and known[1]() is leaf:
            return known[0]
        self._graph.slots.append(Slot(layout_of(leaf), self.storages(leaf, "input")))
        self._leaves[id(leaf)] = (len(self._graph.slots) - 1, weakref.ref(leaf))
        return len(self._graph.slots) - 1

    def slots_of(self, grad_fn: GradFn) -> dict[int, int]:
        tag = grad_fn.metadata.get(_TAG)
        return tag.slots if tag and tag.registry is self else {}

    def find_slot(self, edge: Edge) -> int | None:
        if (leaf := leaf_of(edge[0])) is not None:
            return self.leaf_slot(leaf)
        return self.slots_of(edge[0]).get(edge[1])

    def add_slot(self, edge: Edge) -> int:
        grad_fn, position = edge
        if not self.slots_of(grad_fn):
            grad_fn.metadata[_TAG] = _Tag(self)
        self._graph.slots.append(Slot())
        grad_fn.metadata[_TAG].slots[position] = len(self._graph.slots) - 1
        return len(self._graph.slots) - 1

    def note_owner(self, grad_fns: list[GradFn]) -> None:
        """Mark these autograd nodes as those of the node that is being added."""
        for grad_fn in grad_fns:
            grad_fn.metadata.setdefault(_OWNER, len(self._graph.nodes))

    def owner_of(self, grad_fn: GradFn) -> int | None:
        return grad_fn.metadata.get(_OWNER)

    def release_slots(self, slots: list[int]) -> None:
        for slot in slots:
            if not self._forward_is_over and self._graph.slots[slot].released_at is None:
                self._graph.slots[slot].released_at = len(self._graph.nodes)
