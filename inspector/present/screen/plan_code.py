"""A plan as code to paste. Checkpoints alone come with their functions, and need only torch."""

from __future__ import annotations

import collections

from inspector.present.screen.pasting import source_of, with_callees
from inspector.remedies.edits import for_each, printed
from inspector.remedies.plans import cache_edits, edits_of
from inspector.results.schema import ChoiceRow, PlanDocument

_CALL = """torch.utils.checkpoint.checkpoint(lambda *_: forward(*args, **kwargs), *args, \
*kwargs.values(), use_reentrant=False"""
_UNIFORM = f"""import functools, torch.utils.checkpoint

def recompute(block, forward, /, *args, **kwargs):
    return {_CALL})
"""
_UNIFORM_WITH_BUFFERS = f"""import contextlib, functools, torch.utils.checkpoint
@contextlib.contextmanager
def preserving_buffers(block):  # so that statistics are updated once
    before = [(b, b.clone()) for b in block.buffers() if b.dim() <= 1]
    try: yield
    finally: [b.data.copy_(old) for b, old in before]
def recompute(block, forward, /, *args, **kwargs):
    return {_CALL}, context_fn=lambda: (contextlib.nullcontext(), preserving_buffers(block)))"""
_WRAP = "{0}.forward = functools.partial(recompute, {0}, {0}.forward)"


def needs_remedies(document: PlanDocument) -> bool:
    return bool(document["chunk"]) or any(c["offload"] or c["layers"] for c in document["choices"])


def plan_code(document: PlanDocument) -> str:
    choices, is_uniform = document["choices"], document["uniform"]
    if needs_remedies(document):
        lines = printed(list(edits_of(document)), wrap=not is_uniform)
    elif choices:
        lines = _uniform(choices) if is_uniform else _plain(choices)
        lines += printed(cache_edits(document), wrap=False)
    else:
        return ""
    return "\n".join(lines) + "\n"


def _uniform(choices: list[ChoiceRow]) -> list[str]:
    has_buffers = any(choice["has_buffers"] for choice in choices)
    loop = for_each([choice["module"] for choice in choices], _WRAP.format, wrap=False)
    return [_UNIFORM_WITH_BUFFERS if has_buffers else _UNIFORM, *loop]


def _plain(choices: list[ChoiceRow]) -> list[str]:
    """The calls of `recompute`, after the functions that `remedies.checkpoint` runs too."""
    groups = collections.defaultdict(list)
    for choice in choices:
        arguments = ", preserving_buffers" if choice["has_buffers"] else ""
        if choice["keep"]:
            arguments += f", context_fn=keeping({', '.join(map(repr, choice['keep']))})"
        groups[arguments].append(choice["module"])
    calls = [
        line
        for arguments, paths in groups.items()
        for line in for_each(paths, lambda module: f"recompute({module}{arguments})")  # noqa: B023
    ]
    imports, functions = source_of("runtime", "recompute.py")
    parts = [imports, *with_callees(functions, "\n".join(calls))]
    return ["# To train under this plan without Inspector:", *(f"{p}\n" for p in parts), *calls]
