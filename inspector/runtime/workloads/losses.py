"""The loss that a script would use for a model that returns none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from inspector.results.fit_schema import LossKind
from inspector.runtime.tensors import find_tensors, history_of, walk_graph
from inspector.runtime.workloads.step import Step, default_loss, own_loss
from inspector.torch_compat.autograd import leaf_of
from inspector.torch_compat.distributed import is_dtensor
from inspector.torch_compat.source_lines import stands_in_for_user

_CONVOLUTIONS = nn.modules.conv._ConvNd


class AssumedLoss:
    """The model's own loss, or a cross-entropy if it returns classes, or else the outputs' sum.

    An output looks like classes if it is as wide as a layer that could have scored them. It does
    not if it has an input's shape, as a denoiser's has, or the width of a transformer's features.
    """

    def __init__(self, step: Step) -> None:
        layers = list(step.model.modules())
        self._tables = {each.num_embeddings for each in layers if isinstance(each, nn.Embedding)}
        self._channels = {each.out_channels for each in layers if isinstance(each, _CONVOLUTIONS)}
        self._widths = {getattr(each, "out_features", None) for each in layers}
        for matrix in step.model.parameters():
            is_loose = not nn.parameter.is_lazy(matrix) and matrix.dim() == 2
            self._widths.update(matrix.shape if is_loose else ())
        norms = [each for each in layers if "Norm" in type(each).__name__]
        self._features = {
            weight.shape[0]
            for norm in norms
            for weight in norm.parameters()
            if not nn.parameter.is_lazy(weight) and weight.dim() == 1
        }
        inputs = find_tensors((step.args, step.kwargs))
        self._inputs = {
            each.shape for each in inputs if each.is_floating_point() and not each.is_nested
        }
        self._may_have_targets = len(inputs) > 1
        self.kind: LossKind | None = None  # once it has been called
        self.classes: int | None = None

    @stands_in_for_user
    def __call__(self, output: Any) -> Any:
        if (loss := self.own(output)) is not None:
            self.kind = "own"
            return loss
        logits = _main_tensor(output)
        if logits is None or (dim := self._class_dim(logits)) is None:
            self.kind = "sum"
            return default_loss(output) if torch.is_grad_enabled() else output
        self.kind, self.classes = "cross_entropy", logits.shape[dim]
        scores = logits.flatten(0, -2) if dim == -1 else logits
        shape = scores.shape[0], *scores.shape[2:]
        labels = torch.zeros(shape, dtype=torch.long, device=scores.device)
        loss = nn.functional.cross_entropy(scores, labels)
        # An auxiliary head trains too.
        others = [
            each for each in find_tensors(output) if each is not logits and each.requires_grad
        ]
        return loss + default_loss(others) if others else loss

    def own(self, output: Any) -> Tensor | None:
        """The model's loss, also as in `return logits, loss` or as a detector's several losses.

        Scalars are the loss if they train every weight that the other outputs would. Otherwise
        they are only a term of it, as a balancing loss or a commitment loss is.
        """
        if (loss := own_loss(output)) is not None:
            return loss
        trained = [each for each in find_tensors(output) if each.requires_grad]
        scalars = [each for each in trained if each.dim() == 0 and each.is_floating_point()]
        others = [each for each in trained if each.dim()]
        if not scalars or (others and not _weights_behind(others) <= _weights_behind(scalars)):
            return None
        # All outputs of a compiled graph have one node, which hides what depends on what.
        is_hidden = {*map(history_of, scalars)} & {*map(history_of, others)}
        if is_hidden and not self._may_have_targets:
            return None
        return sum(scalars[1:], scalars[0])

    def _class_dim(self, scores: Tensor) -> int | None:
        is_plain = scores.layout is torch.strided and not (scores.is_nested or is_dtensor(scores))
        if not (is_plain and scores.is_floating_point() and scores.dim() > 1):
            return None
        if scores.shape in self._inputs or (torch.is_grad_enabled() and not scores.requires_grad):
            return None
        channels, width = scores.shape[1], scores.shape[-1]
        if width > 1 and width in self._tables:
            return -1
        if channels > 1 and channels in self._channels:
            return 1
        is_features = scores.dim() > 2 and width in self._features
        return -1 if width > 1 and width in self._widths and not is_features else None


def _weights_behind(tensors: list[Tensor]) -> set[int]:
    """The ids of the leaves that a backward from these tensors would reach."""
    nodes, exits = walk_graph(filter(None, map(history_of, tensors)), since=0)
    leaves = map(leaf_of, (*nodes, *(node for node, _ in exits)))
    return {id(leaf) for leaf in leaves if leaf is not None}


def _main_tensor(output: Any) -> Tensor | None:
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    if isinstance(logits, Tensor):
        return logits
    floats = (each for each in find_tensors(output) if each.is_floating_point())
    return next((each for each in floats if each.dim()), None)
