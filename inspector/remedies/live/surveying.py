"""Finding the modules that can run in slices of tokens, from one forward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inspector.remedies.live.probing import probe


class Survey(NamedTuple):
    head: str | None  # for `chunk_loss`
    tokenwise: list[str]  # for `chunk_tokens`: the outermost such modules that have weights


def survey(model: torch.nn.Module, forward: Callable[[], Any]) -> Survey:
    """`forward` runs the model and its loss once. A few tokens are enough, and no gradients."""
    calls: dict[str, tuple[Tensor, int] | None] = {}  # an empty input and the output's width
    losses = _Losses(calls)

    def note(name: str, _: Any, args: Any, kwargs: Any, result: Any) -> None:
        is_plain = len(args) == 1 and not kwargs and all(map(torch.is_tensor, (*args, result)))
        if calls.pop(name, True) and is_plain and args[0].dim() > 1 and result.dim() > 1:
            like = args[0].new_empty((*[0] * (args[0].dim() - 1), args[0].shape[-1]))
            calls[name] = like, result.shape[-1]
            probes[name] = (
                torch.is_autocast_enabled(kind := like.device.type),
                torch.get_autocast_dtype(kind),
            )
        else:
            calls[name] = None

    probes: dict[str, tuple[bool, torch.dtype]] = {}
    modules = {name: each for name, each in model.named_modules() if list(each.parameters())}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for name, module in modules.items():
            hook = functools.partial(note, name)
            stack.callback(module.register_forward_hook(hook, with_kwargs=True).remove)
        with losses:
            forward()

    @functools.cache
    def is_tokenwise(name: str) -> bool:
        if not (call := calls.get(name)):
            return False
        with torch.autocast(call[0].device.type, probes[name][1], probes[name][0]):
            return probe(modules[name].forward, call[0]) is not None

    outermost: list[str] = []
    for name in modules:
        if (
            not any(name.startswith(f"{outer}.") for outer in outermost)
            and name
            and is_tokenwise(name)
        ):
            outermost.append(name)
    heads = (name for name in losses.heads if getattr(modules[name], "weight", None) is not None)
    return Survey(next(filter(is_tokenwise, heads), None), outermost)


class _Losses(TorchFunctionMode):
    """Notes the modules that could have made the logits of the largest loss, the latest first."""

    def __init__(self, calls: dict[str, tuple[Tensor, int] | None]) -> None:
        super().__init__()
        self._calls, self._largest = calls, 0
        self.heads: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and args[0].numel() > self._largest:
            self._largest, classes = args[0].numel(), args[0].shape[min(1, args[0].dim() - 1)]
            widths = {name: call[1] for name, call in reversed(self._calls.items()) if call}
            least = min((width for width in widths.values() if width >= classes), default=0)
            # A padded vocabulary is cut before the loss.
            self.heads = [name for name in widths if widths[name] == least < 1.1 * classes]
        return func(*args, **(kwargs or {}))
