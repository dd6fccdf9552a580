"""Refusing a tensor whose storage was freed with `resize_(0)`, as FSDP frees its weights.

Such a tensor keeps its shape, and its address is just its offset. A real GPU faults on it. The
emulated runtime would take the address for one on the host.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from inspector.emulation.calls import KernelCall, is_dense
from inspector.results.errors import InspectorError
from inspector.torch_compat.source_lines import script_line
from inspector.torch_compat.tensors import is_freed, overrides_off


def check_operands(call: KernelCall) -> None:
    if "backward" not in call.operator.name:  # many of those take a tensor only for its shape
        for verb, tensors in (("reads", call.reads), ("writes to", call.writes)):
            for tensor in filter(is_freed, tensors):
                raise _error(verb, tensor)


def check_when_pickled() -> None:
    """No kernel runs when a tensor is saved, and the file would have none of its values."""
    reduce = Tensor.__reduce_ex__

    @functools.wraps(reduce)
    def checked(tensor: Tensor, protocol: Any) -> Any:
        with overrides_off():
            if type(tensor) is Tensor and tensor.is_cuda and is_dense(tensor) and is_freed(tensor):
                raise _error("saves", tensor)
        return reduce(tensor, protocol)

    Tensor.__reduce_ex__ = checked  # type: ignore[method-assign]


def _error(verb: str, tensor: Tensor) -> InspectorError:
    return InspectorError(
        f"The code at {script_line()} {verb} a tensor of shape {list(tensor.shape)} whose storage "
        "has been freed, as by `untyped_storage().resize_(0)`. Resize the storage again first. If "
        "FSDP has freed it, use it inside `summon_full_params`, or after `unshard()`."
    )
