"""Autocast's cached copies of weights, which several calls share and no mode sees being made."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from inspector.engines.inspect.capture.builder import Builder, Draft
from inspector.engines.inspect.capture.registry import Registry
from inspector.results.graph import Graph, Target
from inspector.runtime.autocast import cached_copy, has_open_block
from inspector.runtime.interception.arguments import Arguments
from inspector.torch_compat.autograd import (
    GradFn,
    leaf_of,
    next_sequence_number,
    result_dtype,
    sequence_number,
)
from inspector.torch_compat.tensors import base_of


class CachedCasts:
    def __init__(
        self, graph: Graph, registry: Registry, builder: Builder, device: torch.device
    ) -> None:
        self._graph, self._registry, self._builder, self._device = graph, registry, builder, device
        self._by_slot: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = {}
        self._latest: dict[int, int] = {}  # slots, by the id of the weight

    def split_off(self, draft: Draft, hidden: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Give each new cast a node of its own. Returns those that the call used, by weight."""
        is_region = draft.target.form == "object"  # it may switch autocast on for itself
        is_on = torch.is_autocast_enabled(self._device.type)
        if not (torch.is_autocast_cache_enabled() and (is_on or (is_region and has_open_block()))):
            return []
        end = next_sequence_number()
        inside, exits = self._builder.walk(draft)
        made = {}  # nodes, by the number of their autograd node
        for grad_fn in (*inside, *(edge[0] for edge in exits)):
            if not self._registry.slots_of(grad_fn) and (found := _cast_behind(grad_fn)):
                made[sequence_number(grad_fn)] = self._add(*found)
        weights = list(filter(_is_cacheable, (*draft.arguments.tensors, *hidden)))
        used: list[int | None] = []
        may_hide_casts = is_on and (is_region or not torch.is_grad_enabled())
        if may_hide_casts and end - draft.first_grad_fn > len(inside):
            for weight, cast in self._unconnected(weights, end):
                made[sequence_number(cast.grad_fn)] = self._add(weight, cast)
                used.append(self._latest[id(weight)])

        inside, exits = self._builder.walk(draft)
        numbers = list(map(sequence_number, inside))
        for number, node in made.items():
            if number >= draft.first_grad_fn:
                draft.casts.append((node, sum(other > number for other in numbers)))
            else:  # our own look into the cache made it, and this is its first use
                self._graph.nodes[node].priority = draft.first_grad_fn
        used += (self._registry.slots_of(edge[0]).get(0) for edge in exits)
        if is_region:
            used += (self._latest.get(id(weight)) for weight in weights)
        return self._alive(dict.fromkeys(used))

    @contextlib.contextmanager
    def cleared(self) -> Iterator[None]:
        """Empty autocast's cache for the block. Later calls find new casts of the same weights."""
        pairs = [(weight, cast.dtype) for weight, cast in self._alive(self._by_slot)]
        torch.clear_autocast_cache()
        yield
        for weight, dtype in pairs:
            cast = cached_copy(weight, dtype)
            if not self._registry.slots_of(cast.grad_fn):
                self._add(weight, cast)

    def _alive(self, slots: Iterable[int | None]) -> list[tuple[Tensor, Tensor]]:
        pairs = [self._by_slot[slot] for slot in slots if slot in self._by_slot]
        found = ((weight(), cast()) for weight, cast in pairs)
        return [(weight, cast) for weight, cast in found if weight is not None and cast is not None]

    def _unconnected(self, weights: list[Tensor], end: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The new casts that no autograd node leads to: in a dead branch, or without gradients."""
        dtype = torch.get_autocast_dtype(self._device.type)
        for weight in weights:
            cast = cached_copy(weight, dtype)
            # One from an earlier look into the cache is taken to be in use by now.
            is_new = cast.grad_fn and sequence_number(cast.grad_fn) < end
            if is_new and not self._registry.slots_of(cast.grad_fn):
                yield weight, cast

    def _add(self, weight: Tensor, cast: Tensor) -> int:
        arguments = Arguments((weight, cast.dtype), {})
        self._builder.add_implicit(Target("autocast", "method", "to"), arguments, cast)
        slot = self._registry.slots_of(cast.grad_fn)[0]
        self._by_slot[slot] = (weakref.ref(weight), weakref.ref(cast))
        self._latest[id(weight)] = slot
        return len(self._graph.nodes) - 1


def _is_cacheable(tensor: Tensor) -> bool:
    is_weight = tensor.is_leaf and tensor.requires_grad and base_of(tensor) is None
    return is_weight and tensor.dtype is torch.float32 and tensor.layout is torch.strided


def _cast_behind(grad_fn: GradFn) -> tuple[Tensor, Tensor] | None:
    """The weight and its cached copy, if this is the autograd node of such a copy."""
    if grad_fn.name() != "ToCopyBackward0":
        return None
    weight, dtype = leaf_of(grad_fn.next_functions[0][0]), result_dtype(grad_fn)
    if weight is None or not _is_cacheable(weight) or dtype not in (torch.float16, torch.bfloat16):
        return None
    cast = cached_copy(weight, dtype)
    return (weight, cast) if cast.grad_fn is grad_fn else None
