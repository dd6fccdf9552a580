"""Megatron-LM asks nvcc for its version when a job starts, and a machine without a GPU has none."""

from __future__ import annotations

from inspector.patching import replace_on_import


def install() -> None:
    replace_on_import({"megatron.legacy.fused_kernels:load": _build_nothing})


def _build_nothing(*_: object) -> None:
    """The kernels that it once built there have moved to Apex."""
