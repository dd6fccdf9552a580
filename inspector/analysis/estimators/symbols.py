"""Tensors without data, for formulas to reason about."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from inspector.results.graph import TensorLayout
from inspector.results.sizes import element_bytes

HALVES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Symbol:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str
    requires_grad: bool
    storage: Hashable  # shared by views
    storage_bytes: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def wide_dtype(self) -> str:
        """What kernels accumulate this tensor's values in."""
        return "float32" if self.dtype in HALVES else self.dtype

    @property
    def is_contiguous(self) -> bool:
        return self._layout.order == self._layout.packed().order

    @property
    def _layout(self) -> TensorLayout:
        return TensorLayout(self.shape, self.stride, self.dtype, self.device)

    def new(self, shape: Sequence[int] | None = None, dtype: str | None = None) -> Symbol:
        """A contiguous tensor with a storage of its own, otherwise like this one."""
        shape, dtype = self.shape if shape is None else tuple(shape), dtype or self.dtype
        stride = self._layout._replace(shape=shape).packed().stride
        size = math.prod(shape) * element_bytes(dtype)
        return Symbol(shape, stride, dtype, self.device, self.requires_grad, object(), size)

    def copy(self, dtype: str | None = None) -> Symbol:
        """A copy like an elementwise result, whose dimensions lie in this tensor's order."""
        order = None if 0 in self._layout.order else self._layout
        dims = zip(self.shape, self.stride, self._layout.packed(order).stride, strict=True)
        # A dimension of one element that lay innermost stays there, which alignment checks see.
        stride = [1 if size == old == 1 else new for size, old, new in dims]
        return self.new(dtype=dtype).view(self.shape, stride)

    def to(self, dtype: str) -> Symbol:
        return self if dtype == self.dtype else self.copy(dtype)

    def contiguous(self) -> Symbol:
        return self if self.is_contiguous else self.new()

    def needing_grad(self, *sources: Symbol | None) -> Symbol:
        """This tensor, needing a gradient if any of its sources does."""
        needed = any(source and source.requires_grad for source in sources)
        return dataclasses.replace(self, requires_grad=needed)

    def view(self, shape: Sequence[int], stride: Sequence[int]) -> Symbol:
        return dataclasses.replace(self, shape=tuple(shape), stride=tuple(stride))

    def permute(self, *dims: int) -> Symbol:
        return self.view([self.shape[dim] for dim in dims], [self.stride[dim] for dim in dims])

    def transposed(self) -> Symbol:
        """This tensor with the last two dimensions swapped."""
        return self.permute(*range(self.ndim - 2), -1, -2) if self.ndim > 1 else self

    def expand(self, shape: Sequence[int]) -> Symbol:
        own = [step if n > 1 else 0 for n, step in zip(self.shape, self.stride, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + own)

    def can_merge(self, start: int, stop: int) -> bool:
        """Whether these dimensions can be viewed as one."""
        dims = [(self.shape[d], self.stride[d]) for d in range(start, stop) if self.shape[d] > 1]
        return all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(dims))

    def merged(self, start: int, stop: int) -> Symbol:
        """What a reshape that joins these dimensions keeps alive: this tensor, or a copy."""
        return self if self.can_merge(start, stop) else self.new()
