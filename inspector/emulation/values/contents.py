"""What each storage on the device holds, as a computation that has perhaps not been run yet."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspector.emulation.values.supplied import plausible
from inspector.torch_compat.tensors import base_or_self, storage_key_of

_FEW = 64


class StorageValues(NamedTuple):
    computation: Computation
    position: int  # among its outputs
    missing_bytes: int = 0  # nothing known has been written to these yet

    @property
    def is_supplied(self) -> bool:
        return self.computation.is_supplied or self.missing_bytes > 0

    def data(self) -> Tensor:
        return self.computation.results()[self.position]


class TensorValues(NamedTuple):
    """A device tensor at one moment. It does not keep the tensor alive."""

    contents: StorageValues | None  # None if they are unknown
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, contents: StorageValues | None) -> TensorValues:
        return cls(
            contents, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        )

    @property
    def is_supplied(self) -> bool:
        """Whether the values are made up. Computing them can make it so."""
        return self.contents is None or self.contents.is_supplied

    def values(self) -> Tensor:
        if self.contents is None:
            return plausible(self.shape, self.dtype)
        return self.over(self.contents.data())

    def over(self, data: Tensor) -> Tensor:
        """This view over `data`, which grows if it has to, as `resize_` may have on the device."""
        empty = torch.empty(0, dtype=self.dtype)
        return empty.set_(data.untyped_storage(), self.offset, self.shape, self.stride)


class KernelOutput(NamedTuple):
    view: TensorValues  # with its storage's contents from before the call
    storage: int  # equal for outputs that share one
    storage_bytes: int


class Computation:
    """A kernel's call. `compute` gets its outputs on the CPU, as they were, and fills them in."""

    def __init__(
        self,
        compute: Callable[[list[Tensor]], object],
        operands: list[TensorValues],
        outputs: list[KernelOutput],
        cost: float,
        is_supplied: bool,
    ) -> None:
        self._compute: Callable[[list[Tensor]], object] | None = compute
        self._sources = [view.contents.computation for view in operands if view.contents]
        self._sources += [each.view.contents.computation for each in outputs if each.view.contents]
        self._outputs = outputs
        self._results: list[Tensor] = []
        self.is_supplied: bool = is_supplied or any(source.is_supplied for source in self._sources)
        # Both along the longest chain of computations that have yet to run.
        self.depth: int = 1 + max((source.depth for source in self._sources), default=0)
        self.cost: float = cost + max((source.cost for source in self._sources), default=0)

    def results(self) -> list[Tensor]:
        """The whole storage of each output. Call it under `unobserved`."""
        if compute := self._compute:
            storages = {each.storage: _storage_before(each) for each in self._outputs}
            results = [storages[each.storage] for each in self._outputs]
            try:
                compute([each.view.over(storages[each.storage]) for each in self._outputs])
            except Exception:  # the CPU lacks the kernel, or its results have other shapes
                self.is_supplied = True
            self.is_supplied |= any(source.is_supplied for source in self._sources)
            self._results, self._compute, self._sources, self._outputs = results, None, [], []
            self.depth, self.cost = 0, 0
        return self._results


def _storage_before(output: KernelOutput) -> Tensor:
    view = output.view
    if view.contents:
        return torch.empty(0, dtype=torch.uint8).set_(
            view.contents.data().untyped_storage().clone()
        )
    count = -(-output.storage_bytes // view.dtype.itemsize)
    if view.shape.numel() >= count:
        return torch.zeros(count, dtype=view.dtype)
    return plausible((count,), view.dtype).contiguous()


# By storage, with the weak reference that removes it.
_KNOWN: dict[int, tuple[StorageValues, Any]] = {}


def is_weight(tensor: Tensor) -> bool:
    """Whether it is of a parameter, but not a small frozen one, such as a number of repeats."""
    base = base_or_self(tensor)
    return isinstance(base, torch.nn.Parameter) and (base.requires_grad or base.numel() > _FEW)


def contents_of(tensor: Tensor) -> StorageValues | None:
    entry = _KNOWN.get(storage_key_of(tensor))
    if entry is None or tensor.is_conj() or tensor.is_neg():
        return None
    if is_weight(tensor):
        forget(tensor)
        return None
    return entry[0]


def remember(tensor: Tensor, contents: StorageValues) -> None:
    key, known = storage_key_of(tensor), _KNOWN
    known[key] = (contents, weakref.ref(tensor.untyped_storage(), lambda _: known.pop(key, None)))


def forget(tensor: Tensor) -> None:
    forget_storage(storage_key_of(tensor))


def forget_owner(alias: Tensor) -> None:
    """Forget each storage at this address: unpickling fills one through a second."""
    for key, (_, reference) in list(_KNOWN.items()):
        if (storage := reference()) is not None and storage.data_ptr() == alias.data_ptr():
            forget_storage(key)


def forget_storage(key: int) -> None:
    _KNOWN.pop(key, None)
