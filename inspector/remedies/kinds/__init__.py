"""One file for each remedy, with one subclass of `Remedy`. A new file needs no entry anywhere."""

from __future__ import annotations

import importlib
import pkgutil

from inspector.remedies.remedy import Remedy


def all_kinds() -> list[type[Remedy]]:
    """The cheapest first."""
    names = [f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__)]
    found = [
        value
        for name in names
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, type) and issubclass(value, Remedy) and value.__module__ == name
    ]
    return sorted(found, key=lambda kind: kind.cost)
