"""Large weights on the CPU that take no RAM until the CPU computes with them.

They are plain tensors, so a library treats them as it does any weight. One is a mapping of its
file, or else pages that read as zeros. Those are blank for good if the weights' files are missing.
Otherwise they are pending: the conversions that fill them are written down, and have yet to run.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.nn import Parameter

from inspector.emulation.calls import is_dense
from inspector.emulation.values.host_copies import mapped
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.tensors import has_storage, overrides_off

SMALL_BYTES = 2**16
# Without it Linux refuses to map, or to fork a DataLoader's worker with, more than it has RAM for.
_PRIVATE = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)


class Pages:
    """What is known of a placeholder's storage. This does not keep it alive."""

    def __init__(self, buffer: Any, is_blank: bool) -> None:
        self.buffer, self.is_blank = weakref.ref(buffer), is_blank
        self._steps: list[Callable[[torch.UntypedStorage], object]] = []
        self._sources: list[Pages] = []
        self._readers: weakref.WeakSet[Pages] = weakref.WeakSet()

    @property
    def needs_watching(self) -> bool:
        """Whether the CPU cannot simply use it."""
        return self.is_blank or bool(self._steps) or bool(self._readers)

    def defer(self, step: Callable[[torch.UntypedStorage], object], sources: list[Pages]) -> None:
        """Write down a write to this storage, which reads those."""
        self.fill_readers()
        if self.is_blank or any(source.is_blank for source in sources):
            self.is_blank, self._steps = True, []
            return
        self._steps.append(step)
        for source in sources:
            if source is not self:
                self._sources.append(source)
                source._readers.add(self)

    def discard(self) -> None:
        """Forget its values, before a write that replaces them all."""
        self.fill_readers()
        for source in self._sources:
            source._readers.discard(self)
        self.is_blank, self._steps, self._sources = False, [], []

    def fill(self) -> None:
        """Give it its values, if it is pending."""
        if not self._steps or (buffer := self.buffer()) is None:
            return
        for source in self._sources:
            source.fill()
        with unobserved(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            for step in self._steps:
                step(torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage())
        for source in self._sources:
            source._readers.discard(self)
        self._steps, self._sources = [], []

    def fill_readers(self) -> None:
        """Call it before a write, since they need the values as they are now."""
        for reader in list(self._readers):
            reader.fill()


_PAGES: dict[int, Pages] = {}  # by address


def _over(buffer: Any, dtype: torch.dtype, is_blank: bool) -> Tensor:
    """A flat placeholder with this memory."""
    with unobserved():
        storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
        if storage.data_ptr() not in _PAGES:  # or it is a tied weight's
            _PAGES[storage.data_ptr()] = Pages(buffer, is_blank)
            weakref.finalize(buffer, _PAGES.pop, storage.data_ptr(), None)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def zeros(shape: Sequence[int], dtype: torch.dtype, *, is_blank: bool = True) -> Tensor:
    """A placeholder, unless it is empty, or blank and small."""
    nbytes = math.prod(shape) * dtype.itemsize
    with unobserved():
        if nbytes <= (SMALL_BYTES if is_blank else 0):
            return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
        return _over(mmap.mmap(-1, nbytes, flags=_PRIVATE), dtype, is_blank).resize_(tuple(shape))


def like(tensor: Tensor, dtype: torch.dtype | None = None, *, is_blank: bool = True) -> Tensor:
    """As `zeros`, with the strides that `empty_like` would give."""
    with unobserved():
        layout = torch.empty_like(tensor, device="meta")
        made = zeros(layout.shape, dtype or layout.dtype, is_blank=is_blank)
        return made.as_strided_(layout.shape, layout.stride())


def in_file(file: BinaryIO, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A placeholder with a file's values. Writing to it leaves the file as it is."""
    buffer = mapped(file.fileno(), offset, math.prod(shape) * dtype.itemsize, _PRIVATE)
    with unobserved():
        return _over(buffer, dtype, is_blank=False).resize_(tuple(shape))


def adopted(tensor: Tensor) -> Tensor:
    """A placeholder with the memory, and so the values, of a tensor that torch has made."""
    storage = tensor.untyped_storage()
    buffer: Any = pages.buffer() if (pages := pages_at(storage)) else None
    if buffer is None:
        buffer = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        buffer.owner = storage
    with unobserved():
        flat = _over(buffer, tensor.dtype, is_blank=False)
        return flat.as_strided_(tensor.shape, tensor.stride(), tensor.storage_offset())


def pages_at(storage: torch.UntypedStorage) -> Pages | None:
    return _PAGES.get(storage.data_ptr())


def pages_of(tensor: Tensor) -> Pages | None:
    """None unless a tensor is a placeholder, or a view of one."""
    with overrides_off():
        is_plain = type(tensor) in (Tensor, Parameter) and tensor.is_cpu and is_dense(tensor)
        if not (_PAGES and is_plain and has_storage(tensor)):
            return None
        try:
            return pages_at(tensor.untyped_storage())
        except RuntimeError:  # a transform's wrapper has no address
            return None


def pages_in(tensors: Iterable[Tensor]) -> list[Pages]:
    return list(filter(None, map(pages_of, tensors)))


def is_placeholder(tensor: Tensor) -> bool:
    return pages_of(tensor) is not None


def are_in(owner: torch.nn.Module | Tensor) -> bool:
    if not _PAGES:
        return False
    return any(map(is_placeholder, [owner] if isinstance(owner, Tensor) else owner.parameters()))


def any_exist() -> bool:
    return bool(_PAGES)
