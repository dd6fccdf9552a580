"""Byte counts on screen."""

from __future__ import annotations


def format_size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:,.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{nbytes} B"
