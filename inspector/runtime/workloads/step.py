"""A model, its inputs and its loss: the forward half of one training step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from inspector.results.errors import InspectorError
from inspector.runtime.tensors import find_tensors
from inspector.torch_compat.source_lines import outermost, stands_in_for_user

if TYPE_CHECKING:
    from inspector.runtime.ranks.stages.schedule import Pipeline


@dataclass(frozen=True)
class Step:
    model: torch.nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    loss: Callable[[Any], Tensor] | None = None
    autocast: torch.dtype | None = None
    wrapper: torch.nn.parallel.DistributedDataParallel | None = None  # called for the model
    no_sync: Callable[[], AbstractContextManager[None]] | None = None  # for all but the last batch
    pipeline: Pipeline | None = None  # runs all micro-batches, and `model` is one rank's stages

    def forward(self, device: torch.device) -> Tensor:
        """Run the model and the loss, and keep only the loss."""
        loss = self.loss_of(device)
        _check_loss(loss)
        return loss

    @outermost
    def loss_of(self, device: torch.device) -> Any:
        model = self.model
        # DDP's forward and its gradient hooks talk to other processes, which may not be listening.
        while isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        with (
            torch.autocast(device.type, self.autocast)
            if self.autocast
            else contextlib.nullcontext()
        ):
            called = model if self.wrapper is None else self.wrapper
            return (self.loss or default_loss)(called(*self.args, **self.kwargs))

    @outermost
    def train(
        self,
        device: torch.device,
        optimizer: torch.optim.Optimizer | None,
        micro_batches: int = 1,
        keep: Callable[[Tensor], Tensor] = lambda loss: loss,
    ) -> None:
        """A whole step, which leaves no gradients behind. Each loss passes through `keep`."""
        if self.pipeline:
            self.pipeline(self)
        else:
            for _ in range(micro_batches - 1):
                with self.no_sync() if self.no_sync else contextlib.nullcontext():
                    keep(self.forward(device)).backward()
            keep(self.forward(device)).backward()
        if optimizer:
            optimizer.step()
        (optimizer or self.model).zero_grad()


def make_step(model: Any, args: Any, kwargs: Any, loss: Any) -> Step:
    """Check what a caller handed over."""
    if not isinstance(model, torch.nn.Module):
        raise InspectorError(
            f"The model must be a torch.nn.Module, not {type(model).__name__}. "
            "Wrap a function in a Module whose forward calls it."
        )
    if isinstance(args, Tensor):
        args = (args,)
    # A named tuple, such as a PackedSequence, could be one argument or several.
    if not isinstance(args, tuple | list) or hasattr(args, "_fields"):
        raise InspectorError(
            f"args must be a plain tuple or one tensor, not {type(args).__name__}. "
            "Write (x,) for one argument, and pass keyword arguments as kwargs."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InspectorError(
            f"kwargs must be a dict of keyword arguments, not {type(kwargs).__name__}. "
            "Put all positional arguments in one tuple, as args."
        )
    if loss is not None and not callable(loss):
        raise InspectorError(
            f"loss must be a function from the model's output to a scalar, not "
            f"{type(loss).__name__}. For example: loss=lambda output: output.mean()."
        )
    return Step(model, tuple(args), dict(kwargs or {}), loss)


def step_from(built: Any, factory: str, loss: Any = None) -> Step:
    """Check what a factory returned."""
    if not (isinstance(built, tuple | list) and len(built) in (2, 3)):
        found = f"{len(built)} values" if isinstance(built, tuple | list) else type(built).__name__
        raise InspectorError(
            f"{factory} returned {found}. It must return (model, args) or (model, args, kwargs)."
        )
    try:
        step = make_step(built[0], built[1], built[2] if len(built) == 3 else None, None)
    except InspectorError as error:
        raise InspectorError(f"{factory} returned the wrong thing. {error}") from error
    return make_step(step.model, step.args, step.kwargs, loss)


def own_loss(output: Any) -> Tensor | None:
    """The loss that a model has computed itself, if it has."""
    if isinstance(output, Tensor) and output.dim() == 0:
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else None


@stands_in_for_user
def default_loss(output: Any) -> Any:
    if (loss := own_loss(output)) is not None:
        return loss
    total = None
    for tensor in find_tensors(output):
        if tensor.requires_grad:
            term = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).sum()
            total = term if total is None else total + term
    if total is None:
        raise InspectorError(
            f"The model's output ({type(output).__name__}) holds no tensor that has a gradient, "
            f"so there is no backward to measure. {_GRADIENT_REMEDY}"
        )
    return total


_GRADIENT_REMEDY = (
    "Make sure that a parameter requires a gradient, and that the result is not detached or "
    "computed under no_grad."
)


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise InspectorError(
            f"The loss is a {type(loss).__name__}, not a tensor. Return a scalar tensor, "
            "without calling .item() on it."
        )
    if loss.numel() != 1 or loss.is_complex():
        raise InspectorError(
            f"The loss must be a real scalar, but it has shape {tuple(loss.shape)} and dtype "
            f"{loss.dtype}. Pass a loss function that reduces it, for example with .mean()."
        )
    if not loss.requires_grad:
        raise InspectorError(
            f"The loss has no gradient, so there is no backward to measure. {_GRADIENT_REMEDY}"
        )
