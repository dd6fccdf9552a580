"""The calls on logits that can be made on a slice of tokens instead, and how."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inspector.remedies import output_layer
from inspector.remedies.live.slices import HeadCall, as_called

# By the names of Python's operators, those of their functions.
OPERATORS = {f"__{side}{name}__": name for name in ("mul", "add", "sub") for side in ("", "r")}
OPERATORS |= dict.fromkeys(("__div__", "__rdiv__", "__truediv__", "__rtruediv__"), "div")
OPERATORS |= {
    "__neg__": "neg",
    "__getitem__": "getitem",
    "__idiv__": "div_",
    "__itruediv__": "div_",
}
OPERATORS |= {f"__i{name}__": f"{name}_" for name in ("mul", "add", "sub")}
OPERATORS["data"] = "detach"
SPLITS = ("split", "chunk", "unbind")
_TO_DEVICE = ("cpu", "cuda")
FOLLOWED = output_layer.SLICEABLE.union(_TO_DEVICE, ["detach", "narrow"])


class SliceRecipe(NamedTuple):
    """How to get some tokens of a tensor from the head's result for those tokens."""

    meta: Tensor  # has its shape and strides
    sample: Tensor  # a matrix of no tokens, with its width, dtype and device
    rows: Tensor  # which token each is. It has the same shape, with 1 for the classes
    axis: int  # of the classes
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    weights: tuple[Tensor, ...] = ()  # of the steps, such as a learned temperature

    def placeholder(self) -> Tensor:
        """A tensor of its shape that takes no memory."""
        return self.sample.new_full((), math.nan).expand(self.meta.shape)


def first_recipe(hidden: Tensor, width: int, dtype: torch.dtype) -> SliceRecipe:
    tokens, device = hidden.shape[:-1], hidden.device
    meta = torch.empty((*tokens, width), dtype=dtype, device="meta")
    rows = torch.arange(tokens.numel(), device=device).view(*tokens, 1)
    return SliceRecipe(meta, torch.empty((0, width), dtype=dtype, device=device), rows, len(tokens))


def call_on(func: Any, args: Any, kwargs: Any, tensor: Tensor) -> Any:
    return func(tensor, *args, **kwargs)


