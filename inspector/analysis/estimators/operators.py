"""Adding the operators' formulas up over a graph."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any

from inspector.analysis.estimators.estimate import (
    Estimate,
    MeasuredStep,
    Part,
    measured_by_node,
    totals_by,
)
from inspector.analysis.estimators.formulas import FORMULAS, NotCoveredError, Op
from inspector.analysis.estimators.symbols import Symbol
from inspector.results.graph import TensorLayout
from inspector.results.names import pattern
from inspector.results.profile import graph_of
from inspector.results.schema import GraphRecord, NodeRecord, TensorRecord, ValueRecord
from inspector.results.sizes import element_bytes


def by_operators(step: MeasuredStep) -> Estimate:
    document = step.need_document()
    estimated = kept_by_node(graph_of(document), str(document["environment"]["device"]))
    measured = measured_by_node(document, first=estimated)
    covered = {index: measured[index] for index in estimated}
    uncovered = {index: size for index, size in measured.items() if index not in estimated}
    parts = []
    for by, labels in {
        "op": [row["op"] for row in document["nodes"]],
        "module": [pattern(row["module"]) for row in document["nodes"]],
    }.items():
        estimates, truths = totals_by(labels, estimated), totals_by(labels, covered)
        parts += [Part(by, name, estimates[name], truths[name]) for name in estimates]
        parts += [Part(by, name, None, size) for name, size in totals_by(labels, uncovered).items()]
    return Estimate(sum(estimated.values()), sum(covered.values()), parts)


def kept_by_node(graph: GraphRecord, device: str) -> dict[int, int]:
    """For each node that has a formula, the bytes that it is the first to keep."""
    sizes = _activation_sizes(graph)
    counted: set[Hashable] = set()
    estimated = {}
    for index in _leading_to_loss(graph):
        kept = _kept(graph, graph["nodes"][index], sizes)
        if kept is not None:
            new = {s.storage: s for s in kept if s.device == device and s.storage not in counted}
            estimated[index] = sum(symbol.storage_bytes for symbol in new.values())
            counted.update(new)
    return estimated


def _leading_to_loss(graph: GraphRecord) -> list[int]:
    """The nodes that lead to the loss. Any other's history is dropped with its result."""
    wanted, found = {graph["loss"][1]}, []
    for index, node in reversed(list(enumerate(graph["nodes"]))):
        if any(slot is not None and slot in wanted for _, slot in node["outputs"]):
            wanted.update(slot for _, slot in node["operands"])
            found.append(index)
    return found[::-1]


def _activation_sizes(graph: GraphRecord) -> dict[int, int]:
    """Each storage's size from its tensors' shapes, as a formula may read no measurement."""
    sizes: dict[int, int] = {}
    for node in graph["nodes"]:
        call = graph["calls"][node["call"]]
        tensors, values = call["operands"] + call["outputs"], node["operands"] + node["outputs"]
        for tensor, (numbers, _) in zip(tensors, values, strict=True):
            if tensor["stride"] is not None and numbers:
                span = TensorLayout(tensor["shape"], tensor["stride"], "", "").span
                size = span * element_bytes(tensor["dtype"])
                sizes[numbers[0]] = max(size, sizes.get(numbers[0], 0))
    return {n: size for n, size in sizes.items() if graph["storages"][n]["kind"] == "activation"}


def _kept(graph: GraphRecord, node: NodeRecord, sizes: dict[int, int]) -> list[Symbol] | None:
    call = graph["calls"][node["call"]]
    formula = FORMULAS.get(call["op"].removesuffix("_"))
    is_dense = all(t["stride"] is not None for t in (*call["operands"], *call["outputs"]))
    if not (formula and is_dense and call["is_torch_function"]):
        return None

    def symbol(tensor: TensorRecord, value: ValueRecord) -> Symbol:
        fields = tensor["dtype"], tensor["device"], tensor["requires_grad"]
        size = sum(sizes.get(number, 0) for number in value[0])
        return Symbol(tensor["shape"], tensor["stride"] or (), *fields, value[0], size)

    operands = list(map(symbol, call["operands"], node["operands"]))

    def bound(value: Any) -> Any:
        if isinstance(value, list):
            return [bound(item) for item in value]
        return operands[value["tensor"]] if isinstance(value, dict) and "tensor" in value else value

    result = symbol(call["outputs"][0], node["outputs"][0])
    attention = call["attention_backends"] or [], call.get("attention_kernel")
    op = Op(result, bool(call["written"]), call["autocast"], *attention)
    args, kwargs = bound(call["arguments"]), {k: bound(v) for k, v in call["keywords"].items()}
    try:
        inspect.signature(formula).bind(op, *args, **kwargs)
    except TypeError:
        return None
    try:
        return list(filter(None, formula(op, *args, **kwargs)))
    except NotCoveredError:
        return None
