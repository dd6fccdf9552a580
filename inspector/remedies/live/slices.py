"""Computing a figure for each token's logits, such as its loss, a slice of tokens at a time."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inspector.remedies.live.kept_weights import KeptWeights, in_place, weights_of
from inspector.remedies.live.tokenwise import Slicing
from inspector.results.errors import InspectorError
from inspector.runtime.recompute import checkpointed
from inspector.torch_compat.calls import is_inside_function_forward
from inspector.torch_compat.distributed import is_inside_fsdp
from inspector.torch_compat.source_lines import current_line
from inspector.torch_compat.tensors import version_of

# From a matrix of logits, and which of all the tokens they are, to a figure for each.
Reduction = Callable[[Tensor, slice], Tensor]


def as_called(function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """The function under the autocast settings of this moment, whenever it runs."""
    kind = device.type
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def run(*args: Any) -> Tensor:
        with torch.autocast(kind, dtype, enabled, cache_enabled=False):
            return function(*args)

    return run


class HeadCall:
    """A call of the output layer that has been put off."""

    def __init__(
        self, head: Slicing, hidden: Tensor, dtype: torch.dtype, count: Callable[[str], None]
    ) -> None:
        self.head, self.hidden, self.dtype, self.count = head, hidden, dtype, count
        # FSDP takes the whole weights away after forward, though a root unit does not free them.
        self.gathered = weights_of(head.module) if is_inside_fsdp(head.module) else []
        self.weights = [each.tensor for each in self.gathered] or list(head.module.parameters())
        self.has_gradients, self.is_outdated = torch.is_grad_enabled(), False
        self.is_inside_function = is_inside_function_forward()
        self.kept: KeptWeights | None = None
        self._versions = self._state()
        self.forward = as_called(head.forward, hidden.device)
        self._on_rows = as_called(head.on_rows, hidden.device)

    def _state(self) -> list[tuple[int, int]]:
        tensors = [self.hidden, *self.head.module.parameters()]
        return [(id(tensor), version_of(tensor)) for tensor in tensors]

    @property
    def is_current(self) -> bool:
        if self.gathered and not self.is_outdated:
            return all(weight.untyped_storage().nbytes() for weight in self.weights)
        return not self.is_outdated and self._state() == self._versions

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[bool]:
        """Give the head the weights of this call. It yields whether it had them anyway."""
        if self.is_current:
            with in_place(self.gathered):
                yield True
            return
        if self.kept is None or version_of(self.hidden) != self._versions[0][1]:
            raise InspectorError(
                "These logits were never computed whole, and the output layer's input or weights "
                "have since been changed or resharded, not by a torch optimizer. Read the logits "
                "before that, or go without chunk_loss."
            )
        with in_place(self.kept.restored()), torch.no_grad():
            yield False

    def without_backward(self, result: Tensor) -> Tensor:
        """A result of outdated weights, which must not drop its gradient in silence."""
        if not (self.has_gradients and result.is_floating_point()):
            return result
        return _Outdated.apply([result], result.new_empty(0, requires_grad=True))

    def note_whole(self, cause: str | None) -> None:
        """Count that the logits are computed whole, and warn if a `cause` is given."""
        self.count("whole")
        if cause == "output_nr":  # what the recorder of `inspect` first asks of any tensor
            warnings.warn(
                "chunk_loss has no effect under `inspect`, which needs the logits whole. Measure "
                "its saving with `track` or `watch`.",
                stacklevel=1,
            )
        elif cause:
            warnings.warn(
                f"chunk_loss has no effect: {cause} at {current_line()} needs the logits whole. "
                "Change that line, or go without chunk_loss.",
                stacklevel=1,
            )

    def reduce(self, rows: Tensor, reduction: Reduction, plain: bool) -> Tensor:
        """Reduce these rows of the logits. `plain` says that `reduction` has no weights."""
        self.count("sliced")
        with self.as_it_was() as is_current:
            result = self._reduce(rows, reduction, plain)
        return result if is_current else self.without_backward(result)

    def _reduce(self, rows: Tensor, reduction: Reduction, plain: bool) -> Tensor:
        module, hidden, size = self.head.module, self.hidden.flatten(end_dim=-2), self.head.tokens
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        is_linear = type(module).forward is torch.nn.Linear.forward and not self.head.previous
        if plain and is_linear and type(module.weight) is torch.nn.Parameter:
            job = rows, parts, reduction, self.dtype
            return _Linear.apply(hidden, module.weight, module.bias, job)
        slices = hidden.index_select(0, rows).split(size)
        run = functools.partial(checkpointed, module, self._reduced, None, {}, reduction)
        return torch.cat([run(x, part) for x, part in zip(slices, parts, strict=True)])

    def _reduced(self, reduction: Reduction, rows: Tensor, part: slice) -> Tensor:
        with in_place(self.gathered if torch.is_grad_enabled() else ()):  # also when recomputed
            return reduction(self._on_rows(rows, self.hidden.dim()), part)


class _Outdated(torch.autograd.Function):
    """The history of what was computed with weights that the model no longer has."""

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], leaf: Tensor) -> Tensor:
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise InspectorError(
            "Backward reached logits whose output layer has been updated since their forward. "
            "Call backward before optimizer.step(), or detach the logits."
        )


class _Linear(torch.autograd.Function):
    """A linear head in slices, whose weight's gradient is added up in place, unlike autograd's."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, job: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.job = job
        return _reduced(hidden, weight, bias, job)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # a second derivative is to follow
            # Through views, or a tied weight would get the embedding's share here too.
            inputs = [None if x is None else x.view_as(x) for x in inputs]
            result = _reduced(inputs[0], inputs[1], inputs[2], ctx.job)
            return *gradients_of(result, inputs, needed, gradient), None
        hidden, weight, bias = inputs
        rows, parts, reduction, dtype = ctx.job
        totals = [torch.zeros_like(x) if n else None for x, n in zip(inputs, needed, strict=True)]
        with _operands(weight, bias, dtype) as (weight, bias):
            for part in parts:
                x = hidden.index_select(0, rows[part]).to(dtype)
                logits = F.linear(x, weight, bias).requires_grad_()
                with torch.enable_grad():
                    (slope,) = torch.autograd.grad(reduction(logits, part), logits, gradient[part])
                del logits
                _add_gradients(totals, slope, x, weight, rows[part])
                del slope
        return *totals, None


