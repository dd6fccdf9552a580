"""Following a value through a program's source, to the sizes and branches that it decides.

From an expression that has the value, the flow goes to the expression around it, to the uses of a
variable that it is assigned to, into the functions that it is passed to, and back to their callers.
"""

from __future__ import annotations

import ast
import enum
from types import FrameType
from typing import Any, NamedTuple

import torch

from inspector.emulation.decisions import vocabulary
from inspector.emulation.decisions.objects import Objects, is_a
from inspector.emulation.decisions.syntax import Comprehension, Function, SourceFile, name_of
from inspector.emulation.values.supplied import LEAST_FLOAT
from inspector.torch_compat.compiler import locals_of

_MAX_PATH, _MAX_STEPS = 3, 20_000
_ANY = ...  # in a path, an item whose key is not known


class Decision(NamedTuple):
    is_size: bool  # or else a branch
    line: str


class Caller(NamedTuple):
    source: SourceFile
    node: ast.AST  # that is running
    frame: FrameType


class Form(enum.Enum):
    VALUE = enum.auto()
    MASK = enum.auto()  # a comparison's result, which selects if it is used as an index
    SELECTION = enum.auto()  # its length is made up too


class Taint(NamedTuple):
    """The made-up part of an expression: all of it, or the item at a `path` of keys."""

    form: Form
    path: tuple[Any, ...] = ()

    def inside(self, key: Any) -> Taint:
        return Taint(self.form, (key, *self.path)[:_MAX_PATH])

    def item(self, key: Any) -> Taint | None:
        if not self.path:
            return Taint(Form.VALUE) if self.form is Form.SELECTION else self
        is_same = _ANY in (key, self.path[0]) or key == self.path[0]
        return Taint(self.form, self.path[1:]) if is_same else None


_VALUE, _MASK, _SELECTION = map(Taint, Form)


def _key(node: ast.AST | None) -> Any:
    return node.value if isinstance(node, ast.Constant) else _ANY