def as_given(value: Any) -> Any:
    """Arguments with their tensors copied, because the call is made again later."""
    if type(value) is dict:
        return {name: as_given(item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(as_given, value))
    return value.clone() if isinstance(value, Tensor) else value


def followed(old: SliceRecipe, func: Any, name: str, args: Any, kwargs: Any) -> SliceRecipe | None:
    """The recipe after a call: None if it cannot be sliced, and `old` if it returns its input."""
    call = functools.partial(call_on, func, args, kwargs)
    is_last = old.axis == old.meta.dim() - 1
    if "out" in kwargs:
        return None
    if name == "detach":
        return old._replace(weights=())
    if name in output_layer.CASTS or name in _TO_DEVICE:
        cast = call(old.sample)
        if not isinstance(cast, Tensor) or cast.device != old.sample.device:
            return None
        if "memory_format" in kwargs or not cast.is_floating_point():
            return None
        return old if cast is old.sample else _then(old, lambda x, to=cast.dtype: x.to(to))
    if name in output_layer.ELEMENTWISE:
        return _elementwise(old, func, args, kwargs)
    if name in output_layer.SOFTMAXES and _is_over_classes(old, args, kwargs):
        dtype = kwargs.get("dtype", next((a for a in args if isinstance(a, torch.dtype)), None))
        return _then(old, functools.partial(getattr(F, name), dim=1, dtype=dtype))
    if name in output_layer.COPYING:
        return old if (meta := call(old.meta)) is old.meta else old._replace(meta=meta)
    if name in output_layer.MOVING:
        marks = torch.empty([1 + (i == old.axis) for i in range(old.meta.dim())], device="meta")
        return old._replace(
            meta=call(old.meta), rows=call(old.rows), axis=call(marks).shape.index(2)
        )
    if name in output_layer.RESHAPING and is_last:
        meta = call(old.meta)
        if meta.dtype != old.meta.dtype or meta.shape[-1:] != old.meta.shape[-1:]:
            return None
        return old._replace(
            meta=meta, rows=old.rows.reshape(*meta.shape[:-1], 1), axis=meta.dim() - 1
        )
    if name == "narrow" and len(args) == 3 and not _is_over_classes(old, args, kwargs):
        return old._replace(meta=call(old.meta), rows=call(old.rows))
    return _indexed(old, args[0]) if name == "getitem" and is_last else None


def split(old: SliceRecipe, call: Callable[[Tensor], Any]) -> list[SliceRecipe] | None:
    """The recipes of the parts that one of `SPLITS` gives, if it leaves the classes together."""
    metas = call(old.meta)
    is_last = old.axis == old.meta.dim() - 1
    if not is_last or any(meta.shape[-1:] != old.meta.shape[-1:] for meta in metas):
        return None
    if len(parts := call(old.rows)) != len(metas):
        return None
    pairs = zip(metas, parts, strict=True)
    return [old._replace(meta=meta, rows=rows, axis=rows.dim() - 1) for meta, rows in pairs]


def _then(old: SliceRecipe, step: Callable[..., Tensor]) -> SliceRecipe:
    step = as_called(step, old.sample.device)
    with torch.no_grad():
        sample = step(old.sample)
    meta = torch.empty_like(old.meta, dtype=sample.dtype)
    return old._replace(meta=meta, sample=sample, steps=(*old.steps, step))


def _elementwise(old: SliceRecipe, func: Any, args: Any, kwargs: Any) -> SliceRecipe | None:
    """The recipe after an elementwise call, if its other operands are alike for every token."""
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    for each in tensors:
        is_row = old.axis == old.meta.dim() - 1 and each.shape[:-1].numel() == 1
        if each.dim() > old.meta.dim() or not (is_row or each.numel() == 1):
            return None
        if each.numel() not in (1, old.sample.shape[1]) or each.is_complex():
            return None
    new = _then(old, lambda x: func(x, *args, **kwargs).flatten(end_dim=-2))
    return new._replace(weights=(*old.weights, *(each for each in tensors if each.requires_grad)))


def _indexed(old: SliceRecipe, index: Any) -> SliceRecipe | None:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(i is None or i is ... or type(i) in (int, slice, Tensor) for i in items):
        return None
    is_mask = [isinstance(i, Tensor) and i.dtype in (torch.bool, torch.uint8) for i in items]
    pairs = zip(items, is_mask, strict=True)
    taken = sum(i.dim() if mask else i is not None and i is not ... for i, mask in pairs)
    rest = [slice(None)] * (old.meta.dim() - taken)
    place = next((n for n, item in enumerate(items) if item is ...), len(items))
    items[place : place + 1] = rest
    *tokens, classes = items
    if taken > old.meta.dim() or type(classes) is not slice:
        return None
    rows = old.rows[(*tokens, slice(None))]
    if any(isinstance(item, Tensor) for item in items):
        meta = old.meta.new_empty((*rows.shape[:-1], old.meta[..., classes].shape[-1]))
    else:
        meta = old.meta[index]
    new = old if classes == slice(None) else _then(old, lambda x: x[:, classes])
    return new._replace(meta=meta, rows=rows, axis=rows.dim() - 1)


def _is_over_classes(recipe: SliceRecipe, args: Any, kwargs: Any) -> bool:
    dim, count = kwargs.get("dim", args[0] if args else None), recipe.meta.dim()
    return type(dim) is int and dim in (recipe.axis, recipe.axis - count)


def reduced(
    call: HeadCall, recipe: SliceRecipe, func: Any, name: str, args: Any, kwargs: Any
) -> Tensor | None:
    """The result of a call that leaves a figure or a few for each token. None for other calls."""
    if "out" in kwargs or not recipe.rows.numel():
        return None
    if func in (F.cross_entropy, F.nll_loss):
        bound = inspect.signature(func).bind(None, *args, **kwargs)
        return _loss(call, recipe, func, {k: v for k, v in bound.arguments.items() if k != "input"})
    if name not in output_layer.REDUCTIONS or not _is_over_classes(recipe, args, kwargs):
        return None
    shape = recipe.rows.squeeze(recipe.axis).shape
    options = {key: value for key, value in kwargs.items() if key not in ("dim", "index")}
    if name == "gather":
        index = kwargs["index"] if "index" in kwargs else args[-1]
        if index.dim() != recipe.meta.dim() or index.movedim(recipe.axis, -1).shape[:-1] != shape:
            return None
        index = index.movedim(recipe.axis, -1).reshape(shape.numel(), -1).clone()
        result = _by_token(call, recipe, lambda x, part: x.gather(1, index[part], **options))
    else:
        result = _by_token(call, recipe, lambda x, _: func(x, 1, *args[1:], **options))
    if result.dim() == 1:
        return result.view(shape)
    return result.view(*shape, -1).movedim(-1, recipe.axis).contiguous()


def _loss(call: HeadCall, recipe: SliceRecipe, func: Any, options: dict[str, Any]) -> Tensor | None:
    target, how = options.pop("target"), options.pop("reduction", "mean")
    weight, shape = options.get("weight"), recipe.rows.squeeze(recipe.axis).shape
    is_legacy = any(options.get(name) is not None for name in ("size_average", "reduce"))
    if is_legacy or how not in ("mean", "sum", "none") or recipe.axis != 1:
        return None
    if target.shape != shape or target.dtype != torch.int64:
        return None
    if weight is not None and weight.requires_grad:
        return None
    labels, options = target.flatten().clone(), as_given(options)
    losses = _by_token(call, recipe, lambda x, at: func(x, labels[at], reduction="none", **options))
    if how == "none":
        return losses.view(shape)
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if how == "mean":
        counted = labels != options.get("ignore_index", -100)
        shares = counted if weight is None else weight[labels * counted].to(total.dtype) * counted
        # With no label at all the loss is NaN, as torch's is, and the gradients are zero.
        total = torch.where(counted.any(), total / shares.sum().where(counted.any(), 1), torch.nan)
    return total.to(losses.dtype)


def _by_token(
    call: HeadCall, recipe: SliceRecipe, last: Callable[[Tensor, slice], Tensor]
) -> Tensor:
    steps, finish = recipe.steps, as_called(last, recipe.sample.device)

    def reduction(logits: Tensor, part: slice) -> Tensor:
        for step in steps:
            logits = step(logits)
        return finish(logits, part)

    with torch.set_grad_enabled(torch.is_grad_enabled() and call.has_gradients):
        return call.reduce(recipe.rows.flatten(), reduction, plain=not recipe.weights)