def gradients_of(
    result: Tensor, inputs: Any, needed: Any, gradient: Tensor | None
) -> list[Tensor | None]:
    """Inside a backward, the gradients of those inputs that need one."""
    wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
    graph = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(result, wanted, gradient, graph, graph, allow_unused=True))
    return [next(found) if is_needed else None for is_needed in needed]


@contextlib.contextmanager
def _operands(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Iterator[tuple[Any, Any]]:
    """The weight and bias as autocast had them, but cast once for all slices."""
    with torch.autocast(weight.device.type, enabled=False):
        yield weight.to(dtype), None if bias is None else bias.to(dtype)


def _reduced(hidden: Tensor, weight: Tensor, bias: Tensor | None, job: Any) -> Tensor:
    rows, parts, reduction, dtype = job
    with _operands(weight, bias, dtype) as cast:
        slices = (hidden.index_select(0, rows[part]).to(dtype) for part in parts)
        pairs = zip(slices, parts, strict=True)
        return torch.cat([reduction(F.linear(x, *cast), part) for x, part in pairs])


def _add_gradients(
    totals: list[Any], slope: Tensor, x: Tensor, weight: Tensor, rows: Tensor
) -> None:
    of_hidden, of_weight, of_bias = totals
    if of_hidden is not None:
        of_hidden.index_add_(0, rows, (slope @ weight).to(of_hidden.dtype))
    if of_bias is not None:
        of_bias += slope.sum(0)
    if of_weight is not None and of_weight.dtype == slope.dtype:
        of_weight.addmm_(slope.T, x)
    elif of_weight is not None:  # in pieces that are no larger than the slice
        size = max(slope.numel() // x.shape[1] // 2, 1)
        for total, piece in zip(of_weight.split(size), slope.T.split(size), strict=True):
            total += piece @ x
