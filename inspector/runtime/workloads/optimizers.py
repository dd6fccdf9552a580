"""Making the optimizer that a user named."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from inspector.results.errors import InspectorError, describe
from inspector.results.optimizers import OptimizerChoice
from inspector.runtime.workloads.zoo.common import library
from inspector.torch_compat import distributed


def make_optimizer(choice: OptimizerChoice, model: torch.nn.Module) -> Optimizer | None:
    if choice.cls is None:
        return None
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:
        raise InspectorError(
            "No parameter of the model requires a gradient, so there is nothing to optimize. "
            "Unfreeze one, or use --optimizer none."
        )
    if name := choice.bitsandbytes_class:
        cls = getattr(library("bitsandbytes", "8-bit and paged optimizers").optim, name)
    else:
        cls = getattr(torch.optim, choice.cls)
    # One foreach kernel cannot take both sharded and whole weights.
    groups = [[w for w in trained if distributed.is_dtensor(w) == kind] for kind in (False, True)]
    try:
        optimizer: Optimizer = cls([{"params": each} for each in groups if each], **choice.options)
    except Exception as error:
        raise InspectorError(
            f"Making the optimizer {choice.name} raised {describe(error)}. Check --optimizer and "
            "--optimizer-set."
        ) from error
    if choice.is_8bit:
        _keep_embeddings_in_float32(optimizer, model)
    return optimizer


def _keep_embeddings_in_float32(optimizer: Any, model: torch.nn.Module) -> None:
    """Do as `OptimizerChoice.code` does, but on a copy of bitsandbytes' global manager.

    That one remembers weights by their position, and would apply this to later optimizers too.
    """
    manager = optimizer.mng = copy.copy(optimizer.mng)
    vars(manager).update({name: copy.copy(value) for name, value in vars(manager).items()})
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            manager.register_module_override(module, "weight", {"optim_bits": 32})
