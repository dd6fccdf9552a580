"""A saved profile in the forms that checkpointing planners read, and a run for torch's viewer.

To add one, write a function of a profile in a new module, and give it a row in `FORMATS`. It is
then an attribute of this package, and a value of `inspector export --format`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # for users' editors and type checkers
    from inspector.export.chain import rotor as rotor
    from inspector.export.chain import rotor_text as rotor_text
    from inspector.export.chain import stages as stages
    from inspector.export.dataflow import graph as graph
    from inspector.export.items import knapsack as knapsack
    from inspector.export.remat import twremat as twremat
    from inspector.export.torch_snapshot import snapshot as snapshot


class Format(NamedTuple):
    """An export's function. It returns text, or data that the command writes as JSON."""

    module: str
    function: str
    takes_budget: bool = False  # as its second argument
    has_stages: bool = False  # the command then lists them
    is_of_run: bool = False  # it takes a run, and the command pickles the result


FORMATS = {
    "rotor": Format("chain", "rotor", has_stages=True),
    "rotor-text": Format("chain", "rotor_text", has_stages=True),
    "graph": Format("dataflow", "graph"),
    "twremat": Format("remat", "twremat", takes_budget=True),
    "knapsack": Format("items", "knapsack"),
    "snapshot": Format("torch_snapshot", "snapshot", is_of_run=True),
}

# Imported on first use, so that `--help` can list the formats without paying for pandas.
_MODULES = {each.function: each.module for each in FORMATS.values()} | {"stages": "chain"}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
