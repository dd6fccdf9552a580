"""A real process group: joining one, and not waiting for ranks that nobody has started."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from inspector.emulation import emulated_count
from inspector.jobs.placement import Placement, launched
from inspector.results.errors import InspectorError, describe
from inspector.results.schema import Environment
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import rendezvous_replaced
from inspector.runtime.ranks.messages import Peers
from inspector.runtime.ranks.playing import played_rank, playing

_PATIENCE = datetime.timedelta(seconds=20)
_LAUNCHERS = ("TORCHELASTIC_RUN_ID", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_REMEDY = (
    "Give the line with its launcher, as in: inspector watch torchrun --nproc-per-node N "
    "SCRIPT.py. Or add --ranks N."
)


def lone_rank_refused() -> contextlib.AbstractContextManager[None]:
    """Without a launcher, give up early on the other ranks. Torch would wait half an hour."""
    if any(name in os.environ for name in _LAUNCHERS):
        return contextlib.nullcontext()
    return rendezvous_replaced(_impatient)


@contextlib.contextmanager
def played_on_joining(
    on_rank: Callable[[int], None], peers_of: Callable[[Placement], Peers]
) -> Iterator[None]:
    """Play the rank as which the script joins a group, as when it has started its ranks itself."""

    def on_rendezvous(original: Function, args: Args, kwargs: Kwargs) -> Any:
        if not (played := played_rank()):
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            rank, ranks = (_given(given, name) for name in ("rank", "world_size"))
            if not 0 <= rank < ranks or ranks == 1:
                return _impatient(original, args, kwargs)
            on_rank(rank)
            placement = Placement(rank, ranks, min(ranks, emulated_count()))
            played = stack.enter_context(playing(placement, peers_of(placement)))
        return played.on_rendezvous(original, args, kwargs)

    with rendezvous_replaced(on_rendezvous), contextlib.ExitStack() as stack:
        yield


def _given(arguments: Mapping[str, Any], name: str) -> int:
    text = os.environ.get(name.upper(), "")
    return (
        arguments[name] if arguments.get(name, -1) >= 0 else int(text) if text.isdecimal() else -1
    )


def _impatient(original: Function, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    try:
        return iter([next(original(*args, **kwargs | {"timeout": _PATIENCE}))])
    except ValueError as error:
        if "environment variable" not in str(error):
            raise
        raise InspectorError(
            f"The script is one rank of several, and no launcher has set RANK. {_REMEDY}"
        ) from error
    except RuntimeError as error:
        raise InspectorError(
            f"The script waits for other ranks, and none has been started ({describe(error)}). "
            f"{_REMEDY}"
        ) from error


def describe_rank(device: torch.device) -> Environment:
    """Which rank of how many this process is. Nothing for one that is alone."""
    if played := played_rank():
        facts: Environment = {"rank": played.placement.rank, "ranks": played.placement.ranks}
        facts |= played.routing.facts()
        is_allowed_for = device.type == "cuda" and played.nccl_bytes
        return (
            facts | {"played": True} | ({"nccl_bytes": played.nccl_bytes} if is_allowed_for else {})
        )
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        is_fake = dist.get_backend() == "fake"
        return {"rank": dist.get_rank(), "ranks": dist.get_world_size(), "played": is_fake}
    if placement := launched():
        return {"rank": placement.rank, "ranks": placement.ranks, "played": False}
    return {}
