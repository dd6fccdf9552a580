"""Checking, from the graph alone, that an output layer's logits go only into a cross-entropy."""

from __future__ import annotations

import functools
import math

from inspector.remedies import output_layer
from inspector.remedies.output_layer import ELEMENTWISE, IN_PLACE, LOSSES, MOVING
from inspector.results.names import line_text
from inspector.results.schema import CallRecord
from inspector.simulation.chunking import Head
from inspector.simulation.step import Simulation

_MATMULS = ("linear", "matmul")
_CASTS = output_layer.CASTS | output_layer.COPYING
_VIEWS = output_layer.RESHAPING | {"getitem"}


def find_head(step: Simulation) -> Head | str:
    """The output layer with the most logits, or a phrase that says why none can be sliced."""
    losses = [index for index in step.backward_starts if step.calls[index]["op"] in LOSSES]
    losses.sort(key=lambda index: -math.prod(step.calls[index]["operands"][0]["shape"]))
    if not losses:
        return "the step has no cross-entropy outside checkpointed or compiled code"
    maker_of = functools.partial(_maker_of, step)
    index = output_layer.find_output_layer(losses[0], lambda i: step.calls[i]["op"], maker_of)
    if index is None or step.calls[index]["op"] not in _MATMULS:
        return f"its logits do not come from a linear layer, but from {_place(step, index)}"
    types = {row["module"]: row["type"] for row in step.document["modules"]}
    module = step.rows[index]["module"]
    calls = [call for call in step.graph["module_calls"] if call["module"] == module]
    if types.get(module) != "Linear" or not module:
        weight = _weight_of(step, index)
        if weight is None:
            return f"{_place(step, index)} is neither an nn.Linear nor a matmul with a weight alone"
        return _followed(step, weight, index, losses[0])
    if len(calls) != 1:
        return f"{module} is called more than once"
    if calls[0]["obstacle"]:
        return f"{module} {calls[0]['obstacle']}"
    return _followed(step, module, index, losses[0])


def _weight_of(step: Simulation, index: int) -> str | None:
    """The weight's name, if this call alone is `F.linear(x, weight)` or `x @ weight.T`."""
    call, operands = step.calls[index], step.nodes[index]["operands"]
    if len(operands) != 2 or call["keywords"] or len(operands[1][0]) != 1:
        return None
    (number,), seen = operands[1][0], call["operands"][1]
    is_cast = number in step.casts
    weight = step.storages[
        min(step.used[step.storages[number]["maker"] or 0]) if is_cast else number
    ]
    order = slice(None, None, 1 if call["op"] == "linear" else -1)
    shape, stride = seen["shape"][order], (seen["stride"] or ())[order]
    if (
        weight["kind"] != "parameter"
        or len(shape) != 2
        or (shape, stride) != (weight["shape"], (shape[1], 1))
    ):
        return None
    # Not a detached or a renamed one, which `chunk_loss` would not know.
    views = (step.calls[i]["op"] for i in range(index) if step.used[i] == {number})
    users = [
        i for i, each in enumerate(step.calls) if each["op"] in _MATMULS and number in step.used[i]
    ]
    is_plain = set(views) <= {"T", "t", "mT", "transpose"} and users == [index]
    return weight["name"] if is_plain and seen["requires_grad"] == weight["trained"] else None


def _maker_of(step: Simulation, index: int) -> int | None:
    """The node that made the largest operand of this one."""
    counts = [math.prod(each["shape"]) for each in step.calls[index]["operands"]]
    numbers = step.nodes[index]["operands"][counts.index(max(counts))][0] if counts else ()
    maker = step.storages[numbers[0]]["maker"] if numbers else None
    return maker if maker is not None and maker < index else None


def _place(step: Simulation, index: int | None) -> str:
    if index is None:
        return "outside the step"
    return f"{step.calls[index]['op']} ({line_text(step.rows[index]['source'])})"


