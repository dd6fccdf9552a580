"""What a kernel leaves in its outputs: a computation, or values that are unknown."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.emulation.calls import KernelCall, SparseParts, is_dense, results_of
from inspector.emulation.timing.operators import bytes_of, flops_of
from inspector.emulation.values import contents as store
from inspector.emulation.values import host_copies, uploads
from inspector.emulation.values.contents import (
    Computation,
    KernelOutput,
    StorageValues,
    TensorValues,
)
from inspector.emulation.values.routers import favour_for, uneven_choices
from inspector.emulation.values.supplied import ValueOrigin, even_choices
from inspector.torch_compat.autograd import is_computing_gradients, is_in_custom_backward
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.tensors import storage_key_of

# A cost is in bytes moved, and the CPU does about this many FLOPs while it moves one.
_FLOPS_PER_BYTE = 16
# True values are worth minutes of the CPU's time, and made-up ones a second.
_MAX_COST, _MAX_SUPPLIED_COST = 2**38, 2**32
# A chain, such as a running sum's, is computed at each multiple of this depth if that is cheap, or
# if it keeps many batches. At the greatest depth its own records would take too much RAM.
_LONG, _MAX_DEPTH = 48, 48 * 64
_CHEAP, _MAX_RETAINED_BYTES = 2**28, 2**30
# Most CPUs multiply 16-bit matrices a hundred times more slowly than 32-bit ones.
_SLOW_IN_16_BITS = 2**30
_MAX_BOOKKEEPING_BYTES = 512

_SELECTIONS = frozenset("topk sort argmax argmin max min kthvalue multinomial".split())
_TOP_VALUES, _RANKING = _SELECTIONS | {"amax", "amin"}, frozenset({"ge", "eq", "lt"})
# With these a router puts its weights where its choices say, and zeros elsewhere.
_GATES = frozenset("scatter scatter_ mul mul_ div div_ where masked_fill_".split())
_CLAMPS = frozenset("clamp clamp_ clamp_min clamp_min_ clamp_max clamp_max_".split())
_LOSS_SCALERS_CHECK = "_amp_foreach_non_finite_check_and_unscale_"
_DISTRIBUTIONS_CHECK = "_is_all_true"  # of their arguments, such as probabilities that add up to 1
_CHECKS = frozenset({_DISTRIBUTIONS_CHECK, "isnan", "isposinf", "eq", "ne"})


class OutputValueTracker:
    """Records a kernel's outputs. Make it first: some kernels write to operands through others."""

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        self._before: dict[int, StorageValues | None] = {}
        self._unknown = []
        if call.operator.overwritten:  # or they are among those that it reads
            self._before = {id(t): store.contents_of(t) for t in call.writes if t.is_cuda}
        for tensor in call.reads:
            if tensor.is_cuda:
                self._before[id(tensor)] = contents = store.contents_of(tensor)
                if contents is None and tensor.numel():
                    self._unknown.append(tensor)
            elif not (tensor.is_cpu and uploads.is_data(tensor)):
                self._unknown.append(tensor)
        self._seed = _seed(call) if call.operator.is_random else None
        # The kernels that this one calls must leave its operands' values as they are.
        for contents in filter(None, self._before.values()):
            contents.computation.readers.add(self)

    def finish(self, outputs: list[Tensor], positions: list[int]) -> None:
        """`outputs` are the tensors that it wrote to, then its results at those `positions`."""
        call = self._call
        for tensor in outputs:
            store.forget(tensor)
        if self._is_selection(outputs):
            if len(outputs) > 1 and self._is_computable(outputs):
                self._record_kernel(outputs, positions)
            self._choose_evenly(outputs[-1])
        elif call.operator.name == _LOSS_SCALERS_CHECK:
            self._record(lambda _: None, [], [call.arguments["found_inf"]], 0, ValueOrigin.DATA)
        elif (answer := self._healthy_answer()) is not None:
            self._record(
                lambda out: out[0].fill_(answer), [], outputs, outputs[0].nbytes, ValueOrigin.DATA
            )
        elif call.is_dense and self._is_computable(outputs):
            self._record_kernel(outputs, positions)

    def _healthy_answer(self) -> bool | None:
        """The answer of a check on made-up values, in a run with no NaN, infinity or bad argument.

        It counts as true, so that a branch on it gets no notice.
        """
        name, arguments = self._call.operator.name, self._call.arguments
        if name not in _CHECKS or not self._call.reads or not self._call.reads[0].is_cuda:
            return None
        if not self._view(self._call.reads[0]).origin:
            return None
        if name not in ("eq", "ne"):
            return name == _DISTRIBUTIONS_CHECK
        other = arguments["other"]  # as in `isfinite` and `isinf`
        if other is arguments["self"]:
            return name == "eq"
        return name == "ne" if isinstance(other, float) and other == math.inf else None

    def _is_selection(self, outputs: list[Tensor]) -> bool:
        if self._call.operator.name not in _SELECTIONS:
            return False
        scores = self._call.reads[0]
        if not (scores.is_floating_point() and scores.dim() and outputs[-1].dtype is torch.int64):
            return False
        return scores.numel() > 0 and self._view(scores).origin is not ValueOrigin.DATA

    def _choose_evenly(self, indices: Tensor) -> None:
        arguments, scores = self._call.arguments, self._call.reads[0]
        is_reduction = self._call.operator.name in ("argmax", "argmin", "max", "min", "kthvalue")
        dim = arguments.get("dim", None if self._call.operator.name.startswith("arg") else -1)
        shape, dim = ([scores.numel()], 0) if dim is None else (list(scores.shape), dim)
        options, shape[dim] = shape[dim], 1 if is_reduction else indices.shape[dim]
        favour = favour_for(shape, dim, options)

        def compute(outputs: list[Tensor]) -> None:
            if favour:
                choices = uneven_choices(shape, dim, options, favour)
            else:
                choices = even_choices(shape, dim, options)
            outputs[0].copy_(choices.reshape(outputs[0].shape))

        origin = max(self._view(scores).origin, ValueOrigin.ROUTING)
        self._record(compute, [], [indices], indices.nbytes, origin)

    def _is_computable(self, outputs: list[Tensor]) -> bool:
        has_floats = any(t.is_floating_point() or t.is_complex() for t in outputs)
        if (
            has_floats
            and self._unknown
            and not (self._is_routing(outputs[0]) or self._is_clamped())
        ):
            return False
        # Remembering a gradient would stop autograd from adding to it in place.
        if has_floats and is_computing_gradients() and not self._is_bookkeeping(outputs):
            return False
        if any(t.is_conj() or t.is_neg() or not t.is_cuda or store.is_weight(t) for t in outputs):
            return False
        return bool(outputs) and all(tensor.is_cuda for tensor in self._unknown)

    def _is_bookkeeping(self, outputs: list[Tensor]) -> bool:
        """Whether a custom backward works out a few numbers from data, as a solver its times."""
        is_small = sum(tensor.nbytes for tensor in outputs) <= _MAX_BOOKKEEPING_BYTES
        is_from_data = any(each.is_cuda for each in self._call.reads) and not self._unknown
        return is_small and is_from_data and is_in_custom_backward()

    def _is_routing(self, output: Tensor) -> bool:
        """Whether its floats are worth computing from supplied ones, since masks come of them."""
        if self._call.operator.name in _TOP_VALUES:
            return output.dim() > 0
        if self._call.operator.name not in _GATES:
            return False
        known = [(t, contents) for t in self._call.reads if (contents := self._before.get(id(t)))]
        return any(contents.origin for _, contents in known) and any(
            tensor.shape == output.shape for tensor, _ in known
        )

    def _is_clamped(self) -> bool:
        """Whether floats between 0 and 1 would break its limit, such as that of a length."""
        if self._call.operator.name not in _CLAMPS:
            return False
        low, high = map(self._call.arguments.get, ("min", "max"))
        is_above = isinstance(low, int | float) and low >= 1
        return is_above or (isinstance(high, int | float) and high < 0)

    def _record_kernel(self, outputs: list[Tensor], positions: list[int]) -> None:
        call, operands, copies = self._call, [], []
        written = {id(tensor): position for position, tensor in enumerate(call.writes)}

        def describe(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return _for_the_cpu(value)
            if id(value) in written:
                return _Written(written[id(value)])
            if not value.is_cuda:
                with unobserved():
                    copies.append(host_copies.copy_of(value))
                return copies[-1]
            operands.append(self._view(value))
            return operands[-1]

        try:
            arguments = _mapped(describe, call.arguments)
        except OSError:  # the disk is full
            _lose(outputs)
            return
        flops = flops_of(call, outputs)
        widens = flops > _SLOW_IN_16_BITS and not call.writes
        compute = functools.partial(
            _run, call.operator.op, arguments, positions, self._seed, widens
        )
        cost = bytes_of(call, outputs) + flops / _FLOPS_PER_BYTE
        origins = [view.origin for view in operands if view.shape.numel()]
        origin = max([*origins, ValueOrigin.WEIGHTS if self._unknown else ValueOrigin.DATA])
        if origin and call.operator.name in _RANKING and len(operands) == 2:
            sources = (view.contents.computation for view in operands if view.contents)
            if any(each.is_top_values for each in sources):  # as in `scores >= top_values`
                origin = max(origin, ValueOrigin.ROUTING)
        uploaded = sum(each.untyped_storage().nbytes() for each in copies)
        self._record(compute, operands, outputs, cost, origin, uploaded)

    def _view(self, tensor: Tensor) -> TensorValues:
        return TensorValues.of(tensor, self._before[id(tensor)])

    def _record(
        self,
        compute: Callable[[list[Tensor]], object],
        operands: list[TensorValues],
        tensors: list[Tensor],
        cost: float,
        origin: ValueOrigin,
        uploaded_bytes: int = 0,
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
            if origin or not before:
                cost += max(size - tensor.nbytes, 0)
        computation = Computation(compute, operands, outputs, cost, origin, uploaded_bytes)
        computation.is_top_values = self._call.operator.name in _TOP_VALUES
        is_long = computation.depth % _LONG == 0
        supplied_limit = _CHEAP if is_long else _MAX_SUPPLIED_COST
        if computation.cost > (supplied_limit if computation.origin else _MAX_COST):
            if computation.origin in (ValueOrigin.DATA, ValueOrigin.LOST):
                _lose(tensors)
            return
        if is_long and (
            computation.cost <= _CHEAP
            or computation.depth >= _MAX_DEPTH
            or computation.retained_bytes() > _MAX_RETAINED_BYTES
        ):
            with unobserved():
                computation.results()
        for position, tensor in enumerate(tensors):
            store.remember(tensor, StorageValues(computation, position, missing[position]))


def _lose(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        store.remember(tensor, StorageValues(Computation(None, [], [], 0, ValueOrigin.LOST), 0))


class _Written(int):
    """In a kernel's arguments, the output at this position."""


def _run(
    op: Any,
    arguments: dict[str, Any],
    positions: list[int],
    seed: int | None,
    widens: bool,
    outputs: list[Tensor],
) -> None:
    def on_cpu(value: Any) -> Any:
        if isinstance(value, TensorValues):
            is_half = value.dtype in (torch.float16, torch.bfloat16)
            return value.values().float() if is_half and widens else value.values()
        return outputs[value] if isinstance(value, _Written) else value

    values = {
        name: value.joined(value.tensors) if isinstance(value, SparseParts) else value
        for name, value in _mapped(on_cpu, arguments).items()
    }
    if op is torch.ops.aten.histc.default:  # only CUDA counts integers
        values["self"] = values["self"].double()
    # The program's own generator on the CPU is left as it was.
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        returned = results_of(op(**values))
    if len(returned) == 1 and isinstance(returned[0], Tensor) and not is_dense(returned[0]):
        returned = SparseParts.of(returned[0]).tensors
    for output, position in zip(outputs[len(outputs) - len(positions) :], positions, strict=True):
        if output.numel() and returned[position].numel():  # or it was not asked for
            output.copy_(returned[position].view(output.shape))


def _mapped(convert: Callable[[Any], Any], arguments: dict[str, Any]) -> dict[str, Any]:
    def converted(value: Any) -> Any:
        if isinstance(value, SparseParts):
            return value._replace(tensors=list(map(convert, value.tensors)))
        return list(map(convert, value)) if type(value) in (list, tuple) else convert(value)

    return {name: converted(value) for name, value in arguments.items()}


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
