"""A call's arguments as source text, with its tensors and unspellable objects set aside."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from inspector.torch_compat.tensors import tensors_in

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_LITERALS = (bool, int, str, bytes, type(None))
_LONGEST_ARRAY = 4096


class Arguments:
    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.tensors: list[Tensor] = []  # x0, x1, ...
        self.objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._given = args, kwargs
        self.positional = tuple([self._spell(arg) for arg in args])
        self.keywords = tuple([(name, self._spell(arg)) for name, arg in kwargs.items()])

    def destinations(self) -> list[Tensor]:
        """What a torch function writes to, if it writes at all."""
        args, kwargs = self._given
        return tensors_in(kwargs.get("out")) or tensors_in(args[:1])

    def plain(self) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as `schema.CallRecord` has them."""
        positions = {id(tensor): index for index, tensor in enumerate(self.tensors)}

        def plain(value: Any) -> Any:
            if id(value) in positions:
                return {"tensor": positions[id(value)]}
            if type(value) in (list, tuple, torch.Size):
                return [plain(item) for item in value]
            finite = type(value) is float and math.isfinite(value)
            if finite or type(value) in (bool, int, str, type(None)):
                return value
            return {"object": type(value).__name__}

        args, kwargs = self._given
        return plain(args), {name: plain(value) for name, value in kwargs.items()}

    def _spell(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                self._names[id(value)] = f"x{len(self.tensors)}"
                self.tensors.append(value)
            return self._names[id(value)]
        if kind in _LITERALS:
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if kind is list:
            return f"[{', '.join(map(self._spell, value))}]"
        if kind is tuple or kind is torch.Size:
            text = f"({', '.join(map(self._spell, value))}{',' if len(value) == 1 else ''})"
            return text if kind is tuple else f"torch.Size({text})"
        if kind is dict and all(type(key) in _LITERALS for key in value):
            return f"{{{', '.join(f'{k!r}: {self._spell(v)}' for k, v in value.items())}}}"
        if kind is slice:
            return f"slice({', '.join(map(self._spell, (value.start, value.stop, value.step)))})"
        return self._spell_rare(value)

    def _spell_rare(self, value: Any) -> str:
        if value is Ellipsis:
            return "..."
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format | range):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        if isinstance(value, torch.Generator):
            return f"torch.Generator('{value.device}')"
        if type(value) is complex:
            return f"complex({self._spell(value.real)}, {self._spell(value.imag)})"
        if isinstance(value, type) and value in (bool, int, float, complex):
            return value.__name__
        numeric = isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc"
        if numeric and 0 < value.size <= _LONGEST_ARRAY:
            array = f"numpy.array({self._spell(value.tolist())}, '{value.dtype}')"
            return array if isinstance(value, numpy.ndarray) else f"{array}[()]"
        name = f"object{len(self.objects)}"
        self.objects[name] = value
        return name


def identity(value: Any) -> Any:
    """What tells one unspellable object from another, without keeping it alive."""
    if isinstance(value, enum.Enum | type):
        return value
    return getattr(value, "__code__", None) or type(value)
