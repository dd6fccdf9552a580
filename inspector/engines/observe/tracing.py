"""A replayed step as a trace."""

from __future__ import annotations

from inspector.engines.observe.allocations import Block, StepLog, TrackedOp
from inspector.engines.observe.annotations import Label
from inspector.engines.observe.categories import category_of
from inspector.results.schema import Category, EventRow, TraceRecord, TraceStorage
from inspector.results.trace import TraceBuilder
from inspector.torch_compat.autograd import ACCUMULATE_GRAD


def observed_trace(log: StepLog, device: str) -> TraceRecord:
    has_backward = any(op.phase == "backward" for op, _, _ in log.events)
    numbers = {block: number for number, block in enumerate(log.blocks)}
    builder = TraceBuilder([_storage(b, category_of(b, has_backward), device) for b in log.blocks])
    for index, (op, block, is_free) in enumerate(log.events):
        if index in log.step_starts:
            builder.begin_step(log.step_starts[index])
        builder.enter(op, _where(op))
        if op.operands or op.forward:
            reads = (numbers[each] for each in op.operands if each in numbers)
            builder.link(reads, op.has_history, op.forward)
        builder.add(numbers[block], is_free, block.maker.stream if block.maker else None)
    return builder.record


def _where(op: TrackedOp) -> EventRow:
    assert op.phase
    name = "AccumulateGrad" if op.name == ACCUMULATE_GRAD else op.name
    return EventRow(phase=op.phase, op=name, module=op.module, source=op.source)


def _storage(block: Block, category: Category, device: str) -> TraceStorage:
    maker, label = block.maker, block.label
    if label.category not in (None, category) and category != "communication":
        label = Label(None)
    if block.sharers and not label.is_flat:  # a flat buffer, of which each has a part
        label = label._replace(parameter=f"{label.parameter} +{len(block.sharers) - 1}")
    return TraceStorage(
        bytes=block.nbytes,
        device=device,
        category=category,
        module=maker.module if maker and label.module is None else label.module,
        parameter=label.parameter,
        name=label.name,
        shape=None if block.sharers else block.shape,
        dtype=block.dtype,
        recomputed=category == "activation" and maker is not None and maker.recomputed,
        call=None,
    )
