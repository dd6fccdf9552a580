"""A stand-in for logits, which records what is done to it until a loss needs it in slices.

Any call that is not known here computes all stand-ins of that forward, by making the recorded calls
for real. From then on they only pass calls on, so views and writes behave as they would have.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.remedies.live import rules
from inspector.remedies.live.rules import SliceRecipe
from inspector.remedies.live.slices import HeadCall, as_called, gradients_of
from inspector.remedies.output_layer import IN_PLACE, SLICEABLE
from inspector.results.errors import InspectorError
from inspector.torch_compat.dispatcher import operator_name
from inspector.torch_compat.tensors import overrides_off

# Answered by the stand-in itself.
_OWN = """shape size dim ndim ndimension numel nelement dtype device layout requires_grad grad_fn
    is_leaf is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex
    element_size itemsize nbytes get_device __len__ __hash__ new_zeros new_ones new_full new_empty
    new_tensor"""
_OF_LAYOUT = "stride is_contiguous"
_COMMUTATIVE = ("mul", "add")


class _Value:
    """What a stand-in stands for: the head's result, or that of a call on another value."""

    def __init__(
        self, recipe: SliceRecipe, make: Callable[..., Tensor], parent: _Value | None
    ) -> None:
        self.recipe, self._make, self._parent = recipe, make, parent
        self.real: Tensor | None = None
        self.history: Any = None  # of `real`, when it was computed

    def computed(self, known: dict[_Value, Tensor], hidden: Tensor) -> Tensor:
        if self not in known:
            parent = self._parent.computed(known, hidden) if self._parent else hidden
            known[self] = self._make(parent)
        return known[self]


class _Family:
    """The stand-ins that come from one call of the head."""

    def __init__(self, call: HeadCall) -> None:
        self.call, self.is_computed, self.is_reduced = call, False, False
        self._members: list[weakref.ref[Logits]] = []

    @property
    def members(self) -> list[Logits]:
        return [member for reference in self._members if (member := reference()) is not None]

    def add(self, value: _Value) -> Logits:
        cell, call = [value], self.call
        inputs = call.hidden, *call.weights, *value.recipe.weights
        with overrides_off():
            member: Logits = _Source.apply(call, cell, *inputs).as_subclass(Logits)
        member.family, member.cell = self, cell
        self._members.append(weakref.ref(member))
        return member

    def compute(self) -> None:
        """Compute all stand-ins at once, because a write to one may or may not reach the others."""
        self.call.check()
        self.call.count("whole")
        values = [member.cell[0] for member in self.members]
        known: dict[_Value, Tensor] = {}
        with torch.inference_mode(False), torch.set_grad_enabled(self.call.has_gradients):
            for value in values:
                value.real = value.computed(known, self.call.hidden)
                value.history = value.real.grad_fn
        self.is_computed = True


class _Source(torch.autograd.Function):
    """A stand-in's own history, for custom Functions, which take it without asking it."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, cell: list[_Value], *inputs: Tensor) -> Tensor:
        ctx.call, ctx.cell = call, cell
        recipe = cell[0].recipe
        return recipe.sample.new_full((), math.nan).expand(recipe.meta.shape)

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


class Logits(Tensor):
    family: _Family
    cell: list[_Value]  # one value, which an in-place call replaces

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
        return func(*_real(args), **_real(kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Give real logits to TorchScript and C++, which do not call `__torch_function__`."""
        with torch.no_grad():
            return func(*_real(args), **_real(kwargs or {}))

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        family, (value,) = self.family, self.cell
        # Wrappers such as FSDP hook all outputs. No gradient would reach one that is left unused.
        if name in _OWN.split() or (name == "register_hook" and family.is_reduced):
            return func(self.cell[0].recipe.sample if "new_" in name else self, *args, **kwargs)
        if name in _OF_LAYOUT.split():
            return func(value.recipe.meta, *args, **kwargs)
        if any(isinstance(each, Logits) for each in _leaves([args, kwargs])):
            return NotImplemented
        if (
            result := rules.reduced(family.call, value.recipe, func, name, args, kwargs)
        ) is not None:
            family.is_reduced = True
            return result
        if torch.is_grad_enabled() != family.call.has_gradients:
            return NotImplemented
        if is_in_place := name in IN_PLACE:
            if len(family.members) > 1:
                return NotImplemented
            func = getattr(Tensor, name := name.removesuffix("_"))
        if name not in SLICEABLE:
            return NotImplemented
        args, kwargs = rules.as_given(args), rules.as_given(kwargs)
        if (recipe := rules.followed(value.recipe, func, name, args, kwargs)) is None:
            return NotImplemented
        if recipe is value.recipe:
            return self
        make = as_called(functools.partial(rules.call_on, func, args, kwargs), recipe.sample.device)
        if not is_in_place:
            return family.add(_Value(recipe, make, value))
        if recipe.sample.dtype != self.dtype or len(recipe.weights) > len(value.recipe.weights):
            return NotImplemented
        self.cell[0] = _Value(recipe, make, value)
        return self


def deferred(call: HeadCall, width: int) -> Logits:
    recipe = rules.first_recipe(call.hidden, width, call.dtype)
    return _Family(call).add(_Value(recipe, call.forward, None))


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


def _real(value: Any) -> Any:
    if isinstance(value, Logits):
        if not value.family.is_computed:
            value.family.compute()
        return value.cell[0].real
    if not any(isinstance(leaf, Logits) for leaf in _leaves(value)):
        return value
    if isinstance(value, dict):
        return {name: _real(item) for name, item in value.items()}
    return (list if isinstance(value, list) else tuple)(map(_real, value))
