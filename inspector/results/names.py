"""Short names for tensors, source lines and repeated modules."""

import re


def tensor_text(shape: tuple[int, ...] | None, dtype: str | None) -> str:
    if shape is None or dtype is None:
        return "opaque"
    short = dtype.replace("float", "f").replace("int", "i").replace("complex", "c")
    return f"{short}[{','.join(map(str, shape))}]"


def line_text(source: str | None) -> str:
    return re.split(r"[/\\]", source or "")[-1]


def pattern(name: str | None) -> str:
    return ".".join("*" if part.isdigit() else part for part in (name or "").split("."))


def counted(count: int, text: str) -> str:
    return text if count == 1 else f"{count} × {text}"
