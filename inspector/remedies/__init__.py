"""Changes to a model that lower a training step's memory and keep its results.

Most replace a module's `forward` in place, so names and `state_dict` keys stay as they are, and
return a handle: call its `remove()`, or use it in a `with` statement. Those for an audit's findings
go in a `with` statement around one call.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inspector.remedies.live.checkpointing import checkpoint, checkpoint_segments
    from inspector.remedies.live.handle import Handle
    from inspector.remedies.live.head import chunk_loss
    from inspector.remedies.live.surveying import survey
    from inspector.remedies.live.tokenwise import chunk_tokens
    from inspector.remedies.saving import cloning_views, narrowing_masks, without_saving

__all__ = [
    "Handle",
    "checkpoint",
    "checkpoint_segments",
    "chunk_loss",
    "chunk_tokens",
    "cloning_views",
    "narrowing_masks",
    "survey",
    "without_saving",
]

# Imported on first use, because plans and advice use the rest of this package without torch.
_HOMES = {
    "Handle": "live.handle",
    "chunk_loss": "live.head",
    "chunk_tokens": "live.tokenwise",
    "survey": "live.surveying",
    **dict.fromkeys(("checkpoint", "checkpoint_segments"), "live.checkpointing"),
    **dict.fromkeys(("cloning_views", "narrowing_masks", "without_saving"), "saving"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