def _followed(step: Simulation, module: str, first: int, loss: int) -> Head | str:
    *tokens, classes = step.calls[first]["outputs"][0]["shape"]
    family, nodes = set(step.nodes[first]["outputs"][0][0]), [first]
    for index in range(first + 1, len(step.nodes)):
        if family.isdisjoint(step.used[index]):
            continue
        call, node = step.calls[index], step.nodes[index]
        own = [not family.isdisjoint(numbers) for numbers, _ in node["operands"]]
        is_first = own[0] or call["op"] in ("mul", "add")
        if call["op"] in IN_PLACE:  # another name for the logits would have to see the write
            others = family.difference(node["operands"][0][0])
            has_views = any(step.calls[i]["op"] in _VIEWS | MOVING for i in nodes)
            is_first &= not has_views and all(step.dropped[n] <= step.starts[index] for n in others)
        is_after_write = step.calls[nodes[-1]]["op"] in IN_PLACE
        is_known = (
            _is_loss(call)
            if index == loss
            else _is_sliced(call, own.index(True), classes, is_after_write)
        )
        if sum(own) > 1 or not is_first or not is_known:
            return f"{_place(step, index)} needs the logits whole"
        if index != loss:
            family.update(*(numbers for numbers, _ in node["outputs"]))
        if index <= loss:
            nodes.append(index)
    if not family.isdisjoint(set[int]().union(*step.made[loss + 1 :])):
        return "its logits are used again after the loss"
    return Head(module, tuple(nodes), math.prod(tokens), classes)


def _is_loss(call: CallRecord) -> bool:
    logits, target, *weight = call["operands"]
    is_legacy = any(call["keywords"].get(name) is not None for name in ("size_average", "reduce"))
    has_classes = len(logits["shape"]) > 1 and (len(logits["shape"]) == 2 or _axis(call) == 1)
    is_plain = not is_legacy and not any(each["requires_grad"] for each in weight)
    return is_plain and has_classes and target["dtype"] == "int64"


def _axis(call: CallRecord) -> int:
    """The dimension of the first operand's classes, which are next to each other in memory."""
    operand = call["operands"][0]
    dims = zip(operand["shape"], operand["stride"] or (), strict=False)
    return next((i for i, (size, stride) in enumerate(dims) if size > 1 and stride == 1), -1)


def _is_sliced(call: CallRecord, position: int, classes: int, is_after_write: bool) -> bool:
    op, operand, others = call["op"], call["operands"][position], list(call["operands"])
    del others[position]
    if op == "as_strided" and call["outputs"][0]["shape"][-1:] == operand["shape"][-1:]:
        return is_after_write  # autograd makes a view anew
    if len(call["outputs"]) != 1 or not call["is_torch_function"]:
        return False
    shape, result = operand["shape"], call["outputs"][0]
    is_last = _axis({**call, "operands": [operand]}) == len(shape) - 1
    if op in _CASTS and result | {"requires_grad": True} == operand:  # it returns its input
        return True
    if operand["requires_grad"] != result["requires_grad"] or operand["device"] != result["device"]:
        return False
    if op in (*ELEMENTWISE, *IN_PLACE):
        sizes = [(math.prod(each["shape"]), each["shape"][-1:]) for each in others]
        is_alike = all(n == 1 or (is_last and (n,) == last == shape[-1:]) for n, last in sizes)
        is_same = op in IN_PLACE or result["shape"] == shape  # a write to a view returns its base
        return is_alike and is_same and not any(each["requires_grad"] for each in others)
    if op == "log_softmax":
        dim = call["keywords"].get("dim", call["arguments"][1:2] and call["arguments"][1])
        return type(dim) is int and dim % len(shape) == _axis(call)
    if op == "getitem":  # a padded vocabulary may be cut
        return is_last and len(result["shape"]) > 1 and result["shape"][-1] > 0.9 * classes
    if op in _VIEWS:
        return is_last and result["shape"][-1:] == shape[-1:]
    return op in MOVING or (op in _CASTS and is_last)
