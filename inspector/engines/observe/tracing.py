"""A replayed step as a trace, in which what compiled code keeps has its call in the model."""

from __future__ import annotations

import dataclasses

from inspector.engines.observe.allocations import COMPILED, Block, StepLog, TrackedOp
from inspector.engines.observe.annotations import Label
from inspector.engines.observe.categories import category_of
from inspector.results.notices import Notice
from inspector.results.schema import Category, EventRow, TraceRecord, TraceStorage
from inspector.results.trace import Trace, TraceBuilder
from inspector.runtime.compiled.origins import origin_notices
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


def apply_origins(log: StepLog) -> None:
    """Give compiled code's blocks their calls. It may compile again, so observing must be over."""
    for index, event in enumerate(log.events):
        block = event.block
        if block.find_origin and not event.is_free and (origin := block.find_origin()):
            block.maker = dataclasses.replace(
                event.op, name=origin.op, module=origin.module, source=origin.source
            )
            log.events[index] = event._replace(op=block.maker)


def notices_on_origins(log: StepLog, trace: Trace) -> list[Notice]:
    """Notices on tensors without an origin, for the forward that keeps the most of them."""

    def lacking(held: list[int]) -> tuple[int, int]:
        blocks = [block for block in map(log.blocks.__getitem__, held) if _lacks_origin(block)]
        reported = sum(block.nbytes for block in blocks if block.find_origin)
        return reported, sum(block.nbytes for block in blocks) - reported

    if not any(map(_lacks_origin, log.blocks)):
        return []
    return origin_notices(*max(map(lacking, trace.held_by_forwards()), key=sum, default=(0, 0)))


def _lacks_origin(block: Block) -> bool:
    return block.is_saved and block.maker is not None and block.maker.name == COMPILED
