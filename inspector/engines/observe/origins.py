"""Giving each tensor that compiled code keeps the call in the model that it came from."""

from __future__ import annotations

import dataclasses

from inspector.engines.observe.allocations import Block, StepLog
from inspector.results.notices import Notice
from inspector.results.trace import Trace
from inspector.runtime.compiled.origins import origin_notices

COMPILED, COMPILING = "compiled", "compiling"  # the names of ops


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
