"""One stage of a model, which runs the model's own forward with the other stages' modules gone."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from inspector.runtime.ranks.stages.probing import ForwardMap, Spec
from inspector.runtime.workloads.step import Step, default_loss
from inspector.torch_compat.source_lines import outermost
from inspector.torch_compat.tensors import children_of, mapped


class _StageEndedError(Exception):
    """Leaves the model's forward after the stage's last block."""


class _Absent(nn.Module):
    """In place of another stage's module. It has that module's attributes, but no weights."""

    def __init__(self, attributes: Any, answer: Callable[[], Any]) -> None:
        super().__init__()
        vars(self).update(_attributes=attributes, _answer=answer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_attributes"], name)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._answer()


class ModelPart:
    """The blocks from `start` to before `stop`, with the weights that are used around them.

    `model` is a copy of the model's outer modules, so the blocks keep their names. It takes what
    the stage before has sent, and returns what to send, or the loss.
    """

    def __init__(
        self,
        step: Step,
        forward: ForwardMap,
        span: range,
        device: torch.device,
        taken: set[Tensor],
    ) -> None:
        """`taken` has the weights of the rank's other stages. A tied one is copied."""
        self.span, self._device, self._taken = span, device, taken
        self.is_first, self.is_last = span.start == 0, span.stop == len(forward.blocks)
        self.blocks = forward.blocks[span.start : span.stop]
        self.incoming = [] if self.is_first else forward.sent_at(span.start)
        self.outgoing = [] if self.is_last else forward.sent_at(span.stop)
        self._zeros: dict[torch.dtype, Tensor] = {}
        self._copies: dict[Tensor, nn.Parameter] = {}
        self.model = self._copy_of(step.model, forward)
        self._forward = self.model.forward
        self.model.forward = self._run
        self._received: tuple[Tensor, ...] = ()
        self._sent: list[Tensor] = []
        self.step: Step | None = None  # with the inputs and the loss, while one runs
        self.stand_in: Callable[..., Any] | None = None  # runs in place of the model

    def _has(self, positions: Iterable[int]) -> bool:
        return any(self.span.start <= at < self.span.stop + self.is_last for at in positions)

    def _copy_of(self, module: nn.Module, forward: ForwardMap) -> nn.Module:
        if module in self.blocks:
            return module
        needed_at = (at for each in module.modules() for at in forward.needed_at.get(each, ()))
        if module in forward.outputs and not self._has(needed_at):
            is_previous = not self.is_first and module is forward.blocks[self.span.start - 1]
            output = forward.outputs[module]
            make = self._zeros_of if module in forward.overwritten else self._blank
            return _Absent(self._hollow(module), lambda: self._answer(output, is_previous, make))
        twin = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | set) else value
        for name, child in children_of(module):
            twin.add_module(name, self._copy_of(child, forward))
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if self._has(forward.positions.get(weight, [0])):  # an unused one goes to the first
                setattr(twin, name, self._claim(weight))
            else:
                delattr(twin, name)
                setattr(twin, name, self._blank(weight))
        return twin

    def _claim(self, weight: nn.Parameter) -> nn.Parameter:
        if weight not in self._copies:
            is_tied = weight in self._taken
            own = nn.Parameter(weight.detach().clone(), weight.requires_grad) if is_tied else weight
            self._copies[weight] = own
            self._taken.add(weight)
        return self._copies[weight]

    def _blank(self, like: Tensor | Spec) -> Tensor:
        """Zeros that take no memory."""
        if like.dtype not in self._zeros:
            self._zeros[like.dtype] = torch.zeros((), dtype=like.dtype, device=self._device)
        return self._zeros[like.dtype].expand(like.shape)

    def _zeros_of(self, like: Spec) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self._device)

    def _hollow(self, module: nn.Module) -> Any:
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        names = [name for name in vars(module) if not name.startswith("_") and name != "forward"]
        return types.SimpleNamespace(
            **{"bias": None}
            | {name: getattr(module, name) for name in names}
            | {name: self._blank(tensor) for name, tensor in tensors}
            | {name: self._hollow(child) for name, child in module.named_children()}
        )

    def _answer(self, output: Any, is_previous: bool, make: Callable[[Spec], Tensor]) -> Any:
        if self._sent:
            raise _StageEndedError
        received = iter(self._received)
        return mapped(Spec, (lambda _: next(received)) if is_previous else make, output)

    def listen(self) -> None:
        """Call it once the blocks are wrapped, because a wrapper may change what they return."""
        if not self.is_last:
            self.blocks[-1].register_forward_hook(self._note_sent)

    def _note_sent(self, _: nn.Module, __: Any, output: Any) -> None:
        mapped(Tensor, self._sent.append, output)

    @outermost
    def _run(self, *received: Tensor) -> Any:
        if self.stand_in:
            return self.stand_in(*received)
        step, self._received = self.step, received
        assert step
        try:
            with (
                contextlib.suppress(_StageEndedError),
                torch.autocast(self._device.type, step.autocast, step.autocast is not None),
            ):
                return (step.loss or default_loss)(self._forward(*step.args, **step.kwargs))
            return tuple(each.contiguous() for each in self._sent)
        finally:
            self._received, self._sent = (), []
