"""A whole model that is gathered on the host to be saved, and is copied there once more.

What comes from an emulated GPU's weights is zeros that take no RAM. A copy of them would.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from inspector.emulation.pretrained import placeholders
from inspector.emulation.pretrained.propagation import Propagation
from inspector.emulation.values.uploads import is_blank
from inspector.patching import Function, replace_on_import


def install(_: ModuleType) -> None:
    fsdp = "torch.distributed.fsdp._state_dict_utils"
    replace_on_import(
        {
            f"{fsdp}:_common_unshard_post_state_dict_hook": _fsdp_clones,
            "transformers.core_model_loading:revert_weight_conversion": _transformers_splits,
        }
    )


def _is_blank(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and is_blank(value)


def _fsdp_clones(original: Function, /, *args: Any) -> Any:
    """FSDP 1 clones each weight out of its flat parameter."""
    clone: Callable[[dict[str, Any], str, str], None] = args[-1]

    def without_ram(state_dict: dict[str, Any], prefix: str, name: str) -> None:
        if not _is_blank(state_dict[name]):
            return clone(state_dict, prefix, name)
        state_dict[name] = placeholders.like(state_dict[name])
        with Propagation():
            return clone(state_dict, prefix, name)

    return original(*args[:-1], without_ram)


def _transformers_splits(original: Function, model: Any, state_dict: dict[str, Any]) -> Any:
    """`save_pretrained` stores experts one by one."""
    blank = {name: placeholders.like(each) for name, each in state_dict.items() if _is_blank(each)}
    if not blank:
        return original(model, state_dict)
    with Propagation():
        return original(model, {**state_dict, **blank})
