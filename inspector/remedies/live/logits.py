"""A stand-in for logits, which records what is done to it until a loss needs it in slices.

Any call that is not known here computes all stand-ins of that forward, by making the recorded calls
for real. From then on they only pass calls on, so views and writes behave as they would have.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from inspector.remedies.live import rules
from inspector.remedies.live.deferred_values import DeferredValue
from inspector.remedies.live.gradient_hooks import HookedLosses
from inspector.remedies.live.kept_weights import KeptWeights
from inspector.remedies.live.slices import HeadCall, as_called, gradients_of
from inspector.remedies.output_layer import IN_PLACE
from inspector.results.errors import InspectorError
from inspector.torch_compat.calls import is_inside_function_forward
from inspector.torch_compat.dispatcher import operator_name
from inspector.torch_compat.tensors import overrides_off

# Answered by the stand-in itself.
_OWN = """shape size dim ndim ndimension numel nelement dtype device layout requires_grad grad_fn
    is_leaf is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex
    element_size itemsize nbytes get_device __len__ __hash__ new_zeros new_ones new_full new_empty
    new_tensor"""
_OF_LAYOUT = "stride is_contiguous"
_COMMUTATIVE = ("mul", "add")


class Family:
    """The stand-ins that come from one call of the head."""

    def __init__(self, call: HeadCall) -> None:
        self.call, self.is_computed, self._is_reduced = call, False, False
        self._awaits_backward = False
        self._members: list[weakref.ref[Logits]] = []
        self._hooked: tuple[HookedLosses, Tensor] | None = None

    @property
    def members(self) -> list[Logits]:
        return [member for reference in self._members if (member := reference()) is not None]

    def add(self, value: DeferredValue) -> Logits:
        cell, call = [value], self.call
        inputs = call.hidden, *call.weights, *value.recipe.weights
        with overrides_off(), torch.set_grad_enabled(value.has_gradients):
            member: Logits = _Source.apply(call, cell, *inputs).as_subclass(Logits)
        member.family, member.cell = self, cell
        self._members.append(weakref.ref(member))
        return member

    def reduced(
        self, value: DeferredValue, func: Any, name: str, args: Any, kwargs: Any
    ) -> Tensor | None:
        """The result of a loss or the like, computed in slices. None for other calls."""
        with torch.set_grad_enabled(value.has_gradients and torch.is_grad_enabled()):
            result = rules.reduced(self.call, value.recipe, func, name, args, kwargs)
        self._is_reduced |= result is not None
        if result is None or not result.requires_grad or not self.call.is_current:
            return result
        self._awaits_backward = True
        result.register_hook(functools.partial(Family._on_backward, weakref.ref(self)))
        if not any(each.hooks for each in value.lineage()):
            return result
        if self._hooked is None or self._hooked[0].is_released:
            self._hooked = (losses := HookedLosses(self.call)), losses.junction(self.call)
        whole = _again(func, rules.as_given(args), rules.as_given(kwargs), result.device)
        return self._hooked[0].add(result, value, whole, self._hooked[1])

    @staticmethod
    def _on_backward(reference: weakref.ref[Family], _: Tensor) -> None:
        if family := reference():
            family._awaits_backward, call = False, family.call
            if call.gathered and call.is_current and not family.is_computed:
                call.kept, call.is_outdated = KeptWeights(call.gathered), True

    def compute(self, name: str) -> None:
        """Compute all stand-ins at once, because a write to one may or may not reach the others."""
        call, known = self.call, dict[DeferredValue, Tensor]()
        members = self.members
        values = [member.cell[0] for member in members]
        # Once the loss is done with them, the logits no longer add to the step's peak.
        is_in_step = self._awaits_backward or not self._is_reduced
        call.note_whole((name or "the call") if is_in_step and call.is_current else None)
        with torch.inference_mode(False), torch.enable_grad():
            with call.as_it_was() as is_current:
                reals = [value.computed(known, call.hidden) for value in values]
            for member, value, real in zip(members, values, reals, strict=True):
                with overrides_off():
                    if member.requires_grad and not value.has_gradients:
                        real = _Valued.apply(member, [real])
                    elif value.has_gradients and not is_current:
                        real = call.without_backward(real)
                value.real, value.history = real, real.grad_fn
        self.is_computed, call.kept = True, None


def _again(func: Any, args: Any, kwargs: Any, device: torch.device) -> Callable[[Tensor], Any]:
    return as_called(functools.partial(rules.call_on, func, args, kwargs), device)


class _Source(torch.autograd.Function):
    """A stand-in's own history, for custom Functions, which take it without asking it."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, cell: list[DeferredValue], *inputs: Tensor) -> Tensor:
        ctx.call, ctx.cell = call, cell
        return cell[0].recipe.placeholder()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, (value,), needed = ctx.call, ctx.cell, ctx.needs_input_grad[2:]
        if value.real is not None and value.real.grad_fn is not value.history:
            raise InspectorError(
                "The logits were changed in place and then given to a custom Function, which "
                "chunk_loss cannot differentiate. Give it logits.clone(), or go without chunk_loss."
            )
        hidden = call.hidden.detach().requires_grad_()
        with torch.enable_grad():
            result = value.computed({}, hidden)
        inputs = [hidden, *call.weights, *value.recipe.weights][: len(needed)]
        return None, None, *gradients_of(result, inputs, needed, gradient)


