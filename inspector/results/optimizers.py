"""Optimizers by the names that users type. This needs no torch."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError, suggestion

NONE = "none"
# After a class's name: its keywords. With "8bit" the class is bitsandbytes' of that name.
_FORMS: dict[str, dict[str, Any]] = {
    "": {},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "momentum": {"momentum": 0.9},
    "8bit": {},
}
_ADAM = ("", "foreach", "fused", "8bit")
# The classes of torch.optim, with their forms.
_CLASSES: dict[str, tuple[str, ...]] = {
    "Adadelta": ("",),
    "Adafactor": ("",),
    "Adagrad": ("",),
    "Adam": _ADAM,
    "Adamax": ("",),
    "AdamW": _ADAM,
    "ASGD": ("",),
    "Muon": ("",),
    "NAdam": ("",),
    "RAdam": ("",),
    "RMSprop": ("",),
    "Rprop": ("",),
    "SGD": ("", "momentum"),
    "SparseAdam": ("",),
}


class OptimizerChoice(NamedTuple):
    cls: str | None  # its name in torch.optim, or None for no optimizer
    form: str
    keywords: dict[str, Any]  # the user's own

    @property
    def family(self) -> str:
        return self.cls.lower() if self.cls else NONE

    @property
    def name(self) -> str:
        return f"{self.family}-{self.form}" if self.form else self.family

    @property
    def options(self) -> dict[str, Any]:
        """All the keywords for its class."""
        return _FORMS[self.form] | self.keywords

    def takes(self, form: str) -> bool:
        """Whether its class also comes in this other form."""
        return form != self.form and self.cls is not None and form in _CLASSES[self.cls]

    def code(self) -> str:
        """The lines that make it, given a variable `model` and the user's own `lr`."""
        assert self.cls
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        maker = f"torch.optim.{self.cls}"
        if self.form == "8bit":
            maker = f"bitsandbytes.optim.{self.cls}8bit"
        return (
            f"import {maker.partition('.')[0]}\n"
            "trained = [weight for weight in model.parameters() if weight.requires_grad]\n"
            f"optimizer = {maker}(trained, lr=lr{options})"
        )


def all_optimizers() -> list[OptimizerChoice]:
    return [OptimizerChoice(cls, form, {}) for cls, forms in _CLASSES.items() for form in forms]


def find_optimizer(name: str, keywords: dict[str, Any] | None = None) -> OptimizerChoice:
    """The optimizer of this name, also as transformers or bitsandbytes spells it."""
    typed = re.sub(r"torch|bnb|[\s_-]", "", name.lower())
    if typed == NONE:
        if keywords:
            raise InspectorError("--optimizer none takes no --optimizer-set. Drop one of them.")
        return OptimizerChoice(None, "", {})
    if typed == "lbfgs":
        raise InspectorError("L-BFGS calls the model itself. Use inspector.track in your own loop.")
    for each in all_optimizers():
        if typed in (each.family + each.form, each.form + each.family):
            return each._replace(keywords=keywords or {})
    known = [each.name for each in all_optimizers()]
    raise InspectorError(
        f"Unknown optimizer {name!r}.{suggestion(name.lower(), known)} Use none or one of "
        f"{', '.join(known)}. For any other, use inspector.track in your own loop."
    )
