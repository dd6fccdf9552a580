"""What a formula is, and how it is found."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from inspector.analysis.estimators.symbols import Symbol

Kept = Iterable[Symbol | None]
_Function = TypeVar("_Function", bound=Callable[..., Kept])


class NotCoveredError(Exception):
    """The formula does not know this way of calling its operator."""


class Op(NamedTuple):
    """What a formula knows besides the call's own arguments."""

    result: Symbol
    in_place: bool
    autocast: bool
    attention_backends: list[str]
    attention_kernel: str | None  # on CUDA

    def original(self, operand: Symbol) -> Symbol:
        """The operand before the call: a copy, if the call overwrites it."""
        overwritten = self.in_place and operand.storage == self.result.storage
        return operand.copy() if overwritten else operand

    def cast(self, operand: Symbol) -> Symbol:
        """The operand after autocast, for an operator that it runs in the result's dtype."""
        eligible = self.autocast and "float" in operand.dtype and operand.dtype != "float64"
        return operand.to(self.result.dtype) if eligible else operand

    def lifted(self, operand: Symbol) -> Symbol:
        """The operand after autocast, for an operator that some device runs in float32."""
        return self.cast(operand) if self.result.dtype == "float32" else operand

    def tensor(self, operand: Symbol | float) -> Symbol:
        """The operand as a tensor. Torch wraps a Python number in eight bytes on the host."""
        if isinstance(operand, Symbol):
            return operand
        return Symbol((), (), "float64", "cpu", False, object(), 8)


FORMULAS: dict[str, Callable[..., Kept]] = {}


def formula(names: str) -> Callable[[_Function], _Function]:
    """Register a function that takes an `Op` and its arguments, and gives what backward keeps."""

    def register(function: _Function) -> _Function:
        FORMULAS.update(dict.fromkeys(names.split(), function))
        return function

    return register
