"""A plan as code to paste."""

from __future__ import annotations

import collections
import pprint
import re

from inspector.present.screen.pasting import source_of
from inspector.results.schema import ChoiceRow, PlanDocument

_IMPORTS = "from torch.utils.checkpoint import checkpoint\n"
_CALL = "checkpoint(lambda *_: forward(*args, **kwargs), *args, *kwargs.values()"
_UNIFORM = f"""import functools, re
{_IMPORTS}
def recompute(forward, /, *args, **kwargs):
    return {_CALL},
                      use_reentrant=False)

"""
_UNIFORM_WITH_BUFFERS = f"""import contextlib, functools, re
{_IMPORTS}@contextlib.contextmanager
def sparing(block):  # so that statistics are updated once
    before = [(b, b.clone()) for b in block.buffers() if b.dim() <= 1]
    try: yield
    finally: [b.data.copy_(old) for b, old in before]
def recompute(block, forward, /, *args, **kwargs):
    return {_CALL}, use_reentrant=False, \
context_fn=lambda: (contextlib.nullcontext(), sparing(block)))
"""


def kind_of(module: str, type_name: str) -> tuple[str, str]:
    """What the blocks that a uniform plan treats alike have in common."""
    return re.sub(r"\d+", "*", module), type_name


def needs_remedies(document: PlanDocument) -> bool:
    return bool(document["chunk"]) or any(c["offload"] or c["layers"] for c in document["choices"])


def plan_code(document: PlanDocument) -> str:
    choices, chunk = document["choices"], document["chunk"]
    if not needs_remedies(document):
        return (_uniform if document["uniform"] else _plain)(choices) if choices else ""
    is_uniform = document["uniform"] and choices
    lines = ["import re"] * bool(is_uniform) + ["from inspector import remedies", ""]
    if chunk:
        lines.append(f"remedies.chunk_loss(model, {chunk['module']!r}, tokens={chunk['tokens']})")
    if is_uniform:
        options = ", offload=True" * any(choice["offload"] for choice in choices)
        return "\n".join([*lines, _for_each_block(choices, f"remedies.checkpoint(block{options})")])
    groups = collections.defaultdict(list)
    for choice in choices:
        if not choice["layers"]:
            keep = f", keep={choice['keep']!r}" if choice["keep"] else ""
            groups[", offload=True" * choice["offload"] + keep].append(choice["module"])
    lines += (_for_each_name("remedies.checkpoint", *group) for group in groups.items())
    for module, (spans, offloaded) in segments_of(choices).items():
        options = f", offload={offloaded}" if offloaded else ""
        lines.append(
            f"remedies.checkpoint_segments(model.get_submodule({module!r}), {spans}{options})"
        )
    return "\n".join(lines) + "\n"


def segments_of(choices: list[ChoiceRow]) -> dict[str, tuple[list[tuple[int, int]], ...]]:
    """By `Sequential`: its segments, and those of them that are offloaded."""
    found: dict[str, tuple[list[tuple[int, int]], ...]] = {}
    for choice in choices:
        if layers := choice["layers"]:
            for spans in found.setdefault(choice["module"], ([], []))[: 1 + choice["offload"]]:
                spans.append(layers)
    return found


def _uniform(choices: list[ChoiceRow]) -> str:
    has_buffers = any(choice["has_buffers"] for choice in choices)
    action = f"block.forward = functools.partial(recompute, {'block, ' * has_buffers}block.forward)"
    return (_UNIFORM_WITH_BUFFERS if has_buffers else _UNIFORM) + _for_each_block(choices, action)


def _for_each_block(choices: list[ChoiceRow], action: str) -> str:
    kinds = list(dict.fromkeys(kind_of(choice["module"], choice["type"]) for choice in choices))
    return (
        "for name, block in model.named_modules():\n"
        f"    if (re.sub(r'\\d+', '*', name), type(block).__name__) in {kinds!r}:\n"
        f"        {action}\n"
    )


def _for_each_name(function: str, arguments: str, names: list[str]) -> str:
    listed = pprint.pformat(names, compact=True, width=86).replace("\n", "\n" + " " * 12)
    return f"for name in {listed}:\n    {function}(model.get_submodule(name){arguments})"


def _plain(choices: list[ChoiceRow]) -> str:
    """The functions of `recompute` that these choices need, and the calls of them."""
    needed = ["recompute", "checkpointed", "first_place", "as_now"]
    groups = collections.defaultdict(list)
    for choice in choices:
        arguments = ""
        if choice["has_buffers"]:
            needed += ["sparing_buffers", "small_buffers"]
            arguments += ", sparing_buffers"
        if choice["keep"]:
            needed += ["keeping", "is_kept", "label"]
            arguments += f", context_fn=keeping({', '.join(map(repr, choice['keep']))})"
        groups[arguments].append(choice["module"])
    imports, functions = source_of("runtime", "recompute.py")
    parts = [f"# To train under this plan without Inspector:\n{imports}"]
    parts += [source for name, source in functions.items() if name in needed]
    parts += (_for_each_name("recompute", *group) for group in groups.items())
    return "\n\n".join(parts) + "\n"
