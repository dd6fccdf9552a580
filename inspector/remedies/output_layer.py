"""Finding the output layer behind a loss, and the ops on logits that `chunk_loss` can slice.

A live forward, a profile's graph and a run's trace each say what made a call's logits in their own
way, and all give that to `find_output_layer`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

ARITHMETIC = frozenset("mul div add sub multiply divide true_divide".split())
ELEMENTWISE = ARITHMETIC.union(
    "rsub neg tanh sigmoid exp clamp clip clamp_min clamp_max nan_to_num".split()
)
IN_PLACE = frozenset(f"{name}_" for name in (*ARITHMETIC, "tanh", "clamp"))
CASTS = frozenset("float double half bfloat16 to type type_as".split())
COPYING = frozenset({"contiguous", "clone"})
RESHAPING = frozenset("view reshape flatten unflatten squeeze unsqueeze".split())
MOVING = frozenset("transpose swapaxes permute movedim".split())
SOFTMAXES = frozenset({"log_softmax", "softmax"})
# From logits to logits, and from logits to a figure or a few for each token.
SLICEABLE = ELEMENTWISE.union(IN_PLACE, CASTS, COPYING, RESHAPING, MOVING, SOFTMAXES, ["getitem"])
LOSSES = frozenset({"cross_entropy", "nll_loss"})
REDUCTIONS = frozenset("sum mean logsumexp amax argmax gather".split())
# These give logits too, but need them whole.
UNSLICEABLE = frozenset(
    "where masked_fill masked_fill_ dropout pow square sqrt abs log log1p softplus".split()
)

_WRAPPERS = re.compile(
    r"(?:^(?:\.module|\._orig_mod|\._forward_module|\._original_module|\._fsdp_wrapped_module"
    r"|\.base_model\.model)+|\._orig_mod|\._(?:fsdp|checkpoint)_wrapped_module"
    r"|\.base_layer(?=\.weight$))(?![^.])"
)

_Call = TypeVar("_Call")


def find_output_layer(
    loss: _Call, op_of: Callable[[_Call], str], maker_of: Callable[[_Call], _Call | None]
) -> _Call | None:
    """The call that first made this loss's logits. `maker_of` gives that of a largest operand."""
    call = maker_of(loss)
    while call is not None and op_of(call) in SLICEABLE | UNSLICEABLE:
        call = maker_of(call)
    return call


def plain_path(path: str) -> str:
    """A module's or a weight's path from before DDP, FSDP, compile, Fabric or PEFT wrapped it."""
    return _WRAPPERS.sub("", f".{path}").removeprefix(".")
