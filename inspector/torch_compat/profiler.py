"""Kineto's ranges and allocator events, which are how a user's own step is observed."""

from __future__ import annotations

import collections
import functools
import heapq
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.autograd.profiler_legacy

from inspector.torch_compat.autograd import ENGINE_THREAD_NODE

_C: Any = torch._C
OPTIMIZER_RANGES = ("Optimizer.step#", "Optimizer.zero_grad#")

begin_range = _C._autograd._record_function_with_args_enter
end_range = _C._autograd._record_function_with_args_exit


class Entered(NamedTuple):
    """A named range or an autograd node begins. None in a trace ends the latest."""

    name: str
    is_node: bool
    sequence: int  # a node's number; -1 for AccumulateGrad
    # Each thread numbers its own nodes. This is where a node was made, or where a range runs.
    on_engine_thread: bool = False


class Memory(NamedTuple):
    address: int
    nbytes: int  # negative for a free, and then unreliable
    device: torch.device
    allocated_bytes: int = 0  # the CUDA allocator's totals afterwards
    reserved_bytes: int = 0


FAILED_ALLOCATION = Memory(
    0, 0, torch.device("meta")
)  # an allocator has failed; torch hides the details
RANGE_BEGINS, RANGE_ENDS = "_record_function_enter_new", "_record_function_exit"
# Where torch's profilers start.
PROFILER_STARTS = (
    (torch.autograd.profiler, "_prepare_profiler"),
    (torch.autograd.profiler, "_enable_profiler"),
    (torch.autograd.profiler_legacy, "_enable_profiler_legacy"),
)


def end_users_range(handle: Any) -> None:
    """Ending it again does nothing."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        torch.ops.profiler._record_function_exit._RecordFunction(handle)


def start_trace(with_ranges: bool) -> None:
    """Kineto's allocator events have addresses, unlike the legacy profiler's.

    Operators are left out. Their records fragment malloc's heap, which makes the step much
    slower, and their operands' records keep sparse and `torch.func` tensors alive.
    """
    profiler = _C._profiler
    state, extras = profiler.ProfilerState.KINETO, profiler._ExperimentalConfig()
    config = profiler.ProfilerConfig(state, False, True, False, False, False, extras)
    activities = {profiler.ProfilerActivity.CPU}  # the CUDA allocator reports under it too
    scopes = {profiler.RecordScope.USER_SCOPE, profiler.RecordScope.BACKWARD_FUNCTION}
    if not with_ranges:
        scopes = {profiler.RecordScope.LITE_INTERPRETER}  # none would mean all; this has no ranges
    _C._autograd._prepare_profiler(config, activities)
    _C._autograd._enable_profiler(config, activities, scopes)


def stop_trace() -> Any:
    return _C._autograd._disable_profiler()


def read_trace(trace: Any, first_name: str) -> Iterator[Entered | Memory | None]:
    """All events of the thread that has a range `first_name`, and other threads' allocations.

    The tree leaves out a GPU's allocations unless they are inside a range.
    """
    roots = trace.experimental_event_tree()
    thread = next((root.start_tid for root in roots if root.name == first_name), None)

    @functools.cache
    def nodes_from_elsewhere() -> set[int]:
        return {e.correlation_id() for e in trace.events() if e.fwd_thread_id() not in (0, thread)}

    def on_engine_thread(event: Any, is_node: bool) -> bool:
        if event.start_tid == thread:
            return False
        return not is_node or event.correlation_id in nodes_from_elsewhere()

    own = _flattened([root for root in roots if root.start_tid == thread], on_engine_thread)
    others = _flattened([root for root in roots if root.start_tid != thread], lambda *_: False)
    time = operator.itemgetter(0)
    elsewhere = sorted((pair for pair in others if type(pair[1]) is Memory), key=time)
    yield from (event for _, event in heapq.merge(own, elsewhere, key=time))


def _flattened(
    roots: list[Any], on_engine_thread: Callable[[Any, bool], bool]
) -> Iterator[tuple[int, Entered | Memory | None]]:
    """The tree hangs all work of the engine's thread on the first range that waited for any. Here
    each piece goes where its time says."""
    operation, allocation = _C._profiler._ExtraFields_TorchOp, _C._profiler._ExtraFields_Allocation
    node_scope = _C._profiler.RecordScope.BACKWARD_FUNCTION
    pending: list[tuple[Iterator[Any], Any]] = [(iter(roots), None)]  # children, and their parent
    early: collections.deque[Any] = collections.deque()
    time = 0

    def due(until: int) -> Iterator[tuple[int, Entered | Memory | None]]:
        while early and early[0].start_time_ns <= until:
            yield from _flattened([early.popleft()], on_engine_thread)

    while pending:
        children, parent = pending[-1]
        for event in children:
            if parent and event.start_tid != parent.start_tid:
                early.append(event)
                continue
            fields, time = event.extra_fields, event.start_time_ns
            if early:
                yield from due(time)
            if type(fields) is allocation:
                totals = fields.total_allocated, fields.total_reserved
                yield time, Memory(fields.ptr, fields.alloc_size, fields.device, *totals)
            elif type(fields) is _C._profiler._ExtraFields_OutOfMemory:
                yield time, FAILED_ALLOCATION
            elif type(fields) is operation:
                is_node = fields.scope == node_scope and event.name != ENGINE_THREAD_NODE
                number, elsewhere = fields.sequence_number, on_engine_thread(event, is_node)
                yield time, Entered(event.name, is_node, number, elsewhere)
                pending.append((iter(event.children), event))
                break
        else:
            pending.pop()
            if pending:
                if early:
                    yield from due(parent.end_time_ns)
                yield time, None
