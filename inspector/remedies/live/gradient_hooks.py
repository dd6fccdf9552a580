"""Calling the hooks on logits that never exist whole.

Wrappers such as Fabric and FSDP hook a model's outputs only to learn that backward has begun. So a
hook gets a stand-in for the gradient, which is computed only if the hook reads or keeps it. The
slices pass on the gradient as it was, and what a hook changes in it is passed on separately.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.remedies.live.deferred_values import DeferredValue
from inspector.remedies.live.slices import HeadCall, gradients_of
from inspector.torch_compat.autograd import backward_keeps_graph
from inspector.torch_compat.tensors import mapped, overrides_off, version_of

_WholeCall = Callable[[Tensor], Tensor]
# A call on a value, and the gradient of its result.
_Flow = tuple[DeferredValue, _WholeCall, Tensor]


class HookedLosses:
    """The sliced losses of one call of the head that have a hook between them and the head."""

    def __init__(self, call: HeadCall) -> None:
        self._call: HeadCall | None = call
        self._losses: list[tuple[DeferredValue, _WholeCall]] = []
        self._gradients: dict[int, Tensor] = {}  # in this backward, by loss

    @property
    def is_released(self) -> bool:
        return self._call is None

    def junction(self, call: HeadCall) -> Tensor:
        """An empty tensor for `add`, whose backward calls the hooks."""
        return _Junction.apply(self, call.hidden, *call.weights)

    def add(
        self, loss: Tensor, value: DeferredValue, whole: _WholeCall, junction: Tensor
    ) -> Tensor:
        """Follow the gradient of `loss`, which is `whole(value)` computed in slices."""
        self._losses.append((value, whole))
        note = functools.partial(self._gradients.__setitem__, len(self._losses) - 1)
        return _Noting.apply(loss, junction, note)

    def backward(self, needed: tuple[bool, ...]) -> list[Tensor | None]:
        """Call the hooks, and return what they add to the gradients of the head's operands."""
        call = self._call
        assert call is not None
        flows = [(*self._losses[number], each) for number, each in self._gradients.items()]
        self._gradients.clear()
        if not backward_keeps_graph():  # a loss that is kept must not keep the head's input
            self._call, self._losses = None, []
        hooked = {each: None for value, _, _ in flows for each in value.lineage() if each.hooks}
        changes: list[_Flow] = []
        for value in sorted(hooked, key=lambda each: -len(each.lineage())):
            whole = functools.partial(_gradient_of, value, call, [*flows, *changes])
            if (change := _change_by_hooks(value, whole)) is not None:
                changes.append((value, _unchanged, change))
        if not changes:
            return [None] * len(needed)
        hidden = call.hidden.detach().requires_grad_()
        return gradients_of(_total(changes, {}, hidden), [hidden, *call.weights], needed, None)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _total(flows: list[_Flow], known: dict[DeferredValue, Tensor], hidden: Tensor) -> Tensor:
    """A number whose gradient is the sum of these flows."""
    with torch.enable_grad():
        terms = [
            (whole(value.computed(known, hidden, with_hooks=False)) * gradient).sum()
            for value, whole, gradient in flows
        ]
        return functools.reduce(torch.add, terms)


def _gradient_of(value: DeferredValue, call: HeadCall, flows: list[_Flow]) -> Tensor:
    call.note_whole("a hook that reads their gradient")
    with torch.no_grad():
        real = value.computed({}, call.hidden).detach().requires_grad_()
    through = [flow for flow in flows if value in flow[0].lineage()]
    return torch.autograd.grad(_total(through, {value: real}, call.hidden), real)[0]


def _change_by_hooks(value: DeferredValue, whole: Callable[[], Tensor]) -> Tensor | None:
    with overrides_off():
        gradient: _Gradient = value.recipe.placeholder().as_subclass(_Gradient)
    gradient.whole = whole
    result: Tensor | None = value.after_hooks(gradient)
    if result is gradient:
        is_written = (
            "computed" in vars(gradient) and version_of(gradient.computed) != gradient.version
        )
        result = gradient.computed if is_written else None
    kept = weakref.ref(gradient)
    del gradient
    if (gradient_kept := kept()) is not None:
        _ = gradient_kept.computed  # while the weights are still those of this step
    return None if result is None else result - whole()


class _Gradient(Tensor):
    """A stand-in for a gradient, which any call computes."""

    whole: Callable[[], Tensor]

    @functools.cached_property
    def computed(self) -> Tensor:
        result = vars(self).pop("whole")()
        self.version = version_of(result)
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(cls, lambda each: each.computed, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Junction(torch.autograd.Function):
    """Its backward comes after that of each `_Noting`, and before that of the head's input."""

    @staticmethod
    def forward(ctx: Any, losses: HookedLosses, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.losses = losses
        return hidden.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.losses.backward(ctx.needs_input_grad[1:])


class _Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, junction: Tensor, note: Callable[[Tensor], None]) -> Tensor:
        ctx.note = note
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        ctx.note(gradient)
        return gradient, gradient.new_empty(0), None
