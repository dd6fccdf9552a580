"""Python numbers among a kernel's operands.

Torch wraps the 2 of `x * 2` in a tensor that has no say in the result's dtype. Python cannot hold
such a tensor: it gets a number for one on the host, and an error for one on the device.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from inspector.emulation.calls import Operator
from inspector.torch_compat.dispatcher import Kernel, unobserved

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# These wrap their number on the device, and pass it to other kernels. By its position.
_WRAPPING_ON_DEVICE = {"pow": 0, "isin": 0, "bucketize": 0, "searchsorted": 1}


def as_tensors(operator: Operator, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wraps the numbers again, each in a dtype that leaves the result's as it is."""
    for position in operator.tensor_positions:
        if position < len(args) and type(number := args[position]) in _DTYPES:
            tensors = [arg for arg in args if isinstance(arg, Tensor)]
            other = tensors[-1] if operator.name == "where" else tensors[0]
            with unobserved():
                wrapped = torch.tensor(number, dtype=_DTYPES[type(number)])
                dtype = torch.result_type(other, number)
                if not (other.dim() and dtype is other.dtype):
                    wrapped = wrapped.to(dtype)
            args = (*args[:position], wrapped, *args[position + 1 :])
    return args


def replacement(operator: Operator) -> Kernel | None:
    """For a kernel that would wrap a number on the device, one that uses a plain tensor there."""
    position = _WRAPPING_ON_DEVICE.get(operator.name)
    if position is None or position in operator.tensor_positions:
        return None
    return functools.partial(_with_number_on_device, operator.name, position)


def _with_number_on_device(name: str, position: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    number, other = args[position], args[1 - position]
    if name == "pow":
        # The result comes first, as in torch, and so its dtype does not follow the number's.
        if "out" not in kwargs:
            kwargs["out"] = torch.empty_like(other, dtype=torch.result_type(number, other))
        if number == 1:
            return kwargs["out"].resize_(other.shape).fill_(1)
    tensor = torch.full((), number, dtype=_DTYPES[type(number)], device=other.device)
    operands = (tensor, other) if position == 0 else (other, tensor)
    return getattr(torch, name)(*operands, *args[2:], **kwargs)
