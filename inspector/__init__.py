"""What a PyTorch training step keeps in memory, and which line keeps it."""

from __future__ import annotations

import importlib
import random
from typing import TYPE_CHECKING, Any

from inspector.results.errors import BudgetError, InspectorError

if TYPE_CHECKING:
    from inspector import export, remedies
    from inspector.analysis.comparing import compare
    from inspector.analysis.estimators.validation import validate
    from inspector.analysis.planning import plan
    from inspector.emulation import emulate
    from inspector.engines.audit import audit
    from inspector.engines.inspect import inspect
    from inspector.engines.observe.block import track
    from inspector.loading import load
    from inspector.present.report import write_report
    from inspector.results.plan import Plan
    from inspector.results.profile import Profile
    from inspector.results.run import Run
    from inspector.studies.scaling import fit_scaling

__all__ = [
    "BudgetError",
    "InspectorError",
    "Plan",
    "Profile",
    "Run",
    "audit",
    "compare",
    "emulate",
    "export",
    "fit_scaling",
    "inspect",
    "load",
    "plan",
    "remedies",
    "track",
    "validate",
    "write_report",
]

# Imported on first use, so that `--help` and reading a profile do not pay for torch.
_HOMES = {
    "inspect": "engines.inspect",
    "track": "engines.observe.block",
    "audit": "engines.audit",
    "compare": "analysis.comparing",
    "emulate": "emulation",
    "write_report": "present.report",
    "validate": "analysis.estimators.validation",
    "fit_scaling": "studies.scaling",
    "plan": "analysis.planning",
    "export": "export",
    "remedies": "remedies",
    "Plan": "results.plan",
    "load": "loading",
    "Profile": "results.profile",
    "Run": "results.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'inspector' has no attribute {name!r}")
    state = random.getstate()  # importing rich draws from it, and the caller may have seeded it
    try:
        home = importlib.import_module(f"inspector.{_HOMES[name]}")
        return home if name in ("export", "remedies") else getattr(home, name)
    finally:
        random.setstate(state)


def __dir__() -> list[str]:
    return __all__
