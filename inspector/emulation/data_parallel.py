"""`DataParallel` on emulated GPUs, between which there is no NCCL.

Copies stand in for NCCL's broadcast. They allocate what torch does around it, and carry the values.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.emulation.catalogue import NCCL_GROUP_BYTES
from inspector.emulation.runtime import Runtime
from inspector.emulation.values.contents import forget
from inspector.torch_compat.data_parallel import (
    buckets_of,
    flattened,
    replace_nccl,
    replace_replica_threads,
    split_like,
)

_POLL_SECONDS = 0.05
_WAIT = threading.Condition.wait.__code__


def install(runtime: Runtime) -> None:
    nccl = _Nccl(runtime)
    replace_nccl(nccl.broadcast, nccl.broadcast_out, nccl.broadcast_coalesced, nccl.reduce)
    replace_replica_threads(types.SimpleNamespace(**vars(threading) | {"Thread": _Replica}))


class _Nccl:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._connected: set[int] = set()

    def _connect(self, devices: Iterable[int]) -> None:
        """NCCL takes its buffers beside the allocator, and keeps them. The CPU's index is -1."""
        if len(gpus := set(devices)) < 2 or -1 in gpus:
            return
        caveats.current().note_stand_in("nccl_stand_in", bytes=NCCL_GROUP_BYTES)
        for index in gpus - self._connected:
            self._runtime.set_aside(index, NCCL_GROUP_BYTES)
        self._connected |= gpus

    @torch.no_grad()
    def broadcast(self, tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
        self._connect([tensor.get_device(), *devices])
        return [tensor.to(torch.device("cuda", index)) for index in devices]

    @torch.no_grad()
    def broadcast_out(self, tensor: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
        self._connect(each.get_device() for each in (tensor, *outputs))
        return [each.copy_(tensor) for each in outputs]

    @torch.no_grad()
    def broadcast_coalesced(
        self, tensors: Sequence[Tensor], devices: Sequence[int], bucket_bytes: int
    ) -> list[list[Tensor]]:
        """For each device, its copy of each tensor. The copies of one bucket share a storage."""
        if any(each.get_device() != devices[0] for each in tensors):
            raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
        copies: list[dict[int, Tensor]] = [{} for _ in devices[1:]]
        for bucket in buckets_of(tensors, bucket_bytes):
            sent = self.broadcast(flattened(bucket), devices)[1:]
            for own, flat in zip(copies, sent, strict=True):
                own.update(zip(map(id, bucket), split_like(flat, bucket), strict=True))
        return [list(tensors), *([own[id(each)] for each in tensors] for own in copies)]

    def reduce(self, inputs: Sequence[Tensor], output: Tensor, *_: Any) -> None:
        """Adding them up here would take memory that NCCL does not, so the sum is supplied."""
        self._connect(each.get_device() for each in inputs)
        forget(output)


class _Replica:
    """In place of a replica's thread: it runs in the thread that joins it.

    There `watch` can follow it, and no two kernels overlap and mix up their values. Each replica
    has its own GPU, so their order changes no figure. But if one waits, as a synchronized batch
    norm does for the other replicas, those get threads after all.
    """

    def __init__(self, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._run = functools.partial(target, *args)
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        _PENDING.replicas.append(self)

    def join(self) -> None:
        if self._thread:
            self._thread.join()
            return
        # It may have a DataParallel of its own inside.
        others = [each for each in _PENDING.replicas if each is not self]
        _PENDING.replicas = []
        with _if_it_waits(functools.partial(self._start_threads, others)):
            self._run()
        _PENDING.replicas = [each for each in others if not each._thread]

    @staticmethod
    def _start_threads(replicas: list[_Replica]) -> None:
        for each in replicas:
            each._thread = threading.Thread(target=each._run, daemon=True)
            each._thread.start()


class _Pending(threading.local):
    def __init__(self) -> None:
        self.replicas: list[_Replica] = []


_PENDING = _Pending()


@contextlib.contextmanager
def _if_it_waits(callback: Callable[[], object]) -> Iterator[None]:
    """Call back once, in another thread, if the block waits on a queue, a barrier or the like."""
    watched, has_begun, has_ended = threading.get_ident(), False, threading.Event()

    def poll() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            if has_begun and sys._current_frames()[watched].f_code is _WAIT:
                callback()
                return

    poller = threading.Thread(target=poll, daemon=True)
    try:
        poller.start()  # which itself waits
        has_begun = True
        yield
    finally:
        has_ended.set()
        poller.join()
