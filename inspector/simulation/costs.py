"""What running one call alone showed, as plain data."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from inspector.results.graph import TensorLayout
from inspector.results.schema import KernelsRecord
from inspector.results.sizes import element_bytes

Incoming = tuple[TensorLayout | None, ...]  # the gradient that reaches each output, if any does
Changes = tuple[int, ...]  # in order: the size of each allocation, and minus that of each free
UNNAMED = -1  # in place of a local: the bytes that a node keeps without a tensor to show for them
CLOSURE = -2  # in place of a freed local: all that a checkpoint's function refers to
# The gradient None. The engine still runs the node that it goes to, which frees what that saved.
UNDEFINED = TensorLayout((0,), (1,), "float32", "cpu", "undefined")


class BackwardContext(NamedTuple):
    """What the rest of the step decides about one call."""

    incoming: Incoming
    exclusive: frozenset[int] = frozenset()  # outputs whose gradients can be added to in place
    abandoned: frozenset[int] = frozenset()  # outputs whose histories go during forward
    own_casts: frozenset[int] = frozenset()  # operands: weights' casts that the call itself makes


class LocalStorage(NamedTuple):
    """One storage that took part. Everything else refers to it by its place in `Cost.locals`."""

    # "operand", "output", "internal", "incoming", "gradient", or an estimate's "recorded"
    role: str
    position: int  # which operand, output or incoming gradient
    part: int  # which of that tensor's storages
    nbytes: int
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


class Keep(NamedTuple):
    """The call's backward keeps a local."""

    local: int
    outputs: frozenset[int] | None = None  # it lasts as long as their histories; None is all
    checkpointable: bool = True  # saved-tensor hooks see it, so checkpointing would drop it


class Gradient(NamedTuple):
    operand: int
    locals: tuple[int, ...]
    layout: TensorLayout
    is_view: bool
    tensor: int  # equal for one and the same tensor; j for incoming gradient j passed along
    is_direct: bool = False  # a backward nested in the call's own puts it straight into `.grad`
    is_shared: bool = False  # the same tensor also goes on inside the call


class Stage(NamedTuple):
    """A stretch of backward. Its fields take effect in this order, but operands are freed first."""

    changes: Changes = ()
    born: tuple[int, ...] = ()  # these locals are seen for the first time
    freed: tuple[int, ...] = ()  # the call lets go of these; others may still hold them
    gradients: tuple[Gradient, ...] = ()
    rank: int | None = None  # if an autograd node begins here: how many of the call's are younger


class Sum(NamedTuple):
    """The engine adds a gradient to one that is already waiting."""

    old: TensorLayout
    new: TensorLayout
    in_place: bool


@dataclass
class Cost:
    locals: list[LocalStorage] = field(default_factory=list)
    keeps: list[Keep] = field(default_factory=list)
    unnamed: int = 0  # kept bytes that the meter counted and no tensor accounts for
    changes: Changes = ()  # of forward
    stages: list[Stage] = field(default_factory=list)
    mem_run: int | None = None
    mem_fgt: int | None = None
    overhead_fwd: int | None = None
    overhead_bwd: int | None = None
    time_fwd_ms: float | None = None
    time_bwd_ms: float | None = None
    kernels: KernelsRecord | None = None
    failure: str | None = None  # why this is an estimate
    # It holds for these. None if forward's autocast cache was in the way of its backward.
    context: BackwardContext | None = None
    adds_gradients: bool = False  # two gradients meet inside its backward

    def holds_for(self, real: BackwardContext) -> bool:
        if self.failure:  # perhaps only under a gradient that the step does not have
            return all(real.incoming)
        if not (any(real.incoming) or real.own_casts or self.keeps or self.unnamed):
            return True
        if self.context is None:
            return False
        unused = self.context.exclusive if not self.adds_gradients else real.exclusive
        return self.context == real._replace(exclusive=unused)


def local_for(storage: int) -> int:
    """A stand-in local, for a storage of the step that the trial did not show to be kept."""
    return CLOSURE - 1 - storage


def peak_of(changes: Changes) -> int:
    return max(itertools.accumulate(changes, initial=0))


def layout_bytes(layout: TensorLayout) -> int:
    """The size of a new tensor of this shape. For one that is not dense, of its largest part."""
    count = max(map(math.prod, layout.parts)) if layout.parts else math.prod(layout.shape)
    return count * element_bytes(layout.dtype)


def summed_layout(old: TensorLayout, new: TensorLayout) -> TensorLayout:
    """The layout of the sum of two gradients, which follows the first that is not broadcast."""
    if UNDEFINED in (old, new):
        return new if old == UNDEFINED else old
    dense = [layout for layout in (old, new) if layout.kind == "dense"]
    if not dense:
        return old
    return dense[0].packed(next((layout for layout in dense if 0 not in layout.order), None))