class _Valued(torch.autograd.Function):
    """Real values with the history of a stand-in that a custom Function has made and returned."""

    @staticmethod
    def forward(ctx: Any, member: Tensor, real: list[Tensor]) -> Tensor:
        return real[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Logits(Tensor):
    family: Family
    cell: list[DeferredValue]  # one value, which an in-place call replaces

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
        if name in _COMMUTATIVE and len(args) == 2 and not kwargs:
            args = (
                args[::-1]
                if type(args[0]) in (Tensor, torch.nn.Parameter) and type(args[1]) is Logits
                else args
            )
        if args and isinstance(args[0], Logits) and not args[0].family.is_computed:
            with overrides_off():
                result = args[0]._without_values(func, name, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        return func(*_real(args, name), **_real(kwargs, name))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Give real logits to TorchScript and C++, which do not call `__torch_function__`."""
        with torch.no_grad():
            return func(*_real(args, ""), **_real(kwargs or {}, ""))

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        family, (value,) = self.family, self.cell
        if name in _OWN.split():
            return func(value.recipe.sample if "new_" in name else self, *args, **kwargs)
        if name == "_base":  # FSDP asks, to warn of outputs that are views
            return None
        if name in _OF_LAYOUT.split():
            return func(value.recipe.meta, *args, **kwargs)
        if self.requires_grad and not value.has_gradients:
            return NotImplemented  # as from a reentrant checkpoint: see `_Valued`
        if name == "register_hook" and self.requires_grad:
            handle = RemovableHandle(value.hooks)
            value.hooks[handle.id] = args[0] if args else kwargs["hook"]
            return handle
        others = [each for each in _leaves([args, kwargs]) if isinstance(each, Tensor)]
        if any(isinstance(each, Logits) for each in others):
            return NotImplemented
        is_on = torch.is_grad_enabled()
        if is_on and not value.has_gradients and any(each.requires_grad for each in others):
            return NotImplemented
        if (result := family.reduced(value, func, name, args, kwargs)) is not None:
            return result
        if is_inside_function_forward() and not family.call.is_inside_function:
            return NotImplemented  # autograd would give a new stand-in the Function's history
        has_gradients = is_on and value.has_gradients and name != "detach"
        if name in rules.SPLITS:
            return self._split(_again(func, args, kwargs, self.device), has_gradients)
        if is_in_place := name in IN_PLACE:
            if len(family.members) > 1 or has_gradients != value.has_gradients:
                return NotImplemented
            func = getattr(Tensor, name := name.removesuffix("_"))
        if name not in rules.FOLLOWED:
            return NotImplemented
        args, kwargs = rules.as_given(args), rules.as_given(kwargs)
        if (recipe := rules.followed(value.recipe, func, name, args, kwargs)) is None:
            return NotImplemented
        if recipe is value.recipe:
            return self
        new = DeferredValue(recipe, _again(func, args, kwargs, self.device), value, has_gradients)
        if not is_in_place:
            return family.add(new)
        if recipe.sample.dtype != self.dtype or len(recipe.weights) > len(value.recipe.weights):
            return NotImplemented
        self.cell[0] = new
        return self

    def _split(self, call: Callable[[Tensor], Any], has_gradients: bool) -> Any:
        def part(number: int, whole: Tensor) -> Tensor:
            result: Tensor = call(whole)[number]
            return result

        (value,) = self.cell
        if (recipes := rules.split(value.recipe, call)) is None:
            return NotImplemented
        return tuple(
            self.family.add(DeferredValue(each, functools.partial(part, n), value, has_gradients))
            for n, each in enumerate(recipes)
        )


def deferred(call: HeadCall, width: int) -> Logits:
    recipe = rules.first_recipe(call.hidden, width, call.dtype)
    return Family(call).add(DeferredValue(recipe, call.forward, None, call.has_gradients))


def op_name(func: Any) -> str:
    """A function's name as in `output_layer`, or "" for one that is not torch's own."""
    owner = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
    module = getattr(owner, "__module__", None) or "torch"
    is_torch = module.partition(".")[0] == "torch" and operator_name(func) is None
    name = getattr(owner, "__name__", "") if is_torch else ""
    return rules.OPERATORS.get(name, name)


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | dict):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item)]


def _real(value: Any, op: str) -> Any:
    if isinstance(value, Logits):
        if not value.family.is_computed:
            value.family.compute(op)
        return value.cell[0].real
    if not any(isinstance(leaf, Logits) for leaf in _leaves(value)):
        return value
    if isinstance(value, dict):
        return {name: _real(item, op) for name, item in value.items()}
    return (list if isinstance(value, list) else tuple)(_real(item, op) for item in value)
