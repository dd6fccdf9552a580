"""Noting what autograd saves during the recording, and letting go of it."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from inspector import _torch_compat as compat
from inspector.capture.attempt import Attempt
from inspector.capture.registry import Registry


class _Dropped:
    """What autograd holds in a tensor's place."""

    __slots__ = ("__weakref__", "storages")

    def __init__(self, storages: tuple[int, ...]) -> None:
        self.storages = storages


class Saves:
    """Dropping saved tensors keeps the recording forward as small as inference."""

    def __init__(self, registry: Registry, attempt: Attempt) -> None:
        self._registry = registry
        self.attempt = attempt
        self.dropping = attempt.drops_saved
        self._packed: list[weakref.ref[_Dropped]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if not self.dropping:
            yield
            return
        with warnings.catch_warnings(), torch.autograd.graph.saved_tensors_hooks(self._pack, self.attempt.need_saved_tensors):
            # Selective checkpointing takes our hooks for the user's.
            warnings.filterwarnings("ignore", "A saved_tensors_hooks context")
            yield

    def _pack(self, tensor: Tensor) -> _Dropped:
        with compat.overrides_off():
            dropped = _Dropped(self._registry.storages(tensor, "activation"))
        self._packed.append(weakref.ref(dropped))
        return dropped

    def users_hook(self) -> object:
        """The pack hook in force, unless it is ours."""
        hook = compat.current_pack_hook()
        return None if getattr(hook, "__self__", None) is self else hook

    def position(self) -> int:
        return len(self._packed)

    def take(self, start: int = 0) -> list[int]:
        """The storages saved since a `position`, by autograd nodes that still exist."""
        handles = [reference() for reference in self._packed[start:]]
        del self._packed[start:]
        return [storage for handle in handles if handle for storage in handle.storages]
