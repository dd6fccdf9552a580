"""The source of our own functions, for users to paste where Inspector is not installed."""

from __future__ import annotations

import ast
import importlib.resources


def source_of(package: str, file: str) -> tuple[str, dict[str, str]]:
    """A module's imports, and its functions by name. It is not imported, so torch is not either."""
    source = (importlib.resources.files("inspector") / package / file).read_text("utf-8")
    imports, functions = [], {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports.append(ast.unparse(node))
        elif isinstance(node, ast.FunctionDef):
            start = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            functions[node.name] = "\n".join(source.split("\n")[start - 1 : node.end_lineno])
    return "\n".join(imports), functions


def with_callees(functions: dict[str, str], code: str) -> list[str]:
    """The source of those functions that `code` uses, directly or through one another."""
    needed, sources = set[str](), [code]
    for source in sources:
        names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        new = names.intersection(functions) - needed
        needed |= new
        sources.extend(functions[name] for name in new)
    return [source for name, source in functions.items() if name in needed]
