"""How far a loop's counter is from its limit. None of the program's code is run to find out."""

from __future__ import annotations

import ast
import collections
import inspect
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from inspector.emulation.decisions.objects import is_a
from inspector.torch_compat.tensors import overrides_off

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_SIZED = (list, tuple, dict, set, str, collections.deque, torch.Size)


def gap(node: ast.AST, variables: Mapping[str, Any]) -> float | None:
    """The distance between the last two sides of a comparison, if both are plain numbers.

    It is an `int` if both are.
    """
    if not isinstance(node, ast.Compare):
        return None
    with overrides_off():
        first, second = (_value(each, variables) for each in [node.left, *node.comparators][-2:])
    return abs(first - second) if _are_numbers(first, second) else None


def _are_numbers(*values: Any) -> bool:
    return all(is_a(each, int | float | np.integer | np.floating) for each in values)


def _value(node: ast.AST, variables: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return variables.get(name)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            operands = _value(left, variables), _value(right, variables)
            return _ARITHMETIC[type(op)](*operands) if _are_numbers(*operands) else None
        case ast.Call(func=ast.Name(id="len"), args=[argument]):
            sized = _value(argument, variables)
            return len(sized) if type(sized) in _SIZED else _item(_shape(sized), 0)
        case ast.Call(func=ast.Attribute(value=owner, attr="size"), args=[dim]):
            return _item(_shape(_value(owner, variables)), _value(dim, variables))
        case ast.Attribute(value=owner, attr="shape"):
            return _shape(_value(owner, variables))
        case ast.Attribute(value=owner, attr=name):
            return inspect.getattr_static(_value(owner, variables), name, None)
        case ast.Subscript(value=owner, slice=key):
            return _item(_value(owner, variables), _value(key, variables))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -value if _are_numbers(value := _value(operand, variables)) else None
    return None


def _shape(value: Any) -> tuple[int, ...] | None:
    is_dense = is_a(value, torch.Tensor) and not value.is_nested
    return tuple(value.shape) if is_dense or type(value) is np.ndarray else None


def _item(container: Any, key: Any) -> Any:
    if type(container) is dict and type(key) in (str, int):
        return container.get(key)
    if type(container) in (list, tuple) and type(key) is int:
        return container[key] if -len(container) <= key < len(container) else None
    return None
