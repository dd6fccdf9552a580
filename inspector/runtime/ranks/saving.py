"""Saving a sharded model as a played rank, whose twins have none of the other shards.

FSDP 1 and `torch.distributed.checkpoint` ask the other ranks what they hold. Here the rank works
that out for itself, and torch's own code then gathers and allocates as it would in the real job.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from inspector.jobs.launching.meeting import current_meeting
from inspector.patching import Function, replace_on_import
from inspector.runtime.ranks.playing import played_rank
from inspector.torch_compat import sharded_saving as places
from inspector.torch_compat import zero


@functools.cache
def install() -> None:
    """For the life of a watched process, because a script imports these modules when it likes."""
    states = _OptimizerStates()
    handlers: dict[str, Function] = {
        places.STATE_KEYS: states.on_keys,
        places.STATE_SHAPES: states.on_shapes,
        places.PLANNING: _plan_alone,
        places.FINISHING: _finish_alone,
        places.GATHERING: _gather_alone,
        places.MEGATRONS_CHECK: _skip_check,
        places.SAVING_IN_PROCESS: _save_in_thread,
        zero.SHARD_FILES: _own_for_missing,
    }
    replace_on_import({place: _if_played(handler) for place, handler in handlers.items()})


def _if_played(handler: Function) -> Function:
    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs) if played_rank() else original(*args, **kwargs)

    return call


class _OptimizerStates:
    """With `use_orig_params`, a rank has no state for the weights that lie in others' shards."""

    def __init__(self) -> None:
        self._sample: dict[str, Any] = {}  # one weight's state, with tensors on the meta device

    def on_keys(
        self,
        original: Function,
        state_dict: dict[str, Any],
        group: Any,
        weights: dict[Any, torch.nn.Parameter],
        names: dict[torch.nn.Parameter, list[str]],
        managed: dict[str, Any],
        merge_keys: bool = False,
    ) -> Any:
        # Merging needs no broadcast from rank 0, whose keys are this rank's.
        keys, own = original(state_dict, group, weights, names, managed, merge_keys=True)
        if not merge_keys:
            return list(own), own
        state: dict[str, Any] = next(filter(None, state_dict["state"].values()), {})
        self._sample = {name: _without_data(value) for name, value in state.items()}
        trained = [names[each] for each in weights.values() if each.requires_grad and state]
        elsewhere = {places.state_key(each) for each in trained if each[0] in managed}
        return sorted({*keys, *elsewhere}), own

    def on_shapes(self, original: Function, fsdp: Any, states: dict[str, Any]) -> Any:
        return original(fsdp, {name: state or self._sample for name, state in states.items()})


def _without_data(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_like(value, device="meta") if value.dim() else value.cpu()


def _plan_alone(
    original: Function, ranks: Any, step: str, plan: Callable[[], Any], combine: Function
) -> Any:
    """Twins would claim this rank's shards, and be given most of them to write."""
    if not ranks.use_dist:
        return original(ranks, step, plan, combine)
    (own,) = combine([plan()])
    if hasattr(getattr(own, "storage_data", None), "prefix"):  # of the names of its files
        named = dataclasses.replace(own.storage_data, prefix=f"__{ranks.rank}_")
        return dataclasses.replace(own, storage_data=named)
    return own


def _finish_alone(
    original: Function, ranks: Any, step: str, write: Callable[[], Any], finish: Function
) -> Any:
    """The checkpoint's index is written by its coordinator if that is played, or else here."""
    if not ranks.use_dist:
        return original(ranks, step, write, finish)
    written, meeting = write(), current_meeting()
    if not meeting or ranks.get_world_size() < dist.get_world_size():
        return finish([written])
    coordinator = ranks.global_coordinator_rank
    is_writer = ranks.is_coordinator if coordinator in meeting.ranks else meeting.is_first
    index = finish([written]) if is_writer else places.empty_index()
    if threading.current_thread() is threading.main_thread():
        meeting.barrier()
    return index


def _gather_alone(_: Function, ranks: Any, own: Any) -> list[Any] | None:
    """Megatron gathers the plans itself. Those of twins would overlap, and leave gaps."""
    return [own] if ranks.is_coordinator else None


def _skip_check(*_: Any, **__: Any) -> None:
    """Megatron checks that the ranks' shards cover each tensor once, which twins' cannot."""


def _save_in_thread(_: Function, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A process for `async_save` would wait for the other ranks' such processes."""
    return places.thread_executor().execute_save(*args, **kwargs)


def _own_for_missing(original: Function, engine: Any, *args: Any, **kwargs: Any) -> list[str]:
    """ZeRO loads only this rank's file of a checkpoint, but wants to see every rank's."""
    paths, rank = original(engine, *args, **kwargs), zero.data_parallel_rank(engine)
    if rank >= len(paths):
        return paths
    return [path if os.path.exists(path) else paths[rank] for path in paths]
