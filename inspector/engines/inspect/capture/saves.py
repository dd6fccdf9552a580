"""Noting what autograd saves during the recording, and letting go of it."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from inspector.engines.inspect.capture.attempt import Attempt
from inspector.engines.inspect.capture.registry import Registry
from inspector.runtime.tensors import storages_of
from inspector.torch_compat.autograd import current_pack_hook
from inspector.torch_compat.calls import never_compiled
from inspector.torch_compat.tensors import base_or_self, overrides_off

Examine = Callable[[int, Tensor], None]  # given the number of the storage


@dataclass(slots=True)
class Saver:
    """A call that saves tensors. It gets its number only after the casts that it made."""

    node: int = -1


class _Dropped:
    """What autograd holds in a tensor's place."""

    __slots__ = ("__weakref__", "borrower", "owner", "saver", "storages")

    def __init__(self, tensor: Tensor, storages: tuple[int, ...]) -> None:
        self.owner = weakref.ref(base_or_self(tensor))
        self.storages = storages
        self.saver: Saver | None = None
        # Memory that came back from NumPy or DLPack may be another tensor's, and keeps it alive.
        self.borrower = [s for s in storages_of(tensor) if not s.resizable()]


class Saves:
    """Notes what autograd saves, and drops it, so the recording is as small as inference."""

    def __init__(self, registry: Registry, attempt: Attempt, examine: Examine | None) -> None:
        self._registry = registry
        self.attempt = attempt
        self.dropping = attempt.drops_saved
        self._packed: list[weakref.ref[_Dropped]] = []
        self._taken: dict[int, list[weakref.ref[_Dropped]]] = {}  # by storage
        self._examine = examine
        self.on_pack: Callable[[Tensor], None] | None = None
        self._unexamined: list[Tensor] = []  # a kernel may fill what it has saved only afterwards

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if not self.dropping:
            yield
            return
        with (
            warnings.catch_warnings(),
            torch.autograd.graph.saved_tensors_hooks(self._pack, self.attempt.need_saved_tensors),
        ):
            # Selective checkpointing takes our hooks for the user's.
            warnings.filterwarnings("ignore", "A saved_tensors_hooks context")
            try:
                yield
            finally:
                self._unexamined.clear()

    @never_compiled
    def _pack(self, tensor: Tensor) -> _Dropped:
        with overrides_off():
            dropped = _Dropped(tensor, self._registry.storages(tensor, "activation"))
            if self.on_pack:
                self.on_pack(tensor)
        self._packed.append(weakref.ref(dropped))
        if self._examine:
            self._unexamined.append(tensor)
        return dropped

    def users_hook(self) -> object:
        """The pack hook in force, unless it is ours."""
        hook = current_pack_hook()
        return None if getattr(hook, "__self__", None) is self else hook

    @staticmethod
    def owner_of(saved: object) -> object:
        """The tensor behind what autograd holds, or its base, while the model still has it."""
        return saved.owner() if isinstance(saved, _Dropped) else saved

    def position(self) -> int:
        return len(self._packed)

    def take(self, saver: Saver, start: int = 0) -> list[int]:
        """The storages saved since a `position`, by autograd nodes that still exist."""
        storages: list[int] = []
        for reference in self._packed[start:]:
            if handle := reference():
                handle.saver = saver
                storages += handle.storages
                for storage in handle.storages:
                    self._taken.setdefault(storage, []).append(reference)
        del self._packed[start:]
        while self._unexamined:
            self.show(self._unexamined.pop())
        return storages

    def show(self, tensor: Tensor) -> None:
        """Let an audit see the real values of a tensor that is kept."""
        if self._examine:
            with overrides_off():
                for storage in self._registry.known_storages(tensor):
                    self._examine(storage, tensor)

    def spoiled_by(self, written: Tensor) -> list[int]:
        """The nodes that had saved this tensor. Under a pack hook autograd no longer checks."""
        storages = self._registry.known_storages(written)
        handles = [reference() for s in storages for reference in self._taken.pop(s, ())]
        owner = base_or_self(written)
        return [h.saver.node for h in handles if h and h.saver and h.owner() is owner]
