"""One sentence for each kind of finding: what is kept, and what to do."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from inspector.screen.text import counted, line_text, tensor_text
from inspector.sizes import format_size

Described = tuple[tuple[int, ...] | None, str | None]  # shape and dtype

_MOST_LISTED = 3


class Subject(NamedTuple):
    """What one call keeps."""

    tensors: Sequence[Described]
    op: str
    is_function: bool  # a custom `Function`
    is_inside_op: bool  # the model's own code never has it in hand
    other_keepers: list[str]  # their sources


def _listed(texts: list[str]) -> str:
    return ", ".join(texts[:_MOST_LISTED]) + ", ..." * (len(texts) > _MOST_LISTED)


def _tensors(tensors: Sequence[Described]) -> str:
    counts = collections.Counter(tensor_text(*tensor) for tensor in tensors)
    return _listed([counted(count, text) for text, count in counts.items()])


def _sentence(fact: str, fix: str, subject: Subject) -> str:
    lines = list(dict.fromkeys(map(line_text, subject.other_keepers)))
    also = f", here and in the other calls that keep it ({_listed(lines)})" if lines else ""
    return f"{fact}: {fix}{also}."


def unused(subject: Subject) -> str:
    fix = "save only its shape, with a saved-tensor hook or a custom Function"
    if subject.is_function:
        fix = "leave it out of save_for_backward and ctx"
    return _sentence(f"Backward never reads the saved {_tensors(subject.tensors)}", fix, subject)


def oversized_view(subject: Subject, nbytes: int) -> str:
    fact = f"Saving the view {_tensors(subject.tensors)} keeps {format_size(nbytes)} alive"
    fix = "clone it in a saved-tensor hook" if subject.is_inside_op else "pass a .clone() of it"
    return _sentence(fact, fix, subject)


def wide_mask(subject: Subject) -> str:
    if not subject.is_inside_op and not subject.is_function:
        fix = "keep it as bool, as in x * mask or torch.where, and apply any scale afterwards"
    elif subject.op == "dropout":
        fix = "torch.native_dropout(x, p, self.training)[0] saves a boolean one"
    else:
        fix = "save it as bool and convert it back, in backward or in a saved-tensor hook"
    return _sentence(f"The saved mask {_tensors(subject.tensors)} has two values", fix, subject)


def duplicate(tensor: Described, copies: int, original: str, is_inside_op: bool) -> str:
    fix = "convert the operand once, before the calls" if is_inside_op else "make it once"
    return (
        f"{_tensors([tensor] * copies)} {'repeats' if copies == 1 else 'repeat'} the values of "
        f"{original}: {fix}, and use that tensor everywhere."
    )


def dead_branch(last_source: str) -> str:
    return (
        f"The result at {line_text(last_source)} never reaches the loss: compute it under "
        "torch.no_grad(), or detach it before keeping it."
    )
