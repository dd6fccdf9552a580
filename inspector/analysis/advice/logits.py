"""An output layer's logits, and the copies that the loss makes of them."""

from __future__ import annotations

from typing import NamedTuple

from inspector.analysis.advice.dataflow import (
    ARITHMETIC,
    CASTS,
    PRODUCTS,
    CallGraph,
    LinkedCall,
    backward_of,
)
from inspector.analysis.advice.evidence import MIN_SHARE, Diagnosis, Edit, Evidence
from inspector.results.names import line_text, tensor_text
from inspector.simulation.step import LiveRange, levels_of

_LOSSES = ("cross_entropy", "nll_loss", "log_softmax", "logsumexp")
_COPIES = (*ARITHMETIC, *CASTS, "contiguous", "clone", "reshape", "flatten", "log_softmax")
_SLICED = (*_COPIES, *_LOSSES, "gather", "sum", "argmax", "backward")
_MIN_TOKENS, _SLICES, _MAX_TOKENS_IN_A_SLICE = 64, 16, 1024
_WIDER_THAN_AN_MLP = 7
_MIN_COPY = 0.4  # of the logits' bytes: they may be shifted by a token, or cast down
# Of the peak. The remedy costs time, and is seldom the thing to do for a narrow output layer.
_MIN_SHARE, _MIN_SHARE_IF_NARROW, _NARROW = 2 * MIN_SHARE, 1 / 3, 1024


class _Logits(NamedTuple):
    head: LinkedCall
    weight: int
    storages: list[int]  # the layer's result, and its copies
    calls: list[LinkedCall]  # that read them


