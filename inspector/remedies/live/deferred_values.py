"""What a stand-in for logits stands for, and how to compute it whole."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.remedies.live.rules import SliceRecipe


class DeferredValue:
    """The head's result, or that of a call on another such value."""

    def __init__(
        self,
        recipe: SliceRecipe,
        make: Callable[[Tensor], Tensor],
        parent: DeferredValue | None,
        has_gradients: bool,
    ) -> None:
        self.recipe, self._make, self.parent = recipe, make, parent
        self.has_gradients = has_gradients
        self.hooks: dict[int, Callable[[Tensor], Tensor | None]] = collections.OrderedDict()
        self.real: Tensor | None = None
        self.history: Any = None  # of `real`, when it was computed

    def lineage(self) -> list[DeferredValue]:
        """This value, and then those that it is made from."""
        return [self, *(self.parent.lineage() if self.parent else ())]

    def computed(
        self, known: dict[DeferredValue, Tensor], hidden: Tensor, with_hooks: bool = True
    ) -> Tensor:
        if self not in known:
            parent = self.parent.computed(known, hidden, with_hooks) if self.parent else hidden
            with torch.set_grad_enabled(self.has_gradients and torch.is_grad_enabled()):
                known[self] = result = self._make(parent)
            if with_hooks and self.hooks and result.requires_grad:
                result.register_hook(self.after_hooks)
        return known[self]

    def after_hooks(self, gradient: Tensor) -> Tensor:
        """Call the hooks on a gradient, as autograd would."""
        for hook in list(self.hooks.values()):
            if (changed := hook(gradient)) is not None:
                gradient = changed
        return gradient
