"""Making a model's output layer return a stand-in, so that the loss can be computed in slices."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from inspector.remedies.live.handle import Handle, Replacement, names_for, submodule
from inspector.remedies.live.kept_weights import KeptWeights, weights_of
from inspector.remedies.live.logits import Family, deferred
from inspector.remedies.live.slices import HeadCall
from inspector.remedies.live.tokenwise import Slicing
from inspector.torch_compat.calls import called_while_tracing
from inspector.torch_compat.tensors import base_of

_MATMULS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class LossHandle(Handle):
    """A handle that counts the results computed in slices, and the logits computed `whole`."""

    sliced = whole = 0


def chunk_loss(model: torch.nn.Module, head: str = "lm_head", tokens: int = 512) -> LossHandle:
    """Compute the output layer and the loss on `tokens` tokens at a time.

    The layer at the path `head` then returns a stand-in for the logits. A cross-entropy of it,
    inside the model or outside, never has the logits whole, and its gradients are equal to
    rounding. Any other use computes them as before, with a warning that names its line.

    If the model calls `F.linear(x, weight)` or `x @ weight.T` itself, `head` is that weight's path.
    """
    handle = LossHandle()
    if (path := _weight_at(model, head)) is None:
        (layer := _Deferring(submodule(model, head), tokens)).install(handle)
    else:
        layer = _defer_matmuls(model, path, tokens, handle)
    _HANDLES[layer] = weakref.ref(handle)
    for hook in (
        register_optimizer_step_pre_hook(functools.partial(_before_step, weakref.ref(layer))),
        register_optimizer_step_post_hook(functools.partial(_after_step, weakref.ref(layer))),
    ):
        handle.undo.callback(hook.remove)
        weakref.finalize(layer, hook.remove)
    _UNCALLED[layer] = weakref.ref(model)
    return handle


# Not attributes, which would be copied and pickled with the model.
_HANDLES: weakref.WeakKeyDictionary[_Deferring, weakref.ref[LossHandle]]
_HANDLES = weakref.WeakKeyDictionary()
_UNCALLED: weakref.WeakKeyDictionary[_Deferring, weakref.ref[Module]]  # with their models
_UNCALLED = weakref.WeakKeyDictionary()
_FAMILIES: weakref.WeakSet[Family] = weakref.WeakSet()


class _Deferring(Slicing):
    is_intercepting = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _warn_of_compiling()
            return self.forward(*args, **kwargs)
        _UNCALLED.pop(self, None)
        is_inference = torch.is_inference_mode_enabled()
        found = None if is_inference else self.probed(args, kwargs)
        tokens = args[0].shape[:-1].numel() if args and isinstance(args[0], Tensor) else 0
        if is_inference and tokens > self.tokens:
            self.warn("is under torch.inference_mode(), where chunk_loss needs no_grad()")
        if found and (found.is_random or hasattr(self.module, "unshard")):
            self.warn("has dropout" if found.is_random else "has its weights only while it runs")
        elif found:
            logits = deferred(HeadCall(self, args[0], found.dtype, self._count), found.width)
            _FAMILIES.add(logits.family)
            return logits
        self._count("whole")
        return self.forward(*args, **kwargs)

    def _count(self, name: str) -> None:
        if not torch.compiler.is_compiling() and self in _HANDLES and (handle := _HANDLES[self]()):
            setattr(handle, name, getattr(handle, name) + 1)


def _warn_of_compiling() -> None:
    _UNCALLED.clear()  # compiled code calls no layer
    warnings.warn(
        "chunk_loss has no effect inside torch.compile. Compile the model's blocks, and leave its "
        "output layer out.",
        stacklevel=1,
    )


# The compiler calls it while it traces, so that the warning does not break the graph.
called_while_tracing(_warn_of_compiling)


def _weight_at(model: Module, path: str) -> str | None:
    """The full name of the matrix that a path means, if it means one."""
    if not isinstance(model, Module) or not isinstance(path, str):
        return None
    weights = dict(model.named_parameters(remove_duplicate=False))
    names = names_for(path, weights)
    is_one = len({id(weights[name]) for name in names}) == 1
    return names[0] if is_one and weights[names[0]].dim() == 2 else None


def _defer_matmuls(model: Module, path: str, tokens: int, handle: Handle) -> _Deferring:
    """Watch each forward around the weight, because a trainer need not call the outermost."""
    with torch.device("meta"):
        layer = _Deferring(torch.nn.Linear(1, 1, bias=False), tokens)
    parts = path.split(".")
    for depth in range(len(parts)):
        module = model.get_submodule(".".join(parts[:depth]))
        has_forward = getattr(module.forward, "__func__", None) is not Module.forward
        if has_forward and parts[depth] != "_orig_mod":
            _DeferringMatmul(module, ".".join(parts[depth:]), layer).install(handle)
    return layer


class _DeferringMatmul(Replacement):
    """A module's forward, in which a matmul with one weight goes through a layer of ours."""

    def __init__(self, module: Module, path: str, layer: _Deferring) -> None:
        super().__init__(module)
        self._path, self.layer = path, layer

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _warn_of_compiling()
        if torch.compiler.is_compiling() or self.layer.is_intercepting:
            return self.forward(*args, **kwargs)
        self.layer.module.weight = self.module.get_parameter(self._path)
        self.layer.is_intercepting = True
        try:
            with _Matmuls(self.layer):
                return self.forward(*args, **kwargs)
        finally:
            self.layer.is_intercepting = False


