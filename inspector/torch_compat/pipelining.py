"""The private APIs of `torch.distributed.pipelining`."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_ACTIONS = ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk")


def stage_with_actions_through(around: Callable[[str, int], AbstractContextManager[None]]) -> Any:
    """A `PipelineStage` that runs each pass inside `around(its name, its micro-batch)`."""
    from torch.distributed.pipelining import PipelineStage

    def method(name: str) -> Callable[..., Any]:
        def action(stage: Any, micro_batch: int, *args: Any, **kwargs: Any) -> Any:
            with around(name, micro_batch):
                return getattr(PipelineStage, name)(stage, micro_batch, *args, **kwargs)

        return action

    return type(PipelineStage.__name__, (PipelineStage,), {name: method(name) for name in _ACTIONS})


def is_amid_schedule() -> bool:
    """Whether a schedule is running, and has more of a stage's backwards to come."""
    frames = [
        frame
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining")
    ]
    passes = (each for each in frames if each.f_code.co_name == "backward_maybe_with_nosync")
    return bool(frames) and not any(each.f_locals["last_backward"] for each in passes)


def run_schedule(schedule: Any, *args: Any, **kwargs: Any) -> None:
    """One step. The model's error is raised as it is: torch would wrap it, and log all actions."""
    logger = logging.getLogger(type(schedule).__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        schedule.step(*args, **kwargs)
    except RuntimeError as error:
        if type(error) is RuntimeError and error.__cause__ and "ailed to run" in str(error):
            raise error.__cause__ from error.__cause__.__cause__
        raise
    finally:
        logger.disabled = was_disabled
