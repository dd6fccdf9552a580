"""Making the optimizer that a user named."""

from __future__ import annotations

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
    if choice.form == "8bit":
        cls = getattr(library("bitsandbytes", "8-bit optimizers").optim, f"{choice.cls}8bit")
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
    return optimizer