class _Matmuls(TorchFunctionMode):
    def __init__(self, layer: _Deferring) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATMULS:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            hidden, matrix, bias = (given.pop(key, None) for key in ("input", "weight", "bias"))
            linear: Any = self._layer.module
            is_head = (
                matrix is linear.weight
                if func is F.linear
                else _is_transpose(matrix, linear.weight)
            )
            if is_head and not given and isinstance(bias, torch.nn.Parameter | None):
                linear.bias = bias
                return self._layer(hidden)
        return func(*args, **(kwargs or {}))


def _is_transpose(view: Any, weight: Tensor) -> bool:
    if type(view) is not Tensor or base_of(view) is not weight:
        return False
    is_same = (view.shape[::-1], view.stride()[::-1]) == (weight.shape, weight.stride())
    return is_same and (view.grad_fn is not None) == (
        weight.requires_grad and torch.is_grad_enabled()
    )


def _pending_calls(head: _Deferring | None) -> list[HeadCall]:
    """The calls of a head whose logits are still within reach, and have not been computed."""
    return [each.call for each in _FAMILIES if each.call.head is head and not each.is_computed]


def _keep_weights(head: _Deferring | None) -> None:
    calls = [
        call
        for call in _pending_calls(head)
        if call.is_current and not (call.kept or call.gathered)
    ]
    if head and calls:
        kept = KeptWeights(each for each in weights_of(head.module) if each.tensor.requires_grad)
        for call in calls:
            call.kept = kept


def _before_step(
    head: weakref.ref[_Deferring], optimizer: Optimizer, args: Any, kwargs: Any
) -> Any:
    """Keep the weights for logits that outlive the step. Lightning's come from its closure."""

    def keeping(closure: Callable[[], Any]) -> Any:
        loss = closure()
        _keep_weights(head())
        return loss

    _keep_weights(head())
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": functools.partial(keeping, closure)}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(keeping, args[1])), kwargs
    return None


def _after_step(head: weakref.ref[_Deferring], optimizer: Optimizer, *_: Any) -> None:
    """Mark the calls whose weights were updated: a fused optimizer leaves no sign on tensors."""
    if (layer := head()) is None:
        return
    calls, model = _pending_calls(layer), _UNCALLED[layer]() if layer in _UNCALLED else None
    if not calls and model is None:
        return
    updated = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for call in calls:
        call.is_outdated |= any(id(each) in updated and each.requires_grad for each in call.weights)
    if model is not None and not updated.isdisjoint(map(id, model.parameters())):
        del _UNCALLED[layer]
        warnings.warn(
            f"chunk_loss has no effect: {type(model).__name__} made a step without calling the "
            "output layer that it was given. If forward multiplies by the layer's weight itself, "
            "give that weight's path.",
            stacklevel=1,
        )
