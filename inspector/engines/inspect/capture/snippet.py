"""Generating the Python that makes a call's operands and runs it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inspector.results.graph import Call, Operand, TensorLayout

_OPERATORS = {
    "__rsub__": "{1} - {0}",
    "__rdiv__": "{1} / {0}",
    "__rtruediv__": "{1} / {0}",
    "__rpow__": "{1} ** {0}",
    "__pow__": "{0} ** {1}",
    "__getitem__": "{0}[{1}]",
}
_LONGEST_LITERAL = 64
# Random numbers keep the timing of sorts and pools honest, but cost more than most large ops do.
_MAX_RANDOM_ELEMENTS = 2**20


@dataclass(frozen=True)
class Snippet:
    header: str
    operands: tuple[str, ...]  # the statements that make x0, x1, ...
    statement: str  # the part that is measured; it assigns `out`
    shown: int  # the other operands reach a region through its closure

    @property
    def code(self) -> str:
        parts = (self.header, "\n".join(self.operands[: self.shown]), self.statement)
        return "\n\n".join(part for part in parts if part)


def write_snippet(
    call: Call, examples: Sequence[Tensor | None], objects: Mapping[str, Any], shown: int
) -> Snippet:
    """Code that repeats a call. `examples` are the operands whose values must stay valid."""
    statement = _statement(call)
    imports = ["import numpy", "import torch"] if "numpy.array(" in statement else ["import torch"]
    if call.target.path.startswith("F."):
        imports.append("import torch.nn.functional as F")
    if objects:
        names = ", ".join(f"{name} ({_type_name(value)})" for name, value in objects.items())
        imports += ["", f"# This runs with the model's own {names}."]
    invertible = call.target.op.startswith(("linalg_", "cholesky", "inverse"))
    operands = tuple(
        _make_operand(f"x{index}", operand, example, invertible)
        for index, (operand, example) in enumerate(zip(call.operands, examples, strict=True))
    )
    return Snippet("\n".join(imports), operands, statement, shown)


def _type_name(value: Any) -> str:
    return " ".join(str(getattr(value, "__qualname__", type(value).__name__)).split())


def _statement(call: Call) -> str:
    target, arguments = call.target, list(call.arguments)
    keywords = [
        f"{name}={text}" if name.isidentifier() else f"**{{{name!r}: {text}}}"
        for name, text in call.keywords
    ]
    if target.form == "attribute":
        line = f"out = {arguments[0]}.{target.path}"
    elif target.form != "method":
        line = f"out = {target.path}({', '.join(arguments + keywords)})"
    elif target.path == "__setitem__":
        line = "{0}[{1}] = {2}; out = {0}".format(*arguments)
    elif target.path in _OPERATORS and len(arguments) == 2:
        operands = (f"({text})" if text.startswith("-") else text for text in arguments)
        line = "out = " + _OPERATORS[target.path].format(*operands)
    else:
        line = f"out = {arguments[0]}.{target.path}({', '.join(arguments[1:] + keywords)})"
    return f"with {', '.join(call.contexts)}:\n    {line}" if call.contexts else line


def _make_operand(name: str, operand: Operand, example: Tensor | None, invertible: bool) -> str:
    layout = operand.base or operand.layout
    text = _make_tensor(layout, example, invertible)
    if operand.requires_grad:
        # Autograd forbids writing to a leaf.
        text += ".requires_grad_().clone()" if operand.written else ".requires_grad_()"
    if operand.base is None:
        return f"{name} = {text}"
    view = f"{operand.layout.shape}, {operand.layout.stride}, {operand.offset}"
    return f"{name}_base = {text}\n{name} = {name}_base.as_strided({view})"


def _make_tensor(layout: TensorLayout, example: Tensor | None, invertible: bool) -> str:
    options = "" if layout.dtype == "float32" else f", dtype=torch.{layout.dtype}"
    options += "" if layout.device == "cpu" else f", device='{layout.device}'"
    if layout.kind == "jagged":
        values, rows = layout.parts[0], layout.shape[0]
        offsets = f"torch.linspace(0, {values[0]}, {rows + 1}, device='{layout.device}').long()"
        return f"torch.nested.nested_tensor_from_jagged(torch.rand({values}{options}), {offsets})"
    if layout.kind == "nested":
        ragged = max(layout.parts[0][0] // max(abs(math.prod(layout.shape)), 1), 1)
        rows, *shape = (ragged if size < 0 else size for size in layout.shape)
        return f"torch.nested.nested_tensor([torch.rand({tuple(shape)}{options})] * {rows})"
    if layout.kind.startswith("sparse_"):
        size, stored = math.prod(layout.shape), math.prod(layout.parts[-1])
        dense = f"(torch.arange({size}) < {stored}).view({layout.shape})"
        dense += f".to('{layout.device}', torch.{layout.dtype})"
        return f"{dense}.to_sparse(layout=torch.{layout.kind})"
    if invertible and len(layout.shape) > 1 and layout.shape[-1] == layout.shape[-2]:
        repeats = (*layout.shape[:-2], 1, 1)
        return f"torch.eye({layout.shape[-1]}{options}).repeat({repeats})"
    if not layout.stride or layout.stride == layout.packed().stride:
        return _fill(tuple(map(abs, layout.shape)), layout.dtype, options, example)
    flat = _fill((layout.span,), layout.dtype, options, example)
    return f"{flat}.as_strided({layout.shape}, {layout.stride}).detach()"


def _fill(shape: tuple[int, ...], dtype: str, options: str, example: Tensor | None) -> str:
    count = math.prod(shape)
    if dtype.startswith(("float", "bfloat", "complex")):
        if count > _MAX_RANDOM_ELEMENTS or dtype.startswith(("float8", "float4")):
            return f"torch.full({shape}, 0.5{options})"
        return f"torch.rand({shape}{options})"
    if example is None or count == 0:
        return f"torch.zeros({shape}{options})"  # a valid index into anything
    values = flat_view(example)
    if count <= _LONGEST_LITERAL:
        return f"torch.tensor({values.view(shape).tolist()}{options})"
    low, high = int(example.min()), int(example.max())
    if low == high:
        return f"torch.full({shape}, {low}{options})"
    cast = f".to({options.removeprefix(', ')})"
    if dtype == "bool":  # as many true as there were, so that selecting gives the same shape
        return f"(torch.arange({count}).view({shape}) < {int(values.sum())}){cast}"
    if example.dim() == 1 and count == len(example):  # offsets and lengths must stay in order
        for first, last, steps in ((low, high, example.diff()), (high, low, -example.diff())):
            if bool((steps >= 0).all()):
                return f"torch.linspace({first}, {last}, {count}, dtype=torch.float64){cast}"
    # A negative value among indices is usually one special marker, such as a label to ignore.
    return f"torch.randint({max(low, 0) if high > 0 else low}, {high + 1}, {shape}{options})"


def flat_view(tensor: Tensor) -> Tensor:
    """The stretch of storage that a dense tensor spans, in which no two elements overlap."""
    span = TensorLayout(tuple(tensor.shape), tensor.stride(), "", "").span
    return torch.as_strided(tensor.detach(), (span,), (1,))
