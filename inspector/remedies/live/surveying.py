"""Finding the modules that can run in slices of tokens, from one forward."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from inspector.remedies.live.logits import op_name
from inspector.remedies.live.probing import probe
from inspector.remedies.output_layer import LOSSES, find_output_layer


class Survey(NamedTuple):
    head: str | None  # for `chunk_loss`
    tokenwise: list[str]  # for `chunk_tokens`: the outermost such modules that have weights


def survey(model: torch.nn.Module, forward: Callable[[], Any]) -> Survey:
    """Find what can be sliced. `forward` runs the model and its loss once, on a few tokens."""
    calls: dict[str, Tensor | None] = {}  # an empty input, if all its calls took one tensor
    makers = _Makers()

    def note(name: str, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        is_plain = len(args) == 1 and not kwargs and all(map(torch.is_tensor, (*args, result)))
        if calls.get(name, True) is not None and is_plain and min(args[0].dim(), result.dim()) > 1:
            calls[name] = args[0].new_empty((*[0] * (args[0].dim() - 1), args[0].shape[-1]))
            kind = args[0].device.type
            probes[name] = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
            if getattr(module, "weight", None) is not None:
                makers.of[result] = _Maker("", makers.of.get(result), name)
        else:
            calls[name] = None

    probes: dict[str, tuple[bool, torch.dtype]] = {}
    modules = {name: each for name, each in model.named_modules() if list(each.parameters())}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for name, module in modules.items():
            hook = functools.partial(note, name)
            stack.callback(module.register_forward_hook(hook, with_kwargs=True).remove)
        with makers:
            forward()

    @functools.cache
    def is_tokenwise(name: str) -> bool:
        if (like := calls.get(name)) is None:
            return False
        with torch.autocast(like.device.type, probes[name][1], probes[name][0]):
            return probe(modules[name].forward, like) is not None

    outermost: list[str] = []
    for name in modules:
        if (
            not any(name.startswith(f"{outer}.") for outer in outermost)
            and name
            and is_tokenwise(name)
        ):
            outermost.append(name)

    def op_of(maker: _Maker) -> str:
        """The op, or none for a layer. One that cannot be sliced only passes its result on."""
        return maker.op if maker.module is None else "" if is_tokenwise(maker.module) else "view"

    head = makers.loss and find_output_layer(makers.loss, op_of, lambda maker: maker.earlier)
    return Survey(head.module if head else None, outermost)


@dataclasses.dataclass(frozen=True, eq=False)
class _Maker:
    """A call of a function, or of a layer."""

    op: str
    earlier: _Maker | None  # that of its largest operand, or for a layer the last call inside it
    module: str | None = None


class _Makers(TorchFunctionMode):
    """Notes what made each tensor, and the largest loss."""

    def __init__(self) -> None:
        super().__init__()
        self.of, self._largest = WeakIdKeyDictionary(), 0
        self.loss: _Maker | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, Tensor)]
        if tensors and isinstance(result, Tensor):
            operand = max(tensors, key=torch.numel)
            self.of[result] = maker = _Maker(op_name(func), self.of.get(operand))
            if maker.op in LOSSES and operand.numel() > self._largest:
                self.loss, self._largest = maker, operand.numel()
        return result
