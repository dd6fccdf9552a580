"""What capture hands to measurement."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from inspector.engines.inspect.capture.attempt import Attempt
from inspector.engines.inspect.capture.snippet import Snippet
from inspector.results.graph import Call, Graph
from inspector.results.schema import CallRecord
from inspector.runtime.compiled.origins import FindOrigin
from inspector.runtime.settings import SettingsLog
from inspector.torch_compat.autograd import Edge


class LiveOperand(NamedTuple):
    """A real operand. Of one that a region reaches in secret, only a part may be known."""

    tensor: Tensor | None = None
    storage: UntypedStorage | None = None
    edge: Edge | None = None
    values: Tensor | None = None  # flat, from before the call wrote to it


@dataclass
class Live:
    """The model's own objects, for a call that must be measured before forward moves on."""

    operands: list[LiveOperand]
    objects: dict[str, Any]
    # Surrounds each run, and is given the tensors made for fake operands, by the fake's id.
    surround: Callable[[dict[int, Tensor]], contextlib.AbstractContextManager[None]]
    warm_ups: int = 0
    allows_hooks: bool = True
    has_function: bool = False  # a custom `Function` runs in it
    # Set if forward will not use autocast's cache again. For each cached cast among the operands,
    # which operand is its weight.
    casts: dict[int, int] | None = None
    restore: Callable[[], None] = lambda: None  # undoes a run's changes to Python state


@dataclass
class NodeJob:
    """All that is needed to run one distinct call."""

    call: Call
    snippet: Snippet
    node: int  # the first that makes this call
    record: CallRecord
    values: dict[int, Tensor] = field(default_factory=dict)  # of index and mask operands, flat
    live: Live | None = None
    measured: bool = False  # while it was live
    turn: int = 0  # how many live calls came before its first
    has_side_effects: bool = False  # its backward changes more than gradients
    obstacle: str | None = None  # why it cannot be run at all


@dataclass
class Recording:
    graph: Graph = field(default_factory=Graph)
    jobs: list[NodeJob] = field(default_factory=list)  # one for each of `graph.calls`
    attempt: Attempt | None = None  # the way of recording that worked
    origins: dict[int, FindOrigin] = field(default_factory=dict)  # by storage
    settings: SettingsLog = field(default_factory=SettingsLog)
