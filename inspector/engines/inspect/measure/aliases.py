"""Second storages over a tensor's memory, which let a trial watch it without changing its fate."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor


def sole_owner(tensor: Tensor) -> Tensor:
    """A twin that the engine may add to in place. It keeps the tensor's storage alive.

    Watching a storage takes a Python object, which would count as a second owner.
    """
    return _laid_out_like(tensor, torch.from_dlpack(_bytes_of(tensor.untyped_storage())))


class AliasWatcher:
    """Tells when the last twin that it gave out is gone. It keeps the memory alive itself."""

    def __init__(self, storage: torch.UntypedStorage, on_return: Callable[[], None]) -> None:
        self._storage, self._on_return = storage, on_return
        self._lent: weakref.ref[torch.UntypedStorage] | None = None

    def twin_of(self, tensor: Tensor) -> Tensor:
        lent = self._lent() if self._lent else None
        if lent is None:
            lent, on_return = self._storage[:], self._on_return
            self._lent = weakref.ref(lent, lambda _: on_return())
        return _laid_out_like(tensor, _bytes_of(lent))


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _laid_out_like(tensor: Tensor, memory: Tensor) -> Tensor:
    elements = memory[: len(memory) - len(memory) % tensor.element_size()].view(tensor.dtype)
    return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
