"""The private functions in which FSDP 1 and the savers of checkpoints consult other ranks."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

_OPTIMIZERS = "torch.distributed.fsdp._optim_utils"
_CHECKPOINT = "torch.distributed.checkpoint"

STATE_KEYS = f"{_OPTIMIZERS}:_map_param_key_to_optim_keys"
STATE_SHAPES = f"{_OPTIMIZERS}:_allgather_state_info"
PLANNING = f"{_CHECKPOINT}.utils:_DistWrapper.reduce_scatter"
FINISHING = f"{_CHECKPOINT}.utils:_DistWrapper.all_reduce"
GATHERING = f"{_CHECKPOINT}.utils:_DistWrapper.gather_object"
MEGATRONS_CHECK = "megatron.core.dist_checkpointing.validation:validate_sharding_integrity"
SAVING_IN_PROCESS = (
    f"{_CHECKPOINT}._async_process_executor:_ProcessBasedAsyncCheckpointExecutor.execute_save"
)


def state_key(names: Sequence[str]) -> Any:
    """How FSDP names the optimizer state of one of its weights."""
    return importlib.import_module(_OPTIMIZERS)._OptimStateKey(tuple(names), True)


def empty_index() -> Any:
    return importlib.import_module(_CHECKPOINT).Metadata({})


def thread_executor() -> Any:
    module = importlib.import_module(f"{_CHECKPOINT}._async_thread_executor")
    return module._ThreadBasedAsyncCheckpointExecutor()
