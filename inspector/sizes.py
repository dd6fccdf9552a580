"""Byte counts on screen, and as users type them."""

from __future__ import annotations

import re
from decimal import Decimal

from inspector.errors import InspectorError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b|bytes)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """A lone 'G' or a comma could be meant in two ways, so they are refused."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InspectorError(
            f"Cannot read the size {text!r}. Write bytes, or a number and a unit such as 512KiB, "
            "1.5GiB or 200MB, with a point for decimals."
        )
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def element_bytes(dtype: str) -> int:
    """Every dtype but bool has its bits in its name."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def format_size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:,.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{nbytes} B"
