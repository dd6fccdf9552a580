"""Keeping from the trace those tensors that it would keep alive.

The trace refers weakly to each operator's operands. That is harmless for a dense tensor. But the
wrappers of `torch.func`, and compressed sparse tensors, let go of their parts only when the last
weak reference has gone. Behind the veil, allocations are traced and operators are not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from inspector import _torch_compat as compat
from inspector.tensors import walk_graph

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_COMPRESSING = ("_csr", "_csc", "_bsr", "_bsc", "_compressed")


def has_compressed(tensors: Iterable[Tensor]) -> bool:
    with compat.overrides_off():
        return any(tensor.layout in _COMPRESSED for tensor in tensors)


def needs_veil(op: str, operands: list[Tensor], kwargs: Mapping[str, Any]) -> bool:
    return (
        compat.is_inside_transform()
        or op == "vjp_backward"
        or bool(kwargs.get("is_grads_batched"))
        or ("sparse" in op and any(name in op for name in _COMPRESSING))
        or kwargs.get("layout") in _COMPRESSED
        or has_compressed(operands)
    )


class Veil:
    def __init__(self) -> None:
        self._is_drawn = False
        self._hooks = contextlib.ExitStack()

    @contextlib.contextmanager
    def drawn(self) -> Iterator[None]:
        was_drawn, self._is_drawn = self._is_drawn, True
        try:
            compat.trace_operators(False)
            yield
        finally:
            self._is_drawn = was_drawn
            compat.trace_operators(not was_drawn)

    def draw_for_backward(self, outputs: list[Tensor], first_node: int) -> None:
        """The engine lifts it again after each node, when it restores its thread's state."""
        with compat.overrides_off():
            nodes = walk_graph([output.grad_fn for output in outputs], first_node)[0]
        for node in nodes:
            self._hooks.enter_context(
                node.register_prehook(lambda _: compat.trace_operators(False))
            )

    def close(self) -> None:
        self._hooks.close()
