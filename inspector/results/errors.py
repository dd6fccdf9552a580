"""The errors that Inspector raises, and helpers for its messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

AUDIT_NEEDS_VALUES = (
    "An audit changes saved tensors and compares the gradients' values, which an emulated GPU does "
    "not compute. Audit on the CPU or on a real GPU, without --gpu."
)


class InspectorError(Exception):
    """Base of every error that Inspector raises. The message names the cause and the remedy."""


class BudgetError(InspectorError):
    """Nothing fits the budget. `minimum_bytes` is the smallest one that would do."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.minimum_bytes)


def describe(error: BaseException) -> str:
    """Another library's error, as one line that fits inside a sentence of ours."""
    text = " ".join(str(error).split()).rstrip(".")
    if len(text) > 400:
        text = text[:400] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def listed(names: Iterable[str], conjunction: str) -> str:
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def causes_of(error: BaseException | None) -> list[BaseException]:
    """The error, and those that led to it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
