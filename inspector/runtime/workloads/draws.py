"""Forcing the random numbers by which a model chooses its path, as layer drop does.

Some step of a long run drops no layer, and that step decides whether the job fits. A model may
skip a layer on a low number or on a high one, so a caller tries both extremes.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import numbers
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import functions_replaced

_SAMPLES = 500  # the extreme of so many passes a threshold of 2% in all but 1 of 24,000 cases
_NEAR_ZERO = 2**-8  # bfloat16 can still tell 1 less this from 1
_SAMPLED = {
    random: "random uniform randint randrange choice",
    numpy.random: "random random_sample rand uniform randint binomial choice",
}
_FILLED = {torch: "rand rand_like randint bernoulli", Tensor: "uniform_ bernoulli bernoulli_"}


class ForcedDraws:
    """While installed, makes small draws as high or as low as they can be."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        # One number for each layer can be a decision. More are data, or a loop that tries again.
        self._most = sum(1 for _ in model.modules())
        self._counts: collections.Counter[object] = collections.Counter()
        self._is_high: bool | None = None
        self.has_drawn = False

    def begin_step(self, is_high: bool | None) -> None:
        """Choose the extreme, or with None leave the draws to chance."""
        self._is_high = is_high
        self._counts.clear()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        tables = (_SAMPLED, self._sampled), (_FILLED, self._filled)
        places = [
            (owner, name, functools.partial(self._draw, functools.partial(force, name)))
            for table, force in tables
            for owner, names in table.items()
            for name in names.split()
        ]
        handlers = {id(getattr(owner, name)): handler for owner, name, handler in places}
        for module in {sys.modules.get(type(each).__module__) for each in self._model.modules()}:
            imported = vars(module).items() if module and module is not torch else ()
            places += [(module, n, handlers[id(v)]) for n, v in imported if id(v) in handlers]
        with functions_replaced(places):
            yield

    def _draw(
        self, force: Callable[..., Any], original: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        drawn, caller = original(*args, **kwargs), sys._getframe(2)
        is_ours = caller.f_globals.get("__name__", "").startswith("inspector.")
        if self._is_high is None or is_ours or not self._could_decide(drawn):
            return drawn
        self._counts[place := (caller.f_code, caller.f_lasti)] += 1
        if self._counts[place] > 4 * self._most:  # two micro-batches, each recomputed
            return drawn
        self.has_drawn = True
        return force(drawn, functools.partial(original, *args, **kwargs))

    def _could_decide(self, drawn: Any) -> bool:
        if isinstance(drawn, Tensor):
            is_list = drawn.is_cpu and drawn.dim() == 1 and len(drawn) <= self._most
            return (is_list or drawn.numel() == 1) and not drawn.requires_grad
        if isinstance(drawn, numpy.ndarray):
            return drawn.ndim == 1 and len(drawn) <= self._most and drawn.dtype.kind in "bif"
        return isinstance(drawn, numbers.Real | numpy.bool_)

    def _sampled(self, name: str, drawn: Any, again: functools.partial[Any]) -> Any:
        if isinstance(drawn, numpy.ndarray) and name == "choice":
            return drawn  # its items may have to differ
        samples = [again() for _ in range(_SAMPLES)]
        if isinstance(drawn, numpy.ndarray):
            return (numpy.max if self._is_high else numpy.min)(samples, axis=0)
        numeric = [each for each in (drawn, *samples) if self._could_decide(each)]
        return max(numeric) if self._is_high else min(numeric)

    def _filled(self, name: str, drawn: Tensor, again: functools.partial[Any]) -> Tensor:
        """Torch's draws are not sampled, since on a GPU each sample would be an allocation."""
        share, keywords = 1 - _NEAR_ZERO if self._is_high else _NEAR_ZERO, again.keywords
        bounds = [each for each in again.args if isinstance(each, int | float)]
        if name.startswith("bernoulli"):
            return drawn.fill_(round(share))
        if name == "randint":
            high = keywords["high"] if "high" in keywords else bounds.pop()
            return drawn.fill_(high - 1 if self._is_high else keywords.get("low", sum(bounds)))
        if name == "uniform_":
            low = bounds[0] if bounds else keywords.get("from", 0)
            high = bounds[1] if bounds[1:] else keywords.get("to", 1)
            return drawn.fill_(low + share * (high - low))
        return drawn.fill_(share)
