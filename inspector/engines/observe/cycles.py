"""Marking the runs of Python's cycle collector, so that what they free can be reported.

The collector runs after so many new objects, and our notes are such objects. Tensors that pile up
in reference cycles without tracking would therefore go early under it, and unnoticed.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from inspector.engines.observe.annotations import Collection, RangeAnnotations
from inspector.torch_compat.calls import never_compiled

_YOUNG = 1  # the oldest generation is the whole heap, which takes longer than many a step


@contextlib.contextmanager
def collections_noted(annotations: RangeAnnotations) -> Iterator[None]:
    running: list[int] = []

    @never_compiled
    def on_collection(phase: str, details: dict[str, int]) -> None:
        if phase == "start" and annotations.is_open:
            running.append(annotations.begin(Collection(False, details["generation"] > _YOUNG)))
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
