"""Giving `import flash_attn` the stand-in, unless the program only looks for the package."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

from inspector.emulation.packages.checks import insists
from inspector.emulation.packages.fallbacks import has_fallback
from inspector.patching import Function, replace_on_import

if TYPE_CHECKING:
    from importlib.metadata import Distribution

VERSION = "2.8.3"  # whose allocations the stand-in makes
AS_INSTALLED = "INSPECTOR_FLASH_ATTN"

_PACKAGE, _INTERFACE = "flash_attn", "flash_attn.flash_attn_interface"
_OURS = {  # by the package's module, ours that has its contents
    _PACKAGE: "interface",
    _INTERFACE: "interface",
    "flash_attn.bert_padding": "bert_padding",
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.losses.cross_entropy": "cross_entropy",
    "flash_attn.ops.triton.cross_entropy": "cross_entropy",
    "flash_attn.ops.triton.rotary": "rotary",
    "flash_attn.utils.distributed": "distributed",
}
_FOLDERS = {name.rpartition(".")[0] for name in _OURS} - {""} | {"flash_attn.ops"}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def stand_in(name: str = _PACKAGE) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_OURS[name]}")


def is_stand_in(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), _Loader)


def _counts_as_installed() -> bool:
    return os.environ.get(AS_INSTALLED) == "1"


class _Finder(importlib.abc.MetaPathFinder):
    _is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_searching or (name not in _OURS and name not in _FOLDERS):
            return None
        if not is_stand_in(sys.modules.get(_PACKAGE)):
            is_needed = _counts_as_installed() or (
                not has_fallback() if _is_importing() else insists(None)
            )
            if not (is_needed and self._is_missing(name)):
                return None
        return ModuleSpec(name, _Loader(), is_package=name in _FOLDERS)

    def _is_missing(self, name: str) -> bool:
        """Of a package whose compiled part cannot load, only the module that loads it is."""
        if name == _PACKAGE:
            try:
                self._is_searching = True
                spec = importlib.util.find_spec(name)
            finally:
                self._is_searching = False
            return not (spec and spec.origin)  # a folder of that name is no installation
        return name == _INTERFACE and not _has_kernels()

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = (getattr(context, "name", None) or _PACKAGE).lower().replace("-", "_")
        if wanted == _PACKAGE and _counts_as_installed() and not _is_on_path():
            yield _distribution()


def _is_on_path() -> bool:
    return bool((spec := PathFinder.find_spec(_PACKAGE)) and spec.origin)


def _is_importing() -> bool:
    """Whether an import has asked the finder, and not `importlib.util.find_spec`."""
    return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


def _has_kernels() -> bool:
    try:
        importlib.import_module("torch")  # whose libraries the extension links to
        importlib.import_module("flash_attn_2_cuda")
    except (ImportError, OSError):
        return False
    return True


def _distribution() -> Distribution:
    from importlib.metadata import Distribution  # it is slow to import, and each Python starts here

    files = {"METADATA": f"Name: flash_attn\nVersion: {VERSION}\n", "top_level.txt": _PACKAGE}

    class _Distribution(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return path

    return _Distribution()


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in _OURS:
            return
        ours = stand_in(module.__name__)
        vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        if fallback := vars(ours).get("__getattr__"):
            vars(module).update(__getattr__=fallback)
        if module.__name__ == _PACKAGE:
            vars(module).update(__version__=VERSION)
            importlib.import_module(_INTERFACE)
            _hide_from_find_spec()


@functools.cache
def _hide_from_find_spec() -> None:
    """A library that found the stand-in by looking would go on to import parts that it lacks."""
    replace_on_import({"importlib.util:find_spec": _find_spec})


def _find_spec(original: Function, name: str, package: str | None = None) -> ModuleSpec | None:
    spec = original(name, package)
    is_ours = spec and isinstance(spec.loader, _Loader)
    return None if is_ours and not (_counts_as_installed() or insists(None)) else spec