class ValueFlow:
    """`callers` are innermost first. A library's own code counts only with `libraries_decide`."""

    def __init__(self, callers: list[Caller | None], libraries_decide: bool) -> None:
        self._objects = Objects()
        self._seen: set[tuple[ast.AST, Taint]] = set()
        self._waiting: list[tuple[SourceFile, ast.AST, Taint]] = []
        self._decisions: list[Decision] = []
        # The branches that assign something. They are followed after all that has the value itself.
        self._assigning: list[tuple[SourceFile, ast.AST, list[ast.AST]]] = []
        self._is_indirect = False
        self.checks: list[tuple[SourceFile, ast.stmt]] = []  # that the value can make fail
        self._calls: dict[ast.AST, list[tuple[SourceFile, ast.AST]]] = {}  # by function
        self._returns: dict[ast.AST, list[Taint]] = {}
        live = [each for each in callers if each]
        self._first = live[0]
        self._deciding = {
            c.source: None for c in live if libraries_decide or not c.source.is_library
        }
        for position, (source, node, frame) in reversed(list(enumerate(live))):
            self._objects.variables[source.tree] = frame.f_globals
            function = source.around(node, Function)
            if function and frame.f_code.co_name == getattr(function, "name", "<lambda>"):
                self._objects.variables[function] = locals_of(frame)
                self._calls[function] = [each[:2] for each in live[position + 1 : position + 2]]

    def of_value(self, taint: Taint, is_integer: bool) -> Decision | None:
        """Follow a value from the running expression, which may have used it already."""
        source, node, _ = self._first
        if isinstance(node, ast.Call) and not vocabulary.is_log(node):
            name = name_of(node.func)
            has_bins = any(each.arg == "minlength" for each in node.keywords)
            # Compiled code reads an integer from the device to size something by it.
            is_used = is_integer and not has_bins and name not in vocabulary.PLAIN - {"range"}
            if is_used or vocabulary.takes_sizes(node):
                self._decide(source, node, is_size=True)
        if isinstance(node, ast.Subscript):
            self._add(source, node.slice, taint)
            if any(map(_has_variable_bounds, ast.walk(node.slice))):
                self._select(source, node)
        elif isinstance(node, ast.If | ast.While | ast.IfExp | ast.Assert):
            self._add(source, node.test, taint)
        elif isinstance(node, Comprehension):
            for test in (each for generator in node.generators for each in generator.ifs):
                self._add(source, test, taint)
        elif not (
            isinstance(node, ast.JoinedStr)
            or (isinstance(node, ast.Call) and vocabulary.is_log(node))
        ):
            self._add(source, node, taint)
        return self._finish()

    def of_count(self, line: str) -> Decision | None:
        """A tensor of made-up size counts, unless its own statement only reads values from it."""
        source, node, _ = self._first
        for parent in source.ancestors(node):
            name = name_of(parent.func if isinstance(parent, ast.Call) else parent)
            if isinstance(parent, ast.JoinedStr):
                return None
            if isinstance(parent, ast.Call):
                is_receiver = node is parent.func
                if not is_receiver and vocabulary.is_log(parent):
                    return None
                if name in (("item", "numel") if is_receiver else ("len", "float", "int")):
                    self._add(source, parent, _VALUE)
                    return self._finish()
                if not is_receiver:
                    break
            elif not isinstance(parent, ast.expr | ast.keyword) or isinstance(parent, ast.Lambda):
                break
            node = parent
        return None if isinstance(node, ast.JoinedStr) else Decision(True, line)

    def _finish(self) -> Decision | None:
        while self._waiting or self._assigning:
            if len(self._seen) > _MAX_STEPS:  # it may decide something further on
                self._decide(self._first.source, self._first.node, is_size=False)
                break
            if self._waiting:
                self._step(*self._waiting.pop(0))
            else:
                self._is_indirect = True
                self._add_assigned(*self._assigning.pop(0))
        return max(self._decisions, key=lambda each: each.is_size, default=None)

    def _add(self, source: SourceFile, node: ast.AST, taint: Taint | None) -> None:
        if taint is not None and (node, taint) not in self._seen:
            self._seen.add((node, taint))
            self._waiting.append((source, node, taint))

    def _decide(self, source: SourceFile, node: ast.AST, is_size: bool) -> None:
        if source in self._deciding:
            self._decisions.append(Decision(is_size, source.line_of(node)))

    def _step(self, source: SourceFile, node: ast.AST, taint: Taint) -> None:
        """Go from an expression that has the value to the node around it."""
        match parent := source.parents.get(node):
            case ast.Assign(targets=targets) if node is parent.value:
                for target in targets:
                    self._assign(source, target, taint)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node is parent.value:
                self._assign(source, parent.target, taint)
                self._add(source, parent, taint)
            case ast.If() | ast.While() | ast.IfExp() if node is parent.test:
                if not taint.path:
                    self._branch(source, parent)
            case ast.Assert() if node is parent.test:
                self.checks.append((source, parent))
            case ast.Match():
                self._branch(source, parent)
            case ast.For() | ast.comprehension() if node is parent.iter:
                self._assign(source, parent.target, taint.item(_ANY))
                if taint == _SELECTION and isinstance(parent, ast.For):
                    self._branch(source, parent)
                elif taint == _SELECTION:
                    self._add(source, source.parents[parent], taint)
            case ast.comprehension():
                self._add(source, source.parents[parent], _SELECTION)
            case ast.Return() | ast.Lambda():
                self._return(source, source.around(node, Function), taint)
            case ast.Yield():
                self._return(source, source.around(node, Function), taint.inside(_ANY))
            case ast.Call():
                self._call(source, parent, node, taint)
            case ast.Attribute(attr=name):
                if name in vocabulary.LENGTHS:
                    self._add(source, parent, _VALUE if taint == _SELECTION else None)
                elif name not in vocabulary.METADATA:
                    is_field = taint.path and not _is_called(source, parent)
                    self._add(source, parent, taint.item(name) if is_field else taint)
            case ast.Subscript():
                self._subscript(source, parent, node, taint)
            case ast.Slice():
                subscript = source.around(parent, ast.Subscript)
                self._select(source, subscript)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case ast.Compare():
                self._add(source, parent, None if taint.path else _MASK)
            case ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str())):
                pass
            case ast.BinOp(op=ast.Mult()) if ast.List in (type(parent.left), type(parent.right)):
                self._add(source, parent, taint if isinstance(node, ast.List) else _SELECTION)
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                is_index = isinstance(source.parents[parent], ast.Subscript)
                is_index = is_index and source.parents[parent].slice is parent  # type: ignore[attr-defined]
                self._add(source, parent, taint if is_index else taint.inside(items.index(node)))  # type: ignore[arg-type]
            case ast.Dict(keys=keys, values=values) if node in values:
                key = keys[values.index(node)]
                self._add(source, parent, taint if key is None else taint.inside(_key(key)))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                if node is not getattr(parent, "key", None):
                    self._add(source, parent, taint.inside(_ANY))
            case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.IfExp():
                self._add(source, parent, taint)
            case ast.Starred() | ast.keyword() | ast.Await() | ast.YieldFrom():
                self._add(source, parent, taint)

    def _assign(self, source: SourceFile, target: ast.AST, taint: Taint | None) -> None:
        if taint is None:
            return
        if isinstance(target, ast.Name):
            for use in source.uses(target, target.id):
                self._add(source, use, taint)
        elif isinstance(target, ast.Tuple | ast.List):
            for position, each in enumerate(target.elts):
                self._assign(source, each, taint.item(position))
        elif isinstance(target, ast.Starred):
            self._assign(source, target.value, taint)
        elif isinstance(target, ast.Subscript):
            self._assign(source, target.value, taint.inside(_key(target.slice)))
        elif isinstance(target, ast.Attribute):
            self._set_attribute(source, target, target.attr, taint)

    def _set_attribute(self, source: SourceFile, place: ast.AST, name: str, taint: Taint) -> None:
        """Attributes are told apart by their name, and those of `self` by their class too."""
        is_own = not isinstance(place, ast.Attribute) or name_of(place.value) == "self"
        owner = source.around(place, ast.ClassDef) if is_own else None
        for each in self._deciding if source in self._deciding else ():
            for use in each.attributes.get(name, []):
                is_others = name_of(use.value) == "self" and owner not in (
                    None,
                    each.around(use, ast.ClassDef),
                )
                is_method = isinstance(place, ast.Attribute) and _is_called(each, use)
                if isinstance(use.ctx, ast.Load) and not is_others and not is_method:
                    self._add(each, each.parents[use] if _is_called(each, use) else use, taint)

    def _return(self, source: SourceFile, function: Function, taint: Taint) -> None:
        self._returns.setdefault(function, []).append(taint)
        for home, call in self._calls.get(function, []):
            self._add(home, call.iter if isinstance(call, ast.For) else call, taint)
        if function not in self._calls and not source.is_library:
            name = getattr(function, "name", "")
            self._set_attribute(source, function, name, taint)
            for use in source.names.get(name, []):
                if _is_called(source, use):
                    self._add(source, source.parents[use], taint)

    def _branch(self, source: SourceFile, node: Any) -> None:
        """A branch counts if it does work. What it assigns depends on the value either way."""
        blocks = (getattr(node, name, None) for name in ("body", "orelse"))
        statements = [each for block in blocks if isinstance(block, list) for each in block]
        self.checks += [(source, each) for each in statements if isinstance(each, ast.Raise)]
        if source not in self._deciding:
            return
        head = getattr(node, "test", None) or getattr(node, "iter", None) or node.subject
        arms = [each for each in ast.iter_child_nodes(node) if each is not head]
        arms += source.skipped_by(node)
        self._objects.early_stops = self._early_stops(source, node)
        if any(self._objects.does_work(source, each) for each in arms):
            self._decide(source, head, is_size=False)
        else:
            self._assigning.append((source, node, arms))

    def _early_stops(self, source: SourceFile, branch: ast.AST) -> list[ast.Break]:
        """The branch's breaks that can only leave out training steps like those that have run.

        They wait for patience to run out, or for a loss below any made-up one. Another comparison
        could end the training in its first step.
        """
        breaks = [each for each in ast.walk(branch) if isinstance(each, ast.Break)]
        loop = source.around(branch, ast.For | ast.While)
        if not (breaks and loop and isinstance(branch, ast.If)):
            return []
        before = (each for each in loop.body if each.lineno < branch.lineno)
        if not any(self._objects.trains(source, each) for each in before):
            return []
        match branch.test:
            case ast.Compare(ops=[ast.Lt()], comparators=[ast.Constant(value=float(limit))]):
                is_late = self._is_indirect or limit <= LEAST_FLOAT
            case _:
                is_late = self._is_indirect
        # One under a further condition is judged when the flow reaches that.
        return [each for each in breaks if is_late or source.around(each, ast.If) is not branch]

    def _add_assigned(self, source: SourceFile, node: ast.AST, arms: list[ast.AST]) -> None:
        self._add(source, node, _VALUE)
        for each in (inner for arm in arms for inner in ast.walk(arm)):
            if isinstance(each, ast.Name | ast.Attribute | ast.Subscript):
                if isinstance(each.ctx, ast.Store):
                    self._assign(source, each, _VALUE)
            elif isinstance(each, ast.Return):
                self._return(source, source.around(each, Function), _VALUE)
            elif isinstance(each, ast.Call) and name_of(each.func) in vocabulary.STORING:
                self._assign(source, getattr(each.func, "value", each), _SELECTION)

    def _subscript(
        self, source: SourceFile, node: ast.Subscript, part: ast.AST, taint: Taint
    ) -> None:
        if part is node.value:
            is_range = isinstance(node.slice, ast.Slice | ast.Tuple)
            is_axis = taint == _SELECTION and isinstance(node.slice, ast.Constant)  # `where(m)[0]`
            self._add(source, node, taint if is_range or is_axis else taint.item(_key(node.slice)))
        elif taint.form is not Form.VALUE:
            if isinstance(node.ctx, ast.Load):
                self._select(source, node)
        elif _is_called(source, node):  # as in `experts[chosen](x)`
            self._decide(source, node, is_size=False)
        else:
            self._add(source, node, _VALUE)

    def _select(self, source: SourceFile, node: ast.Subscript) -> None:
        """A part of a tensor is a size. One of something on the host may yet go to the device."""
        is_on_host = self._objects.is_on_host(source, node.value)
        if is_on_host or any(each is node.value for each, _ in self._seen):
            self._add(source, node, _SELECTION)
        else:
            self._decide(source, node, is_size=True)

    def _call(self, source: SourceFile, call: ast.Call, part: ast.AST, taint: Taint) -> None:
        name, is_argument = name_of(call.func), part is not call.func
        if name in vocabulary.CHECKS:
            return
        if vocabulary.is_assertion(call):
            self.checks.append((source, source.around(call, ast.stmt)))
        is_followed = is_argument and source in self._deciding
        if is_followed and (callee := self._objects.callee(source, call)):
            self._enter(source, call, part, taint, *callee)
        elif is_argument and vocabulary.is_log(call):
            pass
        elif self._is_size(source, call, part, taint):
            self._decide(source, call, is_size=True)
        elif is_argument and name in vocabulary.STORING and not vocabulary.is_of_library(call):
            key = getattr(part, "arg", None)
            is_merged = name in ("extend", "update") and taint.path and not key
            container = getattr(call.func, "value", call)
            self._assign(source, container, taint if is_merged else taint.inside(key or _ANY))
            self._add(source, call, Taint(taint.form))  # as from a tensor's `add`
        else:
            self._add(source, call, _result(call, part, taint))

    def _is_size(self, source: SourceFile, call: ast.Call, part: ast.AST, taint: Taint) -> bool:
        name, target = name_of(call.func), self._objects.named(source, call.func)
        if part is call.func:
            return taint.form is Form.SELECTION and name in vocabulary.UPLOADS
        if vocabulary.is_size(call, part):
            return True
        if is_a(target, type) and issubclass(target, torch.nn.Module):
            return True
        goes_to_device = (
            is_a(target, torch.nn.Module)
            or any(each.arg == "device" for each in call.keywords)
            or name in ("index_select", "gather")
        )
        return taint.form is Form.SELECTION and goes_to_device

    def _enter(
        self,
        source: SourceFile,
        call: ast.Call,
        part: ast.AST,
        taint: Taint,
        home: SourceFile,
        function: Function,
        bound: int,
    ) -> None:
        self._deciding[home] = None
        self._calls.setdefault(function, []).append((source, call))
        for returned in self._returns.get(function, []):
            self._add(source, call, returned)
        signature = function.args
        positional = [*signature.posonlyargs, *signature.args][bound:]
        named = [*positional, *signature.kwonlyargs]
        passed = [*zip((each.arg for each in positional), call.args, strict=False)]
        for name, argument in [*passed, *((each.arg, each.value) for each in call.keywords)]:
            self._objects.passed.setdefault((function, name or ""), []).append((source, argument))
        given: list[tuple[ast.arg | None, Taint | None]]
        if isinstance(part, ast.Starred) or getattr(part, "arg", "") is None:
            given = [
                (each, taint.item(each.arg if isinstance(part, ast.keyword) else _ANY))
                for each in named
            ]
        elif isinstance(part, ast.keyword):
            given = [(each, taint) for each in named if each.arg == part.arg]
            given = given or [(signature.kwarg, taint.inside(part.arg))]
        else:
            position = [each is part for each in call.args].index(True)
            given = [(each, taint) for each in positional[position : position + 1]]
            given = given or [(signature.vararg, taint.inside(_ANY))]
        for parameter, value in given:
            for use in home.uses(parameter, parameter.arg) if parameter else ():
                self._add(home, use, value)


