"""One forward and backward of a small copy, which leaves the copy as it was."""

from __future__ import annotations

import copy
import dataclasses
import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from inspector.remedies.edits import ModelEdit, applied
from inspector.results.errors import InspectorError
from inspector.runtime.tensors import find_tensors
from inspector.runtime.workloads.losses import AssumedLoss
from inspector.runtime.workloads.step import Step
from inspector.torch_compat.dispatcher import TorchDispatchMode

CPU = torch.device("cpu")
MAX_COPIED_ELEMENTS = 2**23  # of the weights that each pass has for itself
_FLOPS_FOR_AN_ELEMENT = 400  # so that a limit on the work also limits what backward keeps
# By operator. No unit is dropped, and noise is one number.
_DRAWS = {"bernoulli": 1, "rand": 0.5, "randn": 0.5, "normal": 0.5}

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class TooLargeError(InspectorError):
    """Even the small copy would take too long, or too much RAM."""

    def __init__(self) -> None:
        super().__init__("It is too large, even with few blocks and short inputs.")


class Operators(TorchDispatchMode):
    """Makes torch's random draws constant, so that they do not depend on how a batch is cut.

    It also keeps new tensors on the CPU, notes what the cross-entropies ignore, and stops a forward
    that does too much work.
    """

    def __init__(self, max_flops: float = math.inf) -> None:
        super().__init__()
        self._flops_left = max_flops
        self.ignored: dict[int, int] = {}  # by `ignore_index`, how many targets had it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and getattr(kwargs.get("device"), "type", None) == "cuda":
            kwargs = kwargs | {"device": CPU}
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.lift_fresh.default:  # `torch.tensor` has made it already
            result = result.cpu()
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if name in _DRAWS:
            result.fill_(_DRAWS[name])
        elif name == "uniform":
            result.fill_(sum((*args[1:], *(0, 1)[len(args) - 1 :])) / 2)
        elif name == "randint":
            result.fill_(max(each for each in args if isinstance(each, int)) - 1)
        elif name in ("nll_loss_forward", "nll_loss2d_forward"):
            _, targets, _, _, index = args
            self.ignored[index] = self.ignored.get(index, 0) + int((targets == index).sum())
        if self._flops_left < math.inf and not func.is_view:
            if formula := flop_registry.get(func.overloadpacket):
                self._flops_left -= formula(*args, **(kwargs or {}), out_val=result)
            self._flops_left -= _FLOPS_FOR_AN_ELEMENT * sum(map(torch.numel, find_tensors(result)))
            if self._flops_left < 0:
                raise TooLargeError
        return result


class Trained(NamedTuple):
    gradients: list[dict[str, Tensor]]  # for each batch, by the weight's name
    state: dict[str, Tensor]  # the buffers and weights after the last


@dataclasses.dataclass(frozen=True)
class SmallCopy:
    step: Step
    shared: Sequence[nn.Parameter]  # large frozen weights, which no pass copies

    @property
    def inputs(self) -> Inputs:
        return self.step.args, self.step.kwargs

    def fresh(self) -> Step:
        """The step with a model of its own, whose buffers and attributes it may change."""
        model = copy.deepcopy(self.step.model, {id(weight): weight for weight in self.shared})
        return _with_loss(dataclasses.replace(self.step, model=model))

    def loss(self, inputs: Inputs, operators: Operators | None = None) -> float:
        with torch.no_grad():
            loss = float(_loss_of(self.fresh(), inputs, operators or Operators()))
        if not math.isfinite(loss):
            raise InspectorError("Its loss is not finite with random weights.")
        return loss

    def trained(self, batches: Sequence[Inputs], edits: Sequence[ModelEdit] = ()) -> Trained:
        step, gradients = self.fresh(), []
        weights = dict(step.model.named_parameters())
        with applied(step.model, edits):
            for inputs in batches:
                loss = _loss_of(step, inputs, operators := Operators())
                with operators:
                    loss.backward()
                gradients.append(
                    {name: w.grad.to_dense() for name, w in weights.items() if w.grad is not None}
                )
                step.model.zero_grad()
        shared = set(self.shared)
        own = {name: weight.detach() for name, weight in weights.items() if weight not in shared}
        return Trained(gradients, own | dict(step.model.named_buffers()))


def _loss_of(step: Step, inputs: Inputs, operators: Operators) -> Tensor:
    args, kwargs = copy.deepcopy(inputs)  # a forward may change them
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)
    with operators:
        return _with_loss(dataclasses.replace(step, args=args, kwargs=kwargs)).loss_of(CPU)


def _with_loss(step: Step) -> Step:
    """The model's own loss. Without one, a mean over examples that depends on every output."""
    assumed = AssumedLoss(step)

    def term(output: Tensor) -> Tensor:
        if output.requires_grad or not torch.is_grad_enabled():
            loss: Tensor = assumed(output)
            if assumed.kind == "cross_entropy":
                return loss
        return (output - 1).square().mean()

    def loss_of(outputs: Any) -> Tensor:
        if (own := assumed.own(outputs)) is not None:
            return own
        floats = [each for each in find_tensors(outputs) if each.is_floating_point()]
        scalars = [each for each in floats if each.dim() == 0]
        # Without a graph, nothing tells `return logits, loss` from a loss's auxiliary term.
        is_whole = scalars and not torch.is_grad_enabled()
        terms = [] if is_whole else [term(each) for each in floats if each.dim()]
        return torch.stack(scalars + terms).sum()

    return dataclasses.replace(step, loss=loss_of)
