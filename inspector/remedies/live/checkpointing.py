"""Recomputing a module in backward, with its inputs on the device or on the host."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from inspector.remedies.live.handle import Handle, Replacement, installed
from inspector.remedies.live.offloading import offloading
from inspector.results.errors import InspectorError
from inspector.runtime.recompute import checkpointed, keeping, preserving_buffers, small_buffers


def checkpoint(
    module: torch.nn.Module, offload: bool = False, *, keep: Sequence[str] = ()
) -> Handle:
    """Recompute a module in backward, instead of keeping what it saves. Checkpoints can nest.

    Args:
        offload: On a GPU, keep its inputs in pinned host memory until backward needs them.
        keep: Matmuls inside it that are not recomputed, as a plan names them.
    """
    return installed(_Checkpointed(module, offload, tuple(keep)))


def checkpoint_segments(
    sequential: torch.nn.Sequential,
    segments: Iterable[tuple[int, int]],
    offload: bool | Iterable[tuple[int, int]] = False,
) -> Handle:
    """Recompute `sequential[start:stop]` as one block, for each `(start, stop)` of `segments`.

    `offload` is for all of them, or lists some.
    """
    segments = sorted(segments)
    offloaded = segments if offload is True else offload or ()
    return installed(_Segmented(sequential, segments, {start for start, _ in offloaded}))


def _run(module: Any, forward: Any, offload: bool, options: Any, args: Any, kwargs: Any) -> Any:
    wrap = preserving_buffers if small_buffers(module) else None
    if not (offload and torch.is_grad_enabled()):
        return checkpointed(module, forward, wrap, options, *args, **kwargs)
    with offloading(forward, args, kwargs) as (forward, args, kwargs):
        return checkpointed(module, forward, wrap, options, *args, **kwargs)


class _Checkpointed(Replacement):
    def __init__(self, module: torch.nn.Module, offload: bool, keep: tuple[str, ...]) -> None:
        super().__init__(module)
        self._offload, self._options = offload, {"context_fn": keeping(*keep)} if keep else {}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self.module, self.forward, self._offload, self._options, args, kwargs)


class _Segmented(Replacement):
    def __init__(self, module: Any, segments: list[tuple[int, int]], offload: set[int]) -> None:
        super().__init__(module)
        if self.previous or type(module).forward is not torch.nn.Sequential.forward:
            raise InspectorError(
                f"This {type(module).__name__} does not have the forward of a plain Sequential, so "
                "it cannot be cut into segments. Checkpoint its modules instead."
            )
        cuts = [0, *itertools.chain(*segments), len(module)]
        if cuts != sorted(cuts) or any(start == stop for start, stop in segments):
            raise InspectorError(
                f"{segments} are not segments of {len(module)} layers. Give pairs (start, stop) "
                "that do not overlap."
            )
        self._layers, self._stops, self._offload = module, dict(segments), offload

    def run(self, input: Any) -> Any:
        layers, start = list(self._layers), 0
        while start < len(layers):
            if stop := self._stops.get(start):
                segment = torch.nn.Sequential(*layers[start:stop])
                input = _run(segment, segment.forward, start in self._offload, {}, (input,), {})
            else:
                input = layers[start](input)
            start = stop or start + 1
        return input