def diagnose(evidence: Evidence) -> list[Diagnosis]:
    graph, edit = evidence.graph, Edit(evidence.graph)
    found = [each for head in _heads(graph) if (each := _followed(graph, head))]
    if not found:
        advice = (
            "The loss keeps copies of the logits, with a value for each token and word. Compute "
            "the output layer and the loss in slices, as `inspector.remedies.chunk_loss` does."
        )
        return evidence.by_op("logits", ("cross_entropy", "log_softmax", "logsoftmax"), advice)
    largest = max(found, key=lambda each: graph.size(each.storages[0]))
    tokens = min(max(_tokens(graph, largest) // _SLICES, 1), _MAX_TOKENS_IN_A_SLICE)
    for each in found:
        _slice(graph, edit, each, min(tokens / _tokens(graph, each), 1))
    first = graph.storages[largest.storages[0]]
    advice = (
        f"The logits, {tensor_text(first['shape'], first['dtype'])}, are kept whole, and so are "
        "the loss's copies and gradients of them. Compute the output layer and the loss in slices: "
        f"`inspector.remedies.chunk_loss(model, {_path(evidence, largest)!r}, {tokens})`."
    )
    if whole := next((c for each in found for c in each.calls if c.op not in _SLICED), None):
        edit.is_exact = False
        advice += f" First change {whole.op} at {line_text(whole.source)}, which needs them whole."
    edit.is_exact &= all(any(call.op in _LOSSES for call in each.calls) for each in found)
    is_narrow = graph.shape(largest.storages[0])[-1] <= _NARROW
    if is_narrow and whole:
        return []
    least_share = _MIN_SHARE_IF_NARROW if is_narrow else _MIN_SHARE
    return evidence.diagnosis_if_large("logits", edit, advice, least_share)


def _heads(graph: CallGraph) -> list[LinkedCall]:
    """The products behind a loss. A step may end before its loss, so also any over a vocabulary."""
    vocabularies = {
        graph.shape(weight)
        for call in graph.calls
        if call.op == "embedding"
        for weight in graph.weights_of(call)
    }
    heads: dict[LinkedCall, None] = {}
    for call in graph.calls:
        earlier: LinkedCall | None = call
        # One that reads a matrix of weights has the output layer inside it already.
        if call.op in _LOSSES and all(len(graph.shape(n)) < 2 for n in graph.weights_of(call)):
            while earlier and earlier.op in (*_COPIES, *_LOSSES):
                data = [n for n in graph.data_of(earlier) if graph.born[n] < earlier.start]
                earlier = graph.maker.get(data[0]) if data else None
        elif not (call.op in PRODUCTS and _is_over_vocabulary(graph, call, vocabularies)):
            continue
        if earlier and earlier.op in PRODUCTS and graph.weights_of(earlier):
            heads[earlier] = None
    return list(heads)


def _is_over_vocabulary(graph: CallGraph, call: LinkedCall, shapes: set[tuple[int, ...]]) -> bool:
    """Its weight is like an embedding's. Gathered weights share a storage, and have no shape."""
    words, width = _size_of_layer(graph, call)
    weights = set(map(graph.shape, graph.weights_of(call))) & shapes
    return words > _WIDER_THAN_AN_MLP * width > 0 and bool(weights & {(words, width), ()})


def _size_of_layer(graph: CallGraph, call: LinkedCall) -> tuple[int, int]:
    """The widths of its result and its input, or 0."""
    result = graph.shape(graph.result_of(call)) if call.made else ()
    hidden = next(map(graph.shape, graph.data_of(call)), ())
    return result[-1] if result else 0, hidden[-1] if hidden else 0


def _followed(graph: CallGraph, head: LinkedCall) -> _Logits | None:
    results = graph.outputs_of(head)
    if not results or len(graph.shape(results[-1])) < 2:
        return None
    logits = _Logits(head, max(graph.weights_of(head), key=graph.size), results[-1:], [])
    least = _MIN_COPY * graph.size(results[-1])
    for number in logits.storages:
        for call in graph.readers.get(number, ()):
            if call not in logits.calls:
                logits.calls.append(call)
                copies = call.made if call.op in (*_SLICED, "softmax") else ()
                logits.storages.extend(n for n in copies if graph.size(n) >= least)
    return logits if graph.count(results[-1]) and _tokens(graph, logits) >= _MIN_TOKENS else None


def _tokens(graph: CallGraph, logits: _Logits) -> int:
    return graph.count(logits.storages[0]) // graph.shape(logits.storages[0])[-1]


def _path(evidence: Evidence, logits: _Logits) -> str | None:
    """Of the layer, or of the weight if the model multiplies by it itself."""
    module = logits.head.module
    if module and evidence.module_types().get(module, "").endswith("Linear"):
        return module
    return evidence.graph.storages[logits.weight]["parameter"] or module


def _slice(graph: CallGraph, edit: Edit, logits: _Logits, share: float) -> None:
    """As `chunk_loss` does: the same tensors, but for one slice at a time."""
    backward = backward_of([logits.head, *logits.calls])
    _, width = _size_of_layer(graph, logits.head)
    words = graph.shape(logits.storages[0])[-1]
    weights = graph.count(logits.weight) if graph.shape(logits.weight) else words * width
    least, count = _MIN_COPY * graph.size(logits.storages[0]), graph.count(logits.storages[0])
    gone = [*logits.storages, *(n for n in logits.head.made if graph.has_elements(n, count))]
    for number in graph.born_in(backward):
        is_like_weight = weights != count and graph.has_elements(number, weights)
        if graph.storages[number]["category"] == "gradient":  # it is added up over the slices
            edit.add(backward.start, graph.born[number], graph.size(number))
            _add_in_place(graph, edit, number)
        elif graph.size(number) >= least and not is_like_weight:
            gone += [number] * (graph.freed[number] <= backward.stop)
    edit.remove(gone)
    lives = [LiveRange(graph.born[n], graph.freed[n], graph.size(n)) for n in dict.fromkeys(gone)]
    forward = range(logits.head.start, max(c.stop for c in (logits.head, *logits.calls)) + 1)
    edit.add(forward.start, forward.start + 1, round(share * levels_of(lives, forward).max()))
    if backward:  # each slice goes forward again, and its logits stay
        again = levels_of(lives[1:], backward).max() + lives[0].nbytes
        edit.add(backward.start, backward.start + 1, round(share * again))
    for hidden in graph.data_of(logits.head)[:1]:
        edit.keep_until(hidden, backward.stop)


def _add_in_place(graph: CallGraph, edit: Edit, gradient: int) -> None:
    """A tied weight's two gradients are no longer summed into a third tensor."""
    end, name = graph.freed[gradient], graph.storages[gradient]["parameter"]
    if end < graph.trace.end:
        for total in graph.born_in(range(max(end - 2, graph.born[gradient] + 1), end))[-1:]:
            is_sum = graph.storages[total]["category"] == "gradient"
            if is_sum and graph.storages[total]["parameter"] == name:
                edit.remove([total])
                edit.keep_until(gradient, graph.freed[total])
