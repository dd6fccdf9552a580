"""A plan as edits of a live model, which `Plan.apply` makes and `Plan.code` prints."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from inspector.remedies.edits import FunctionCall, ModelEdit
from inspector.remedies.kinds.checkpointing import Checkpointing
from inspector.remedies.kinds.chunked_loss import ChunkedLoss
from inspector.results.schema import PlanDocument


def cache_edits(plan: PlanDocument) -> list[ModelEdit]:
    """Switch off the key-value caches that were off when the model was measured."""
    return [Checkpointing.without_caches(plan["uncached"])] if plan["choices"] else []


def edits_of(plan: PlanDocument) -> Iterator[ModelEdit]:
    yield from cache_edits(plan)
    modules, segments = collections.defaultdict(list), collections.defaultdict(list)
    for choice in plan["choices"]:
        if layers := choice["layers"]:
            segments[choice["module"]].append((layers, choice["offload"]))
        else:
            modules[choice["offload"], tuple(choice["keep"])].append(choice["module"])
    # Only a plain Sequential can be cut, so this comes before any checkpoint around it.
    for path, found in segments.items():
        offloaded = [span for span, is_offloaded in found if is_offloaded]
        keywords, spans = {"offload": offloaded} if offloaded else {}, [span for span, _ in found]
        yield FunctionCall("inspector.remedies.checkpoint_segments", [path], keywords, [spans])
    for (offload, keep), paths in modules.items():
        yield Checkpointing.call(paths, offload, keep)
    if chunk := plan["chunk"]:
        yield ChunkedLoss.call(chunk["module"], chunk["tokens"])
