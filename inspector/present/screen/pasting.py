"""The source of our own functions, for users to paste where Inspector is not installed."""

from __future__ import annotations

import importlib.resources


def source_of(package: str, file: str) -> tuple[str, dict[str, str]]:
    """A module's imports, and its functions by name. It has nothing else but a docstring."""
    source = (importlib.resources.files("inspector") / package / file).read_text("utf-8")
    header, *functions = source.strip().split("\n\n\n")
    return header.partition("\n\n")[2], {f[len("def ") : f.index("(")]: f for f in functions}
