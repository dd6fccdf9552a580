"""Making a model's output layer return a stand-in, so that the loss can be computed in slices."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from inspector.remedies.live.handle import Handle, Replacement, submodule
from inspector.remedies.live.logits import deferred
from inspector.remedies.live.slices import HeadCall
from inspector.remedies.live.tokenwise import Slicing
from inspector.torch_compat.tensors import base_of

_MATMULS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class LossHandle(Handle):
    """A handle that counts the results computed in slices, and the logits computed `whole`."""

    sliced = whole = 0


def chunk_loss(model: torch.nn.Module, head: str = "lm_head", tokens: int = 512) -> LossHandle:
    """Compute the output layer and the loss on `tokens` tokens at a time.

    The layer at the path `head` then returns a stand-in for the logits. A cross-entropy of it,
    inside the model or outside, never has the logits whole, and its gradients are equal to
    rounding. Any other use computes them as before.

    If the model calls `F.linear(x, weight)` or `x @ weight.T` itself, `head` is that weight's path.
    """
    handle = LossHandle()
    if _is_weight(model, head):
        (matmul := _DeferringMatmul(model, head, tokens)).install(handle)
        replacement = matmul.layer
    else:
        (replacement := _Deferring(submodule(model, head), tokens)).install(handle)
    _HANDLES[replacement] = weakref.ref(handle)
    hook = register_optimizer_step_post_hook(functools.partial(_outdate, weakref.ref(replacement)))
    handle.undo.callback(hook.remove)
    weakref.finalize(replacement, hook.remove)
    return handle


# Not attributes, which would be copied and pickled with the model.
_HANDLES: weakref.WeakKeyDictionary[_Deferring, weakref.ref[LossHandle]]
_HANDLES = weakref.WeakKeyDictionary()
_CALLS: weakref.WeakSet[HeadCall] = weakref.WeakSet()


class _Deferring(Slicing):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        found = None if torch.is_inference_mode_enabled() else self.probed(args, kwargs)
        if found and (found.is_random or hasattr(self.module, "unshard")):
            self.warn("has dropout" if found.is_random else "has its weights only while it runs")
        elif found:
            _CALLS.add(call := HeadCall(self, args[0], found.dtype, self._count))
            return deferred(call, found.width)
        self._count("whole")
        return self.forward(*args, **kwargs)

    def _count(self, name: str) -> None:
        if not torch.compiler.is_compiling() and self in _HANDLES and (handle := _HANDLES[self]()):
            setattr(handle, name, getattr(handle, name) + 1)


def _is_weight(model: torch.nn.Module, path: str) -> bool:
    weights = (
        model.named_parameters(remove_duplicate=False) if isinstance(model, torch.nn.Module) else ()
    )
    return any(name == path and weight.dim() == 2 for name, weight in weights)


class _DeferringMatmul(Replacement):
    """A model's forward, in which a matmul with one weight goes through a layer of ours."""

    def __init__(self, model: torch.nn.Module, path: str, tokens: int) -> None:
        super().__init__(model)
        with torch.device("meta"):
            self._path, self.layer = path, _Deferring(torch.nn.Linear(1, 1, bias=False), tokens)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.forward(*args, **kwargs)
        self.layer.module.weight = self.module.get_parameter(self._path)
        with _Matmuls(self.layer):
            return self.forward(*args, **kwargs)


class _Matmuls(TorchFunctionMode):
    def __init__(self, layer: _Deferring) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATMULS and not kwargs and all(each is None for each in args[2:]):
            weight: Any = self._layer.module.weight
            if args[1] is weight if func is F.linear else _is_transpose(args[1], weight):
                return self._layer(args[0])
        return func(*args, **(kwargs or {}))


def _is_transpose(view: Any, weight: Tensor) -> bool:
    if type(view) is not Tensor or base_of(view) is not weight:
        return False
    is_same = (view.shape[::-1], view.stride()[::-1]) == (weight.shape, weight.stride())
    return is_same and (view.grad_fn is not None) == (
        weight.requires_grad and torch.is_grad_enabled()
    )


def _outdate(head: weakref.ref[_Deferring], optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Mark the calls whose weights were updated: a fused optimizer leaves no sign on tensors."""
    if calls := [call for call in _CALLS if call.head is head()]:
        updated = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for call in calls:
            call.is_outdated |= not updated.isdisjoint(map(id, call.weights))
