"""Room on the host for the device's values: a little RAM, and after that temporary files.

The room is not from torch's allocator, so it is not in the figures of the CPU.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor

SMALL_BYTES = 2**20
_MAX_RAM_BYTES = 2**28
_SPARE_DISK_BYTES = 2**30
_CHUNK_BYTES = 2**25

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_IN_RAM: dict[int, int] = {}  # sizes, by the id of their memory
_IN_FILES: dict[int, int] = {}  # sizes, by address


def mapped(descriptor: int, offset: int, nbytes: int, flags: int) -> Any:
    """A buffer over part of a file. Python's `mmap` would keep a descriptor open for each."""
    head, access = offset % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
    start = _LIBC.mmap(None, head + nbytes, access, flags, descriptor, offset - head)
    if start == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_char * nbytes).from_address(start + head)
    weakref.finalize(pages, _LIBC.munmap, start, head + nbytes).atexit = False
    return pages


def zeroed(nbytes: int) -> Tensor:
    """So many zero bytes.

    Raises:
        OSError: They need a file, and the disk has no room for it.
    """
    if not nbytes:
        return torch.empty(0, dtype=torch.uint8)
    if nbytes <= SMALL_BYTES:
        return torch.frombuffer(bytearray(nbytes), dtype=torch.uint8)
    if sum(_IN_RAM.values()) + nbytes <= _MAX_RAM_BYTES:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        sizes, key = _IN_RAM, id(pages)
    else:
        if shutil.disk_usage(tempfile.gettempdir()).free < nbytes + _SPARE_DISK_BYTES:
            raise OSError(f"no room for {nbytes} bytes in {tempfile.gettempdir()}")
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # or a full disk would be a SIGBUS
            pages = mapped(file.fileno(), 0, nbytes, mmap.MAP_SHARED)
        sizes, key = _IN_FILES, ctypes.addressof(pages)
    sizes[key] = nbytes
    weakref.finalize(pages, sizes.pop, key)
    return torch.frombuffer(pages, dtype=torch.uint8)


def page_out(tensor: Tensor) -> None:
    """Leave a file's pages to the system, until they are read again."""
    if nbytes := _IN_FILES.get(start := tensor.untyped_storage().data_ptr()):
        _LIBC.madvise(start, nbytes, mmap.MADV_DONTNEED)


def copy_of(tensor: Tensor) -> Tensor:
    """A CPU tensor's values as they are now. Call it under `unobserved`."""
    if not tensor.numel():
        return tensor.clone()
    sizes = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    distinct = tensor.as_strided(sizes, tensor.stride())  # without what `expand` repeats
    copy = zeroed(distinct.nbytes).view(tensor.dtype).view(sizes)
    if distinct.nbytes > SMALL_BYTES and distinct.is_contiguous():
        fill(copy.view(-1), distinct.view(-1))
    else:
        page_out(copy.copy_(distinct))
    return copy.expand(tensor.shape)


def fill(zeros: Tensor, values: Tensor) -> None:
    """Copy one flat tensor to another, with only a chunk of a file in RAM at a time."""
    step = _CHUNK_BYTES // values.element_size()
    for start in range(0, len(values), step):
        chunk = values[start : start + step].resolve_conj().resolve_neg()
        if chunk.view(torch.uint8).max():
            zeros[start : start + step].copy_(chunk)
            page_out(zeros)
