"""Running a module that treats each token by itself, such as an MLP, in slices of tokens."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from inspector.remedies.live.handle import Handle, Replacement, checked_tokens, installed
from inspector.remedies.live.probing import Tokenwise, probe
from inspector.runtime.recompute import checkpointed


def chunk_tokens(module: torch.nn.Module, tokens: int = 2048) -> Handle:
    """Run a module on `tokens` tokens at a time, and recompute each slice in backward.

    Its intermediate tensors then never exist whole. Results are equal to rounding, but dropout
    inside it draws other masks. A module that mixes tokens runs whole, with a warning.
    """
    return installed(_InSlices(module, tokens))


class Slicing(Replacement):
    """A forward that takes one tensor, with its tokens in all dimensions but the last."""

    def __init__(self, module: torch.nn.Module, tokens: int) -> None:
        super().__init__(module)
        self.tokens = checked_tokens(tokens)
        self._probed: dict[Any, Tokenwise | None] = {}

    def probed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tokenwise | None:
        """What the module makes of a slice, or None if this call is to run whole."""
        if torch.compiler.is_compiling():
            return None
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.is_nested:
            self.warn("is not called with one plain tensor")
            return None
        if x.shape[:-1].numel() <= self.tokens or x.is_meta or x.layout != torch.strided:
            return None
        kind = x.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = self.module.training, x.dim(), x.dtype, x.device, autocast
        if key not in self._probed:
            self._probed[key] = probe(self.forward, x)
        if self._probed[key] is None:
            self.warn("is not known to treat each token by itself")
        return self._probed[key]

    def warn(self, reason: str) -> None:
        warnings.warn(f"{type(self.module).__name__} {reason}, so it runs whole.", stacklevel=1)

    def on_rows(self, rows: Tensor, dims: int) -> Tensor:
        """The module's result for a matrix of tokens, given to it with so many dimensions."""
        result: Tensor = self.forward(rows[(None,) * (dims - 2)])
        return result.reshape(len(rows), -1)


class _InSlices(Slicing):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not self.probed(args, kwargs):
            return self.forward(*args, **kwargs)
        (x,) = args
        slices = x.flatten(end_dim=-2).split(self.tokens)
        parts = [checkpointed(self.module, self.on_rows, None, {}, s, x.dim()) for s in slices]
        return torch.cat(parts).unflatten(0, x.shape[:-1])
