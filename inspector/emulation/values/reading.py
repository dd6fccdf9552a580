"""The kernels through which values reach the program: as numbers, as copies and as sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.emulation.calls import KernelCall, results_of
from inspector.emulation.values.contents import TensorValues, contents_of
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.tensors import coo_parts

# A larger tensor of unknown values comes back as zeros, which take no RAM.
_MAX_SUPPLIED_BYTES = 2**20

COUNTING = frozenset(
    "nonzero _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive".split()
)


def values_of(tensor: Tensor) -> Tensor:
    """A device tensor's values, on the CPU. The caller must not write to them."""
    view = TensorValues.of(tensor, contents_of(tensor))
    with unobserved():
        values = view.values()
    if view.is_supplied and tensor.numel():
        caveats.current().note_supplied()
    return values


def are_equal(first: Tensor, second: Tensor) -> bool:
    if contents_of(first) or contents_of(second):
        with unobserved():
            return torch.equal(values_of(first), values_of(second))
    caveats.current().note_supplied()  # equal shapes get the same values
    return first.shape == second.shape


def copy_to_host(destination: Tensor, source: Tensor) -> None:
    """Put the values in a copy on the host, where the kernel has left zeros."""
    if contents_of(source) or source.nbytes <= _MAX_SUPPLIED_BYTES:
        with unobserved():
            destination.copy_(values_of(source))
    else:
        caveats.current().note_supplied()


def distinct_indices(sparse: Tensor) -> int:
    with unobserved():
        indices = values_of(coo_parts(sparse)[0])
        return indices.unique(dim=1).shape[1] if indices.numel() else 0


def run_counting(call: KernelCall, run: Callable[[int], Any]) -> Any:
    """Run a kernel that counts on the device how large its result is. `run` takes that count."""
    arguments = {name: value for name, value in call.arguments.items() if name != "out"}
    source = arguments["self"]
    with unobserved():
        arguments["self"] = values_of(source)
        if source.dtype is torch.bool and contents_of(source) is None:
            arguments["self"] = ~arguments["self"]  # the largest result, not an empty one
        expected = results_of(call.operator.op.overloadpacket(**arguments))
    result = run(expected[0].shape[arguments.get("dim") or 0])
    for output, twin in zip(results_of(result), expected, strict=True):
        if output is not None and output.shape != twin.shape and twin.numel() and output.numel():
            output.resize_(twin.shape)  # as after unique on booleans, which counts something else
    return result
