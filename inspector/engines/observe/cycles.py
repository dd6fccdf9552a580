"""Marking the runs of Python's cycle collector, so that what they free can be reported.

The collector runs after so many new objects, and our notes are such objects. Tensors that pile up
in reference cycles without tracking would therefore go early under it, and unnoticed.
"""

from __future__ import annotations

import contextlib
import dis
import gc
import sys
from collections.abc import Iterator
from types import FrameType

from inspector.engines.observe.annotations import Collection, RangeAnnotations
from inspector.torch_compat.calls import never_compiled

_YOUNG = 1  # the oldest generation is the whole heap, which takes longer than many a step


def calls_collect(frame: FrameType | None, details: dict[str, int]) -> bool:
    """Whether a collection is a frame's own `gc.collect()`, and not one that came by itself.

    The collector's counts cannot tell, because the callbacks' own objects change them.
    """
    if frame is None or details["generation"] <= _YOUNG or "collect" not in frame.f_code.co_names:
        return False
    return any(
        each.argval == "collect" and each.positions and each.positions.lineno == frame.f_lineno
        for each in dis.get_instructions(frame.f_code)
    )


@contextlib.contextmanager
def collections_noted(annotations: RangeAnnotations) -> Iterator[None]:
    running: list[int] = []

    @never_compiled
    def on_collection(phase: str, details: dict[str, int]) -> None:
        if phase == "start" and annotations.is_open:
            is_asked_for = calls_collect(sys._getframe().f_back, details)
            running.append(annotations.begin(Collection(False, is_asked_for)))
        elif running:
            annotations.end(running.pop())

    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks[:] = [each for each in gc.callbacks if each is not on_collection]
    if gc.isenabled() and annotations.is_open:  # it is about to run anyway, after the replay
        with annotations.during(Collection(after_block=True)):
            gc.collect(_YOUNG)
