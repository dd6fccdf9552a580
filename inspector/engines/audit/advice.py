"""The words for each kind of finding: what is kept, what to do, and what else that changes.

A fix leaves the loss and the gradients as they are, but for the order of sums, or says otherwise.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from inspector.results.names import counted, line_text, tensor_text
from inspector.results.sizes import format_size

Described = tuple[tuple[int, ...] | None, str | None]  # shape and dtype

_MAX_LISTED, _MAX_POSITIONS = 3, 8
_ROLES = {"operand": "its operand", "output": "its result", "internal": "its inner tensor"}
_MULTIPLICATIONS = {"mul", "mul_", "rmul", "imul", "multiply"}
_WHILE_FROZEN = (
    " Undo that if you unfreeze the layer or change its mode, or gradients may be wrong."
)


class Advice(NamedTuple):
    text: str
    function: str | None = None  # of `inspector.remedies`, if the text calls for one


class KeptTensors(NamedTuple):
    """What one call keeps."""

    tensors: Sequence[Described]
    ops: set[str]  # of all that keep it
    is_function: bool  # a custom `Function`
    is_inside_op: bool  # the model's own code never has it in hand
    other_keepers: list[str]  # their sources
    in_place: bool  # one of them writes to an operand
    has_gradient: bool
    widens: bool  # its type decides that of a result


class Copies(NamedTuple):
    """Storages that have the values of another."""

    tensor: Described
    copies: int
    original: str
    is_inside_op: bool  # an op makes them for itself
    in_place: bool  # that op writes to its operand
    writers: list[str]  # the sources of calls that write to any of them
    has_gradient: bool
    is_detached: bool  # in some places only


def _listed(texts: list[str]) -> str:
    return ", ".join(texts if len(texts) <= _MAX_LISTED else [*texts[:_MAX_LISTED], "..."])


def _tensors(tensors: Sequence[Described]) -> str:
    counts = collections.Counter(tensor_text(*tensor) for tensor in tensors)
    return _listed([counted(count, text) for text, count in counts.items()])


def _lines(sources: list[str]) -> str:
    return _listed(list(dict.fromkeys(map(line_text, sources))))


def _sentence(fact: str, fix: str, kept: KeptTensors) -> str:
    lines = _lines(kept.other_keepers)
    also = f", here and in the other calls that keep it ({lines})" if lines else ""
    return f"{fact}: {fix}{also}."


def _block(function: str, arguments: Sequence[int] = ()) -> str:
    return f"`with inspector.remedies.{function}({', '.join(map(str, arguments))})`"


def unused(kept: KeptTensors, roles: list[str], positions: list[int]) -> Advice:
    """Advice on tensors that backward never reads. `positions` are their pack hook's calls."""
    if kept.is_function:
        fact = f"Backward never reads the saved {_tensors(kept.tensors)}"
        return Advice(_sentence(fact, "leave it out of save_for_backward and ctx", kept))
    pairs = zip(roles, kept.tensors, strict=True)
    named = [f"{_ROLES[role]} {tensor_text(*tensor)}" for role, tensor in pairs]
    fact, fix, function = f"Backward never reads {_listed(named)}", "save only its shape", None
    if 0 < len(positions) <= _MAX_POSITIONS:
        function = "without_saving"
        fix += f", in {_block(function, positions)}"
    return Advice(_sentence(fact, fix, kept) + _WHILE_FROZEN, function)


def oversized_view(kept: KeptTensors, nbytes: int, idle_sources: list[str]) -> Advice:
    fact = f"Saving the view {_tensors(kept.tensors)} keeps {format_size(nbytes)} alive"
    fix = "clone it once, before any expand or unfold, and use only the clone"
    if function := "cloning_views" if kept.is_inside_op else None:
        fix = f"clone it as it is saved, in {_block(function)}"
    if lines := _lines(idle_sources):
        fix += f", and stop the calls that save all of it for nothing ({lines})"
    return Advice(f"{fact}: {fix}.{_WHILE_FROZEN if lines else ''}", function)


def takes_bool(kept: KeptTensors, values: tuple[float, float]) -> bool:
    """Whether the model gives the same results with a boolean tensor in its place."""
    is_factor = kept.ops <= _MULTIPLICATIONS and not kept.is_inside_op
    return is_factor and 0 in values and not (kept.has_gradient or kept.widens)


def wide_mask(kept: KeptTensors, values: tuple[float, float]) -> Advice:
    (low, high), function = values, None
    if takes_bool(kept, values):
        fix = "keep it as bool, as in x * mask"
        if values != (0, 1):
            fix += f", and multiply by {low or high:g} afterwards"
    elif kept.ops == {"dropout"} and kept.is_inside_op and not kept.in_place:
        fix = "torch.native_dropout(x, p, training)[0] saves a boolean one"
    elif kept.is_function:
        fix = f"save it as bool, and convert it back to {low:g} and {high:g} in backward"
    else:
        function = "narrowing_masks"
        fix = f"save it as bool, in {_block(function)}"
    fact = f"The saved mask {_tensors(kept.tensors)} has two values"
    return Advice(_sentence(fact, fix, kept), function)


def duplicate(found: Copies) -> Advice:
    fix = "make it once, and use that tensor everywhere"
    if found.is_inside_op and found.in_place:
        fix = (
            "call it out of place, which saves its operand and no copy, and use the result "
            "wherever the operand or its base is read afterwards"
        )
    elif found.is_inside_op:
        fix = "convert the operand once, before the calls, and pass that tensor to each"
    if found.writers:
        fix += (
            f". It is written in place ({_lines(found.writers)}): do that only once, and after all "
            "uses of its earlier values"
        )
    if found.is_detached:
        fix += ". Make it with gradients, and use its .detach() where it has none now"
    if found.has_gradient and found.tensor[1] in ("float16", "bfloat16"):
        fix += f". Its gradients are then summed in {found.tensor[1]}, which changes their rounding"
    verb = "repeats" if found.copies == 1 else "repeat"
    return Advice(
        f"{_tensors([found.tensor] * found.copies)} {verb} the values of {found.original}: {fix}."
    )


def dead_branch(last_source: str, under_autocast: bool) -> Advice:
    # Under no_grad, autocast would cache a weight's cast without its gradient, and use it later.
    fix = "" if under_autocast else "compute it under torch.no_grad(), or "
    return Advice(
        f"The result at {line_text(last_source)} never reaches the loss: {fix}detach it before "
        "keeping it. If you add it to a loss elsewhere, that would stop its gradient."
    )
