"""What a kernel leaves in its outputs: a computation, or values that are unknown."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from inspector.emulation import roofline
from inspector.emulation.calls import KernelCall, results_of
from inspector.emulation.values import contents as store
from inspector.emulation.values.contents import (
    Computation,
    KernelOutput,
    StorageValues,
    TensorValues,
)
from inspector.emulation.values.supplied import even_choices
from inspector.torch_compat.autograd import is_computing_gradients
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.tensors import storage_key_of

# A cost is in bytes moved, and the CPU does about this many FLOPs while it moves one.
_FLOPS_PER_BYTE = 16
_MAX_COST = 2**32
# A longer chain, such as a counter's, is computed at once if that is cheap, and otherwise dropped.
_MAX_DEPTH, _CHEAP = 48, 2**28
# Tensors from the host are copied. Large ones may be weights that are not parameters yet.
_SMALL_BYTES, _MAX_COPIED_BYTES = 2**20, 2**28

_SELECTIONS = frozenset("topk sort argmax argmin max min kthvalue multinomial".split())
# With these a router puts its weights where its choices say, and zeros elsewhere.
_GATES = frozenset("scatter scatter_ mul mul_ div div_ where masked_fill_".split())
_LOSS_SCALERS_CHECK = "_amp_foreach_non_finite_check_and_unscale_"
_DISTRIBUTIONS_CHECK = "_is_all_true"  # of their arguments, such as probabilities that add up to 1

# By dtype, so that images do not crowd out masks.
_COPIED_BYTES: collections.Counter[torch.dtype] = collections.Counter()
_UNFOLLOWED: list[None] = []


@contextlib.contextmanager
def uploads_unfollowed() -> Iterator[None]:
    """Keep no copy of large tensors from the host, since they are weights or come of them."""
    _UNFOLLOWED.append(None)
    try:
        yield
    finally:
        _UNFOLLOWED.pop()


class OutputValueTracker:
    """Records a kernel's outputs. Make it first: some kernels write to operands through others."""

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        self._before = {id(t): store.contents_of(t) for t in call.writes if t.is_cuda}
        self._unknown = []
        for tensor in call.reads:
            if tensor.is_cuda:
                self._before[id(tensor)] = contents = store.contents_of(tensor)
                if contents is None and tensor.numel():
                    self._unknown.append(tensor)
            elif not (tensor.is_cpu and _can_copy(tensor)):
                self._unknown.append(tensor)
        self._seed = _seed(call) if call.operator.is_random else None

    def finish(self, outputs: list[Tensor], positions: list[int]) -> None:
        """`outputs` are the tensors that it wrote to, then its results at those `positions`."""
        call = self._call
        for tensor in outputs:
            store.forget(tensor)
        if self._is_selection(outputs):
            if len(outputs) > 1 and self._is_computable(outputs):
                self._record_kernel(outputs, positions)  # for `scores >= top_values`
            self._choose_evenly(outputs[-1])
        elif call.operator.name == _LOSS_SCALERS_CHECK:
            self._record(lambda _: None, [], [call.arguments["found_inf"]], 0, is_supplied=True)
        elif call.operator.name == _DISTRIBUTIONS_CHECK and self._view(call.reads[0]).is_supplied:
            self._record(lambda passed: passed[0].fill_(True), [], outputs, 0, is_supplied=False)
        elif call.is_dense and self._is_computable(outputs):
            self._record_kernel(outputs, positions)

    def _is_selection(self, outputs: list[Tensor]) -> bool:
        if self._call.operator.name not in _SELECTIONS:
            return False
        scores = self._call.reads[0]
        if not (scores.is_floating_point() and scores.dim() and outputs[-1].dtype is torch.int64):
            return False
        return scores.numel() > 0 and self._view(scores).is_supplied

    def _choose_evenly(self, indices: Tensor) -> None:
        arguments, scores = self._call.arguments, self._call.reads[0]
        is_reduction = self._call.operator.name in ("argmax", "argmin", "max", "min", "kthvalue")
        dim = arguments.get("dim", None if self._call.operator.name.startswith("arg") else -1)
        shape, dim = ([scores.numel()], 0) if dim is None else (list(scores.shape), dim)
        options, shape[dim] = shape[dim], 1 if is_reduction else indices.shape[dim]

        def compute(outputs: list[Tensor]) -> None:
            outputs[0].copy_(even_choices(shape, dim, options).reshape(outputs[0].shape))

        self._record(compute, [], [indices], indices.nbytes, is_supplied=True)

    def _is_computable(self, outputs: list[Tensor]) -> bool:
        has_floats = any(t.is_floating_point() or t.is_complex() for t in outputs)
        if has_floats and self._unknown and not self._is_routing(outputs[0]):
            return False
        # Remembering a gradient would stop autograd from adding to it in place.
        if has_floats and is_computing_gradients():
            return False
        if any(t.is_conj() or t.is_neg() or not t.is_cuda or store.is_weight(t) for t in outputs):
            return False
        return bool(outputs) and all(tensor.is_cuda for tensor in self._unknown)

    def _is_routing(self, output: Tensor) -> bool:
        """Whether its floats are worth computing from supplied ones, since masks come of them."""
        if self._call.operator.name in (*_SELECTIONS, "amax", "amin"):
            return output.dim() > 0
        if self._call.operator.name not in _GATES:
            return False
        known = [(t, contents) for t in self._call.reads if (contents := self._before.get(id(t)))]
        return any(contents.is_supplied for _, contents in known) and any(
            tensor.shape == output.shape for tensor, _ in known
        )

    def _record_kernel(self, outputs: list[Tensor], positions: list[int]) -> None:
        call, operands = self._call, []
        written = {id(tensor): position for position, tensor in enumerate(call.writes)}

        def describe(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return _for_the_cpu(value)
            if id(value) in written:
                return _Written(written[id(value)])
            if not value.is_cuda:
                return _copy(value)
            operands.append(self._view(value))
            return operands[-1]

        arguments = _mapped(describe, call.arguments)
        compute = functools.partial(_run, call.operator.op, arguments, positions, self._seed)
        cost = roofline.bytes_of(call, outputs) + roofline.flops_of(call, outputs) / _FLOPS_PER_BYTE
        is_supplied = any(view.is_supplied and view.shape.numel() for view in operands)
        self._record(compute, operands, outputs, cost, is_supplied or bool(self._unknown))

    def _view(self, tensor: Tensor) -> TensorValues:
        return TensorValues.of(tensor, self._before[id(tensor)])

    def _record(
        self,
        compute: Callable[[list[Tensor]], object],
        operands: list[TensorValues],
        tensors: list[Tensor],
        cost: float,
        is_supplied: bool,
    ) -> None:
        outputs, missing = [], []
        for tensor in tensors:
            size = tensor.untyped_storage().nbytes()
            before = self._before.get(id(tensor))
            is_read = any(tensor is each for each in self._call.reads)
            if not is_read and tensor.nbytes >= size:
                before = None
            outputs.append(
                KernelOutput(TensorValues.of(tensor, before), storage_key_of(tensor), size)
            )
            if id(tensor) not in self._before:  # a new tensor's gaps are never read
                missing.append(0)
            else:
                filled = 0 if is_read else tensor.nbytes
                missing.append(max((before.missing_bytes if before else size) - filled, 0))
            cost += max(size - tensor.nbytes, 0)
        computation = Computation(compute, operands, outputs, cost, is_supplied)
        if computation.cost > (_MAX_COST if computation.depth < _MAX_DEPTH else _CHEAP):
            return
        if computation.depth >= _MAX_DEPTH:
            with unobserved():
                computation.results()
        for position, tensor in enumerate(tensors):
            store.remember(tensor, StorageValues(computation, position, missing[position]))


class _Written(int):
    """In a kernel's arguments, the output at this position."""


def _run(
    op: Any,
    arguments: dict[str, Any],
    positions: list[int],
    seed: int | None,
    outputs: list[Tensor],
) -> None:
    def on_cpu(value: Any) -> Any:
        if isinstance(value, TensorValues):
            return value.values()
        return outputs[value] if isinstance(value, _Written) else value

    values = _mapped(on_cpu, arguments)
    if op is torch.ops.aten.histc.default:  # only CUDA counts integers
        values["self"] = values["self"].double()
    # The program's own generator on the CPU is left as it was.
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        returned = results_of(op(**values))
    for output, position in zip(outputs[len(outputs) - len(positions) :], positions, strict=True):
        if output.numel() and returned[position].numel():  # or it was not asked for
            output.copy_(returned[position].view(output.shape))


def _mapped(convert: Callable[[Any], Any], arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: list(map(convert, value)) if type(value) in (list, tuple) else convert(value)
        for name, value in arguments.items()
    }


def _for_the_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if type(value) is torch.Generator else value


def _seed(call: KernelCall) -> int | None:
    """A seed from the device's generator, so that restoring its state gives the same draws."""
    own = torch.cuda.default_generators[torch.cuda.current_device()]
    generator = call.arguments.get("generator") or own
    if torch.cuda.is_current_stream_capturing():
        return 0  # its state cannot be read then
    return hash((generator.initial_seed(), generator.get_offset())) % 2**63


def _can_copy(tensor: Tensor) -> bool:
    if store.is_weight(tensor):
        return False
    room = 0 if _UNFOLLOWED else _MAX_COPIED_BYTES - _COPIED_BYTES[tensor.dtype]
    return tensor.nbytes <= max(room, _SMALL_BYTES)


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor to memory that is not torch's, so that it is not in the figures of the CPU."""
    with unobserved():
        if not tensor.nbytes:
            return tensor.clone()
        memory = torch.frombuffer(bytearray(tensor.nbytes), dtype=tensor.dtype)
        copy = memory.view(tensor.shape).copy_(tensor)
    if copy.nbytes > _SMALL_BYTES:
        _COPIED_BYTES[copy.dtype] += copy.nbytes
        weakref.finalize(copy, _COPIED_BYTES.subtract, {copy.dtype: copy.nbytes})
    return copy
