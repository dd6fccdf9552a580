"""Signs that a step chooses its code path at random, as one that drops layers does."""

from __future__ import annotations

from inspector.lifetimes import Lifetimes
from inspector.screen.text import line_text

_DRAWS = "rand rand_like randn randint randperm bernoulli multinomial uniform random".split()


def chance_notice(step: Lifetimes) -> str | None:
    if source := _draw_for_python(step):
        cause = f"{line_text(source)} draws a random number that no tensor of the loss is made from"
    elif any("random generator" in (call["obstacle"] or "") for call in step.graph["module_calls"]):
        cause = "The model draws from Python's or NumPy's random generator"
    else:
        return None
    return (
        f"{cause}. If that decides which layers run, or at what size, another step can go over the "
        "budget. Measure with every layer on, at the largest size."
    )


def _draw_for_python(step: Lifetimes) -> str | None:
    """A mask reaches the loss. A number for an `if` does not."""
    needed = set(step.graph["loss"][0])
    for index in reversed(range(len(step.nodes))):
        node, call = step.nodes[index], step.calls[index]
        results = [*node["outputs"], *(node["operands"][position] for position in call["written"])]
        if any(needed.intersection(numbers) for numbers, _ in results):
            needed.update(number for numbers, _ in node["operands"] for number in numbers)
        elif call["op"].removesuffix("_") in _DRAWS:
            return step.document["nodes"][index]["source"]
    return None
