"""Byte counts on screen, and as users type them."""

from __future__ import annotations

import re
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Decimal
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError

# Commas count only where they cannot be a decimal comma: 1,024.5 and 8,000,000, but not 1,024.
_DIGITS = r"\d+(?:_\d+)*|\d{1,3}(?:,\d{3}){2,}|\d{1,3},\d{3}(?=\.)"
_NUMBER = rf"(?:(?:{_DIGITS})(?:\.\d*)?|\.\d+)(?:e[+-]?\d{{1,2}})?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)
# Below this, a number with decimals and no unit is a share or has lost its unit. Above, it is
# bytes that a script has computed.
_MIN_COMPUTED_BYTES = 1024


def round_up(nbytes: int, step: int) -> int:
    return -(-nbytes // step) * step


def allocated_size(storage: Any, graph: Any) -> int:
    """What a profile's totals count for a storage. Only the step's own are rounded."""
    is_request = storage["shape"] is not None or graph["rounds_scratch"]
    is_rounded = storage["maker"] is not None and is_request
    return round_up(storage["bytes"], graph["granule_bytes"] if is_rounded else 1)


def parse_size(text: str, takes_percent: bool = False) -> int:
    """The bytes of a size, where G is GB and Gi is GiB. `takes_percent` only changes errors."""
    or_percent = ", or a percentage" if takes_percent else ""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise InspectorError(
            f"Cannot read the size {text!r}. Write bytes, or a number and a unit such as 512KiB, "
            f"1.5GiB or 24G, with a point for decimals{or_percent}."
        )
    digits, prefix, binary = match.groups()
    number = Decimal(digits.replace(",", ""))
    if not prefix and 0 < number < _MIN_COMPUTED_BYTES and ("." in digits or number % 1):
        share = f" or {(100 * number).normalize():f}%" if takes_percent and number <= 1 else ""
        doubt = "could be a share or a percentage, or lack its unit" if share else "lacks its unit"
        raise InspectorError(f"The size {text!r} {doubt}. Did you mean {digits}GiB{share}?")
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    if (nbytes := int(number * (1024 if binary else 1000) ** power)) >= 2**63:
        raise InspectorError(f"The size {text!r} is more than any machine has. Check its unit.")
    return nbytes


def parse_percent(text: str, name: str) -> Decimal:
    """A percentage. It needs its sign, since a bare 0.05 could also be a share."""
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%|0", text.strip()):
        raise InspectorError(
            f"Cannot read {name} {text!r}. Write a percentage with its sign, such as 5% or 0.5%."
        )
    return Decimal(text.strip().removesuffix("%"))


class Limit(NamedTuple):
    """Bytes, or a percentage of a figure that is known only later."""

    nbytes: int = 0
    percent: Decimal = Decimal(0)

    def of(self, whole: int) -> int:
        return self.nbytes + int(whole * self.percent / 100)

    def allows(self, before: int, after: int) -> bool:
        """Whether this growth is within the limit."""
        return after - before <= self.of(before)


def parse_limit(text: str, name: str = "the limit") -> Limit:
    if "%" in text:
        return Limit(percent=parse_percent(text, name))
    return Limit(parse_size(text, takes_percent=True))


def element_bytes(dtype: str) -> int:
    """The size of one element. Every dtype but bool has its bits in its name."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def format_size(nbytes: int, rounding: str = ROUND_HALF_EVEN) -> str:
    for unit, scale, step in (("GiB", 2**30, ".01"), ("MiB", 2**20, ".1"), ("KiB", 2**10, ".1")):
        if abs(nbytes) >= scale:
            return f"{Decimal(nbytes / scale).quantize(Decimal(step), rounding):,} {unit}"
    return f"{nbytes} B"


def format_enough(nbytes: int) -> str:
    """A size rounded up, for a figure that users will type back in as a budget."""
    return format_size(nbytes, ROUND_CEILING).replace(",", "")
