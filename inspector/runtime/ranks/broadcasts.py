"""What rank 0 or a stage broadcasts to the other played ranks: objects, and small tensors."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from inspector.emulation import caveats, emulated_at, untimed
from inspector.emulation.values.reading import is_true
from inspector.jobs.launching.meeting import Meeting
from inspector.torch_compat.dispatcher import unobserved

_MAX_ELEMENTS = 2**16  # a seed, a length or a batch of tokens, and no weight


def send_objects(meeting: Meeting, group: Any, objects: list[Any]) -> None:
    _send(meeting, group, lambda: objects)


def receive_objects(meeting: Meeting, group: Any, source: int) -> list[Any] | None:
    objects = _unpickled(meeting.receive(source, group.group_name))
    return objects if isinstance(objects, list) else None


def _send(meeting: Meeting, group: Any, make: Callable[[], Any]) -> None:
    meeting.send(lambda: _pickled(make), group.group_name, dist.get_process_group_ranks(group))


def share_tensor(meeting: Meeting, group: Any, source: int, tensor: Tensor) -> None:
    """Both sides of a broadcast. Values that weights have touched are not sent."""
    if type(tensor) is not Tensor or tensor.is_sparse or not 0 < tensor.numel() <= _MAX_ELEMENTS:
        return
    if meeting.rank == source:
        _send(meeting, group, lambda: _values_of(tensor))
        return
    message = _unpickled(meeting.receive(source, group.group_name))
    if isinstance(message, tuple) and message[:2] == (tensor.numel(), tensor.dtype):
        with unobserved(), torch.no_grad():
            values = torch.tensor(message[2], dtype=tensor.dtype, device="cpu")
            tensor.copy_(values.view(tensor.shape))


def _values_of(tensor: Tensor) -> Any:
    if emulated_at(tensor.device) and not is_true(tensor.untyped_storage()):
        return None
    with unobserved(), untimed():
        return tensor.numel(), tensor.dtype, tensor.tolist()


def _pickled(make: Callable[[], Any]) -> bytes:
    with caveats.ignored(), contextlib.suppress(Exception):  # the real call will say what is wrong
        return pickle.dumps(make())
    return b""


def _unpickled(data: bytes) -> Any:
    return pickle.loads(data) if data else None
