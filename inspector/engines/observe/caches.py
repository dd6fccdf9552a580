"""Finding the keys and values that generation keeps from one forward to the next.

They are what a module has in its hands up to its attention, and what then outlives the forward.
"""

from __future__ import annotations

from inspector.engines.observe.allocations import Block, TrackedOp

_ATTENTION = frozenset(
    "scaled_dot_product_attention softmax flex_attention multi_head_attention_forward".split()
)
_MIN_DIMENSIONS = 3  # batch, position and features


class CacheFinder:
    def __init__(self) -> None:
        self._scopes: list[list[Block]] = []  # of each running module: blocks since its attention
        self._attended: list[Block] = []

    def enter(self, is_inference: bool) -> None:
        if is_inference or self._scopes:
            self._scopes.append([])

    def note(self, op: TrackedOp) -> None:
        if not self._scopes:
            return
        in_hand = self._scopes[-1]
        in_hand += (block for block in op.reads if block.computed and not block.is_argument)
        if op.name in _ATTENTION or "flash_attn" in (op.name or ""):
            self._attended += in_hand
            in_hand.clear()
        elif op.uses_weights:
            in_hand += (*op.made, *op.written)

    def leave(self) -> None:
        if not self._scopes:
            return
        self._scopes.pop()
        if not self._scopes:
            for block in self._attended:
                is_float = "float" in (block.dtype or "")
                if is_float and len(block.shape or ()) >= _MIN_DIMENSIONS and not block.is_freed:
                    block.is_cache = True
            self._attended = []
