"""A bound on the memory that `record_stream` would keep from reuse on a real GPU.

There, a freed tensor that another stream has used waits until that stream has caught up with the
host. Here every kernel has finished at once, so its block is free at once. The host can be ahead
until it waits for the GPU, or until CUDA's queue of launches is full. So the bound is the most that
was freed in that way between such points.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.emulation.runtime import Runtime
from inspector.torch_compat.calls import never_compiled
from inspector.torch_compat.dispatcher import Kernel
from inspector.torch_compat.source_lines import current_line
from inspector.torch_compat.tensors import overrides_off

_QUEUED_LAUNCHES = 1024  # about as many as CUDA takes before a launch blocks the host


class _Recorded(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    nbytes: int
    line: str


class DelayedFrees:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._recorded: dict[int, _Recorded] = {}  # by address, until they are freed
        self._waiting: collections.deque[tuple[int, int]] = collections.deque()  # launch, bytes
        self._segments: list[dict[str, Any]] = []
        self._segments_key: object = None

    @never_compiled
    def record_stream(
        self, kernel: Kernel, keys: Any, tensor: Tensor, stream: torch.Stream
    ) -> None:
        with overrides_off():
            kernel(keys, tensor, stream)
            self.note_frees()
            storage = tensor.untyped_storage()
            if self._is_of_another_stream(storage, stream):
                recorded = _Recorded(weakref.ref(storage), storage.nbytes(), current_line())
                self._recorded[storage.data_ptr()] = recorded
                self._runtime.shared.watches_frees = True

    def note_frees(self) -> None:
        """Look for recorded tensors that are gone. FSDP frees one by resizing its storage."""
        for address, recorded in list(self._recorded.items()):
            storage = recorded.storage()
            is_gone = storage is None or storage.data_ptr() != address
            if is_gone and self._recorded.pop(address, None) is not None:
                launch = self._runtime.launches.value
                finished = max(self._runtime.awaited_launches.value, launch - _QUEUED_LAUNCHES)
                while self._waiting and self._waiting[0][0] <= finished:
                    self._waiting.popleft()
                self._waiting.append((launch, recorded.nbytes))
                waiting_bytes = sum(nbytes for _, nbytes in self._waiting)
                caveats.current().note_delayed(recorded.line, waiting_bytes)
        self._runtime.shared.watches_frees = bool(self._recorded)

    def note_host_waited(self) -> None:
        self._waiting.clear()

    def _is_of_another_stream(self, storage: torch.UntypedStorage, stream: torch.Stream) -> bool:
        """The allocator delays nothing for the stream on which it made the block."""
        stats = torch.cuda.memory_stats_as_nested_dict(storage.device)
        key = storage.device, stats["num_device_alloc"], stats["num_device_free"]
        if key != self._segments_key:
            self._segments, self._segments_key = torch.cuda.memory_snapshot(), key
        handle = torch.cuda.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        ).cuda_stream
        address = storage.data_ptr()
        return any(
            0 <= address - each["address"] < each["total_size"] and each["stream"] != handle
            for each in self._segments
        )
