"""Learning which of a task's slow imports a server may do for the next task of its target."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder
from typing import Any

TORCH = ("inspector", "torch", "triton", "sympy", "numpy")
# Slow to import and safe to fork. bitsandbytes is not safe: importing it starts CUDA.
LIBRARIES = ("transformers", "timm", "torchvision", "diffusers", "peft")


class ImportLog:
    """An entry of `sys.meta_path` that finds nothing, and notes what is imported.

    An import may be done earlier only if that gives the same module. So none counts once a variable
    has changed, which a library may read, or if the user's `sys.path` hides an installed package.
    """

    def __init__(self) -> None:
        self._path, self._variables = list(sys.path), _variables()
        self._names: list[str] = []
        self._has_same_variables = True
        self._packages: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        package = name.partition(".")[0]
        self._packages.add(package)
        if self._has_same_variables and package in TORCH + LIBRARIES:
            self._has_same_variables = _variables() == self._variables
            if self._has_same_variables:
                self._names.append(name)

    def preloadable(self) -> tuple[str, ...]:
        allowed: tuple[str, ...] = TORCH + LIBRARIES
        if "bitsandbytes" in sys.modules or any(map(self._is_hidden, self._packages)):
            allowed = TORCH
        names = (name for name in self._names if name in sys.modules)
        return tuple(name for name in names if name.partition(".")[0] in allowed)

    def _is_hidden(self, package: str) -> bool:
        used = getattr(sys.modules.get(package), "__spec__", None)
        if not (used and used.has_location):
            return False
        installed = PathFinder.find_spec(package, self._path)
        return bool(installed and installed.has_location and installed.origin != used.origin)


def _variables() -> dict[str, str]:
    """The environment, but for the variable that torch sets when it is left out."""
    return {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