def _result(call: ast.Call, part: ast.AST, taint: Taint) -> Taint | None:
    """What the result of a call has, if its source is not followed."""
    name = name_of(call.func)
    if name == "len":
        return _VALUE if taint == _SELECTION else None
    if name in vocabulary.SELECTING or (name == "where" and len(call.args) == 1):
        return _SELECTION
    if part is call.func and taint.path and name in ("get", "pop"):
        return taint.item(_key(call.args[0] if call.args else None))
    if name in ("items", "enumerate"):
        return (taint.item(_ANY) or taint).inside(1).inside(_ANY)
    if name == "zip" and part in call.args:
        return (taint.item(_ANY) or taint).inside(call.args.index(part)).inside(_ANY)
    if isinstance(part, ast.keyword) and part.arg and (name == "dict" or name[:1].isupper()):
        return taint.inside(part.arg)  # a record's field
    if name in ("list", "tuple", "dict", "sorted", "copy", "values") and taint.path:
        return taint
    if name in ("sum", "mean", "max", "min", "any", "all", "item", "int", "float", "bool"):
        is_cast = part is call.func and name in ("int", "float", "bool")
        return Taint(taint.form) if is_cast else _VALUE
    return Taint(taint.form)


def _is_called(source: SourceFile, node: ast.AST) -> bool:
    parent = source.parents[node]
    return isinstance(parent, ast.Call) and parent.func is node


def _has_variable_bounds(node: ast.AST) -> bool:
    return isinstance(node, ast.Slice) and any(isinstance(e, ast.Name) for e in ast.walk(node))
