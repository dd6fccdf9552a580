"""Signs that a step chooses its code path at random, as one that drops layers does."""

from __future__ import annotations

from inspector.results.notices import Notice, notice
from inspector.results.schema import GraphRecord, ProfileDocument

_DRAWS = "rand rand_like randn randint randperm bernoulli multinomial uniform random".split()


def random_path_notices(document: ProfileDocument) -> list[Notice]:
    if not (graph := document["graph"]):
        return []
    if (index := _draw_for_python(graph)) is not None:
        source = document["nodes"][index]["source"]
        cause = f"{source} draws a random number that the loss is not computed from"
    elif any(call["draws_in_python"] for call in graph["module_calls"]):
        cause = "The model draws from Python's or NumPy's random generator"
    else:
        return []
    return [notice("random_path", cause=cause)]


def _draw_for_python(graph: GraphRecord) -> int | None:
    """The node that draws a number which never reaches the loss, as one for an `if`."""
    if not any(call["op"].removesuffix("_") in _DRAWS for call in graph["calls"]):
        return None
    needed = set(graph["loss"][0])
    for index, node in reversed(list(enumerate(graph["nodes"]))):
        call = graph["calls"][node["call"]]
        results = [*node["outputs"], *(node["operands"][position] for position in call["written"])]
        if any(needed.intersection(numbers) for numbers, _ in results):
            needed.update(number for numbers, _ in node["operands"] for number in numbers)
        elif call["op"].removesuffix("_") in _DRAWS:
            return index
    return None
