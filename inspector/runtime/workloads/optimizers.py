"""Optimizers by the names that users type."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from inspector.results.errors import InspectorError, describe, suggestion
from inspector.runtime.workloads.zoo.common import library
from inspector.torch_compat import distributed

NONE = "none"
# After a class's name: its keywords, or None for bitsandbytes' class of that name.
_FORMS: dict[str, dict[str, Any] | None] = {
    "": {},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "momentum": {"momentum": 0.9},
    "8bit": None,
}
_FORMS_OF = {"adamw": "foreach fused 8bit", "adam": "foreach fused 8bit", "sgd": "momentum"}


@dataclass(frozen=True)
class OptimizerChoice:
    cls: type[Optimizer] | None
    form: str
    keywords: dict[str, Any]

    @property
    def family(self) -> str:
        return self.cls.__name__.lower() if self.cls else NONE

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.family, self.form)))

    def takes(self, form: str) -> bool:
        return form != self.form and form in _FORMS_OF.get(self.family, "").split()

    def code(self) -> str:
        """For a variable `model`, and the user's own `lr`."""
        assert self.cls
        options = "".join(f", {key}={value!r}" for key, value in self._options().items())
        maker = f"torch.optim.{self.cls.__name__}"
        if self.form == "8bit":
            maker = f"bitsandbytes.optim.{self.cls.__name__}8bit"
        return (
            f"import {maker.partition('.')[0]}\n"
            "trained = [weight for weight in model.parameters() if weight.requires_grad]\n"
            f"optimizer = {maker}(trained, lr=lr{options})"
        )

    def make(self, model: torch.nn.Module) -> Optimizer | None:
        if (cls := self.cls) is None:
            return None
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if not trained:
            raise InspectorError(
                "No parameter of the model requires a gradient, so there is nothing to optimize. "
                "Unfreeze one, or use --optimizer none."
            )
        if self.form == "8bit":
            cls = getattr(library("bitsandbytes", "8-bit optimizers").optim, f"{cls.__name__}8bit")
        # One foreach kernel cannot take both sharded and whole weights.
        groups = [
            [w for w in trained if distributed.is_dtensor(w) == kind] for kind in (False, True)
        ]
        try:
            return cls([{"params": each} for each in groups if each], **self._options())
        except Exception as error:
            raise InspectorError(
                f"Making the optimizer {self.name} raised {describe(error)}. Check --optimizer and "
                "--optimizer-set."
            ) from error

    def _options(self) -> dict[str, Any]:
        return (_FORMS[self.form] or {}) | self.keywords


def find_optimizer(name: str, keywords: dict[str, Any] | None = None) -> OptimizerChoice:
    """It also takes a name as transformers or bitsandbytes spells it."""
    classes = {
        key.lower(): cls
        for key, cls in vars(torch.optim).items()
        if isinstance(cls, type) and key not in ("Optimizer", "LBFGS")
    }
    known = {
        "-".join(filter(None, (family, form))): (cls, form)
        for family, cls in sorted(classes.items())
        for form in ("", *_FORMS_OF.get(family, "").split())
    }
    typed = re.sub(r"torch|bnb|[\s_-]", "", name.lower())
    if typed == NONE:
        if keywords:
            raise InspectorError("--optimizer none takes no --optimizer-set. Drop one of them.")
        return OptimizerChoice(None, "", {})
    if typed == "lbfgs":
        raise InspectorError("L-BFGS calls the model itself. Use inspector.track in your own loop.")
    for cls, form in known.values():
        if typed in (cls.__name__.lower() + form, form + cls.__name__.lower()):
            return OptimizerChoice(cls, form, keywords or {})
    raise InspectorError(
        f"Unknown optimizer {name!r}.{suggestion(name.lower(), known)} Use none or one of "
        f"{', '.join(known)}. For any other, use inspector.track in your own loop."
    )
