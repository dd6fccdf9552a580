"""What each storage on the device holds, as a computation that has perhaps not been run yet."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspector.emulation.values import host_copies
from inspector.emulation.values.supplied import ValueOrigin, plausible
from inspector.sandbox.host import free_host_bytes
from inspector.torch_compat.tensors import base_or_self, storage_key_of

_FEW = 64


class StorageValues(NamedTuple):
    computation: Computation
    position: int  # among its outputs
    missing_bytes: int = 0  # nothing known has been written to these yet

    @property
    def origin(self) -> ValueOrigin:
        return self.computation.origin or (
            ValueOrigin.WEIGHTS if self.missing_bytes else ValueOrigin.DATA
        )

    def data(self) -> Tensor | None:
        """The storage's bytes, or None if they cannot be computed."""
        results = self.computation.results()
        return results[self.position] if results else None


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
    def origin(self) -> ValueOrigin:
        """Where the values come from. They can turn out to be lost when they are computed."""
        return self.contents.origin if self.contents else ValueOrigin.WEIGHTS

    def computed(self) -> Tensor | None:
        data = self.contents.data() if self.contents else None
        return None if data is None else self.over(data)

    def values(self) -> Tensor:
        values = self.computed()
        return plausible(self.shape, self.dtype) if values is None else values

    def over(self, data: Tensor) -> Tensor:
        """This view over `data`, or over a longer copy if `resize_` has grown the storage."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        if (nbytes := (self.offset + last + 1) * self.dtype.itemsize) > data.nbytes:
            host_copies.fill(grown := host_copies.zeroed(nbytes), data)
            data = grown
        empty = torch.empty(0, dtype=self.dtype)
        return empty.set_(data.untyped_storage(), self.offset, self.shape, self.stride)


class KernelOutput(NamedTuple):
    view: TensorValues  # with its storage's contents from before the call
    storage: int  # equal for outputs that share one
    storage_bytes: int


class Computation:
    """A kernel's call. `compute` gets its outputs on the CPU, as they were, and fills them in.

    Without `compute`, it stands for values that cannot be had.
    """

    def __init__(
        self,
        compute: Callable[[list[Tensor]], object] | None,
        operands: list[TensorValues],
        outputs: list[KernelOutput],
        cost: float,
        origin: ValueOrigin,
        uploaded_bytes: int = 0,
    ) -> None:
        self._compute = compute
        views = (*operands, *(each.view for each in outputs))
        self._sources = [view.contents.computation for view in views if view.contents]
        self._outputs, self._uploaded_bytes = outputs, uploaded_bytes
        self._results: list[Tensor] = []
        self.is_top_values = False  # as of `topk` or `amax`
        # Whoever may still need the results. The last may overwrite them, in place of a copy.
        self.readers: weakref.WeakSet[object] = weakref.WeakSet()
        for source in self._sources:
            source.readers.add(self)
        self.origin: ValueOrigin = max([origin, *(source.origin for source in self._sources)])
        # Both along the longest chain of computations that have yet to run.
        self.depth: int = 1 + max((source.depth for source in self._sources), default=0)
        self.cost: float = cost + max((source.cost for source in self._sources), default=0)

    def results(self) -> list[Tensor]:
        """Each output's whole storage, or none if that fails. Call it under `unobserved`."""
        waiting = [self] if self._compute else []
        while waiting:
            if source := next((each for each in waiting[-1]._sources if each._compute), None):
                waiting.append(source)
            else:
                waiting.pop()._run()
        return self._results

    def retained_bytes(self) -> int:
        """The size of the uploads and results that are kept until it has run."""
        seen, waiting = {self}, [self]
        while waiting:
            found = set(waiting.pop()._sources) - seen
            seen |= found
            waiting += found
        return sum(each._uploaded_bytes + sum(r.nbytes for r in each._results) for each in seen)

    def _run(self) -> None:
        assert self._compute
        self.origin = max([self.origin, *(source.origin for source in self._sources)])
        try:
            check_room(
                sum(each.view.shape.numel() * each.view.dtype.itemsize for each in self._outputs)
            )
            outputs = {each.storage: each for each in self._outputs}
            storages = {key: self._storage_before(each) for key, each in outputs.items()}
            self._compute([each.view.over(storages[each.storage]) for each in self._outputs])
            self._results = [storages[each.storage] for each in self._outputs]
        except Exception:  # no room, the CPU lacks the kernel, or its results have other shapes
            self.origin = self.origin or ValueOrigin.LOST
        for each in (self, *self._sources):
            each.readers.discard(self)
            for result in each._results:
                host_copies.page_out(result)
        self._compute, self._sources, self._outputs = None, [], []
        self.depth, self.cost, self._uploaded_bytes = 0, 0, 0

    def _storage_before(self, output: KernelOutput) -> Tensor:
        view, nbytes = output.view, output.storage_bytes
        before = view.contents.data() if view.contents else None
        if view.contents and before is not None:
            is_last_reader = len(view.contents.computation.readers) == 1
            if is_last_reader and before.nbytes >= nbytes > host_copies.SMALL_BYTES:
                return before
            storage = host_copies.zeroed(max(nbytes, before.nbytes))
            host_copies.fill(storage, before)
            return storage
        count = -(-nbytes // view.dtype.itemsize)
        storage = host_copies.zeroed(count * view.dtype.itemsize)
        if view.shape.numel() < count and view.dtype.is_floating_point:
            storage.view(view.dtype).copy_(plausible((count,), view.dtype))
        return storage


def check_room(nbytes: int) -> None:
    """Raise before a kernel that would have Linux end the process. It may need scratch space."""
    if nbytes > 64 * host_copies.SMALL_BYTES and 1.5 * nbytes > free_host_bytes():
        raise MemoryError


# By storage, with the weak reference that removes it.
_KNOWN: dict[int, tuple[StorageValues, Any]] = {}
_LISTENERS: list[Callable[[int, bool], object]] = []


def report_known_to(listener: Callable[[int, bool], object]) -> None:
    """It gets a storage's key and True before its values are known, and False after they were."""
    _LISTENERS.append(listener)


def is_weight(tensor: Tensor) -> bool:
    """Whether it is of a parameter, but not an index, a mask, or a few frozen numbers."""
    base = base_or_self(tensor)
    if not isinstance(base, torch.nn.Parameter) or base.dtype in (torch.int64, torch.bool):
        return False
    return base.requires_grad or base.numel() > _FEW


def contents_of(tensor: Tensor) -> StorageValues | None:
    entry = _KNOWN.get(storage_key_of(tensor))
    if entry is None or tensor.is_conj() or tensor.is_neg():
        return None
    if is_weight(tensor):
        forget(tensor)
        return None
    return entry[0]


def remember(tensor: Tensor, contents: StorageValues) -> None:
    key, forget_it = storage_key_of(tensor), forget_storage
    for listener in _LISTENERS:
        listener(key, True)
    _KNOWN[key] = (contents, weakref.ref(tensor.untyped_storage(), lambda _: forget_it(key)))


def remember_values(tensor: Tensor, values: Tensor) -> None:
    """Give a new tensor these true values from the CPU. Call it under `unobserved`."""
    nbytes = tensor.untyped_storage().nbytes()
    output = KernelOutput(TensorValues.of(tensor, None), storage_key_of(tensor), nbytes)
    computation = Computation(lambda out: out[0].copy_(values), [], [output], 0, ValueOrigin.DATA)
    computation.results()
    remember(tensor, StorageValues(computation, 0))


def forget(tensor: Tensor) -> None:
    forget_storage(storage_key_of(tensor))


def forget_owner(alias: Tensor) -> None:
    """Forget each storage at this address: unpickling fills one through a second."""
    for key, (_, reference) in list(_KNOWN.items()):
        if (storage := reference()) is not None and storage.data_ptr() == alias.data_ptr():
            forget_storage(key)


def forget_storage(key: int) -> None:
    if _KNOWN and _KNOWN.pop(key, None) is not None:  # the table is None as Python shuts down
        for listener in _LISTENERS:
            listener(key, False)
