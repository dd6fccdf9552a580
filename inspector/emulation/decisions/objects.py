"""What the names in a source stand for in the running program. None of its code is run for that."""

from __future__ import annotations

import ast
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from inspector.emulation.decisions import vocabulary
from inspector.emulation.decisions.syntax import Function, SourceFile, name_of, source_of
from inspector.torch_compat.source_lines import is_users
from inspector.torch_compat.tensors import overrides_off

_MAX_CALL_DEPTH = 3
_HOST_PACKAGES = (sys.stdlib_module_names | {"numpy"}) - {"copy", "gc"}
_TO_HOST = ("cpu", "numpy", "tolist")


def is_a(value: object, kind: Any) -> bool:
    """As `isinstance`, which would ask a proxy for its class."""
    return issubclass(type(value), kind)


class Objects:
    def __init__(self) -> None:
        self.variables: dict[ast.AST, Mapping[str, Any]] = {}  # by function or module
        self.early_stops: list[ast.Break] = []  # of the branch at hand, which skip no new work
        self.passed: dict[tuple[ast.AST, str], list[tuple[SourceFile, ast.AST]]] = {}

    def named(self, source: SourceFile, node: ast.AST) -> Any:
        """The object that `a.b.c` is now, or None if that is not known."""
        if isinstance(node, ast.Name):
            return self.variables.get(source.scope_of(node, node.id), {}).get(node.id)
        if not isinstance(node, ast.Attribute) or (owner := self.named(source, node.value)) is None:
            return None
        if is_a(owner, torch.nn.Module):
            for members in ("_modules", "_parameters", "_buffers"):
                if node.attr in vars(owner).get(members, ()):
                    return vars(owner)[members][node.attr]
        found = inspect.getattr_static(owner, node.attr, None)
        if is_a(found, staticmethod):
            return found.__func__
        is_method = is_a(found, types.FunctionType) and not is_a(owner, type | types.ModuleType)
        return types.MethodType(found, owner) if is_method else found

    def is_on_host(self, source: SourceFile, node: ast.AST, depth: int = 0) -> bool:
        """Whether it is data in the host's RAM, or a variable that will only be given such data."""
        if (value := self.named(source, node)) is not None:
            return is_a(value, np.ndarray | list | tuple | str) or (
                is_a(value, torch.Tensor) and value.is_cpu
            )
        if isinstance(node, ast.Call):
            return name_of(node.func) in _TO_HOST or self._package_of(source, node) == "numpy"
        if not isinstance(node, ast.Name) or depth == _MAX_CALL_DEPTH:
            return False
        given = self._given_to(source, node)
        return bool(given) and all(self.is_on_host(*each, depth + 1) for each in given)

    def _given_to(self, source: SourceFile, name: ast.Name) -> list[tuple[SourceFile, ast.AST]]:
        """What a variable is assigned, or is passed by the calls that have been followed."""
        scope = source.scope_of(name, name.id)
        given = list(self.passed.get((scope, name.id), ()))
        for each in source.names[name.id]:
            if isinstance(each.ctx, ast.Store) and source.scope_of(each, name.id) is scope:
                given.append((source, source.assigned_to(each)))
        return given

    def callee(self, source: SourceFile, call: ast.Call) -> tuple[SourceFile, Function, int] | None:
        """The user's function or the model's that is called, and how many arguments are bound."""
        target, owner = self.named(source, call.func), None
        if target is None:  # a variable that has no value yet
            found = source.functions.get(name_of(call.func), [])
            if len(found) != 1 or source.is_library:
                return None
            return source, found[0], int(isinstance(source.parents[found[0]], ast.ClassDef))
        if is_a(target, types.MethodType):
            target, owner = target.__func__, target.__self__
        elif not is_a(target, types.FunctionType):
            method = "forward" if is_a(target, torch.nn.Module) else "__call__"
            target, owner = inspect.getattr_static(type(target), method, None), target
        if not is_a(target, types.FunctionType):
            return None
        code = getattr(function := inspect.unwrap(target), "__code__", None)
        is_forward = is_a(owner, torch.nn.Module) and code and code.co_name == "forward"
        if not (code and is_users(code.co_filename)):
            return None
        home = source_of(code.co_filename, function.__globals__)
        if home is None or (home.is_library and not is_forward):
            return None
        for node in home.functions.get(code.co_name, []):
            if code.co_firstlineno <= node.lineno <= code.co_firstlineno + 20:  # after decorators
                self.variables.setdefault(home.tree, function.__globals__)
                if owner is not None and node.args.args:
                    self.variables.setdefault(node, {node.args.args[0].arg: owner})
                return home, node, int(owner is not None)
        return None

    def does_work(self, source: SourceFile, node: ast.AST, depth: int = 0) -> bool:
        """Whether running or skipping this code can change the memory, as a log's cannot."""
        if isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr):
            return False
        if node in self.early_stops:
            return False
        if isinstance(node, ast.Break | ast.Delete | ast.MatMult):
            return True
        if isinstance(node, ast.Call):
            return self._call_does_work(source, node, depth)
        if isinstance(node, ast.Return) and not depth and self._skips_work(source, node):
            return True
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return False
        if isinstance(node, ast.Name | ast.Attribute):
            if isinstance(node.ctx, ast.Store):
                return name_of(node) == "requires_grad"
            value, is_operand = (
                self.named(source, node),
                isinstance(source.parents[node], ast.BinOp),
            )
            with overrides_off():
                if is_a(value, torch.Tensor):
                    is_large = value.is_cuda and value.numel() > 1
                    return is_large or (is_operand and value.requires_grad)
            if value is not None or isinstance(node, ast.Name):
                return is_a(value, torch.nn.Module)
            return any(self.does_work(source, each, depth) for each in _calls_in(node))
        return any(self.does_work(source, each, depth) for each in ast.iter_child_nodes(node))

    def trains(self, source: SourceFile, node: ast.AST, depth: int = 0) -> bool:
        """Whether this code calls `backward`, itself or through the user's functions."""
        for call in _calls_in(node):
            if name_of(call.func) == "backward":
                return True
            callee = self.callee(source, call) if depth < _MAX_CALL_DEPTH else None
            if callee and self.trains(*callee[:2], depth + 1):
                return True
        return False

    def _call_does_work(self, source: SourceFile, call: ast.Call, depth: int) -> bool:
        is_plain = vocabulary.is_log(call) or name_of(call.func) in vocabulary.PLAIN
        if not (is_plain or self._is_hosts(source, call)):
            callee = self.callee(source, call) if depth < _MAX_CALL_DEPTH else None
            if callee is None or is_a(self.named(source, call.func), torch.nn.Module):
                return True
            home, function, _ = callee
            return any(
                self.does_work(home, each, depth + 1) for each in ast.iter_child_nodes(function)
            )
        if name_of(call.func) in vocabulary.STORING | vocabulary.UPLOADS:  # it keeps a tensor
            return any(
                self.does_work(source, each, depth) for each in (*call.args, *_calls_in(call))
            )
        return any(
            self.does_work(source, each, depth)
            for each in _calls_in(call)
            if is_a(self.named(source, each.func), torch.nn.Module) or self.callee(source, each)
        )

    def _is_hosts(self, source: SourceFile, call: ast.Call) -> bool:
        """Whether it calls a function of the standard library or NumPy, as in `shutil.copy`."""
        return self._package_of(source, call) in _HOST_PACKAGES

    def _package_of(self, source: SourceFile, call: ast.Call) -> str | None:
        root = call.func
        while isinstance(root, ast.Attribute):
            root = root.value
        module = self.named(source, root)
        return module.__name__.split(".")[0] if is_a(module, types.ModuleType) else None

    def _skips_work(self, source: SourceFile, early: ast.Return) -> bool:
        function = source.around(early, Function)
        later = [each for each in function.body if each.lineno > early.lineno]
        return any(self.does_work(source, each, 1) for each in later)


def _calls_in(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call) and each is not node]
