"""Which modules would do the same again in backward, as far as the graph shows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from inspector.results.graph import COMPILED_OPS
from inspector.results.schema import CallRecord, ModuleCallRecord
from inspector.simulation.step import Simulation

_LARGEST_COPIED_BUFFER = 2**16  # elements, as in `recompute.small_buffers`
_OWN_BACKWARD = (*COMPILED_OPS, "script", "cond", "while_loop", "scan", "map")


class Eligibility:
    def __init__(self, step: Simulation) -> None:
        self._step = step
        self.last_write: dict[int, int] = {}  # by storage: a node
        for index, (node, call) in enumerate(zip(step.nodes, step.calls, strict=True)):
            for operand in call["written"]:
                self.last_write.update(dict.fromkeys(node["operands"][operand][0], index))
        differentiating = (i for i, call in enumerate(step.calls) if call["op"] == "autograd_grad")
        self._last_grad = max(differentiating, default=-1)
        # A node is inside many modules, so what depends on it alone is worked out once.
        of_calls = list(map(_obstacle_of, step.graph["calls"]))
        self._of_nodes = [of_calls[node["call"]] for node in step.nodes]
        self._on_contexts = list(map(self._on_context, range(len(step.nodes))))

    def obstacle(self, call: ModuleCallRecord) -> str | None:
        """Why a call cannot be checkpointed, as a phrase that follows the module's name."""
        return call["obstacle"] or next(self._obstacles(call), None)

    def _obstacles(self, call: ModuleCallRecord) -> Iterator[str]:
        step, nodes = self._step, range(call["start"], call["stop"])
        if call["start"] <= self._last_grad:
            yield "runs before a call of autograd.grad"
        if not call["inputs"]:
            yield "takes no tensor, from which checkpoint would learn its device"
        inside, inputs = slice(nodes.start, nodes.stop), set(call["inputs"])
        yield from filter(None, self._of_nodes[inside])
        made, used = set[int]().union(*step.made[inside]), inputs.union(*step.used[inside])
        for number in used - made:
            is_input = number in inputs
            if self.last_write.get(number, -1) >= call["start"]:
                if is_input:
                    yield "has an input that is changed in place"
                elif not self._is_copied(number, call["module"]):
                    yield "uses a tensor that changes in place, other than its small buffers"
            if number in step.born and not is_input and number not in step.casts:
                yield "uses an activation that is not among its arguments"
        for number in made.difference(call["outputs"], *self._on_contexts[inside]):
            # In torch 2.11 a checkpoint leaves an empty tensor in the graph.
            is_harmless = number in step.casts or not step.sizes[number]
            if step.dropped[number] > step.starts[call["stop"]] and not is_harmless:
                yield "leaves a tensor behind that it does not return"

    def _on_context(self, index: int) -> set[int]:
        """What a Function keeps on its `ctx`, except its outputs, which make a cycle."""
        node = self._step.nodes[index]
        kept = {number for number, _, is_droppable in self._step.keeps[index] if not is_droppable}
        return kept.difference(*(numbers for numbers, _ in node["outputs"]))

    def _is_copied(self, number: int, module: str) -> bool:
        storage = self._step.storages[number]
        prefix = f"{module}." if module else ""
        is_own = storage["kind"] == "buffer" and (storage["name"] or "").startswith(prefix)
        return is_own and math.prod(storage["shape"] or ()) <= _LARGEST_COPIED_BUFFER


def _obstacle_of(record: CallRecord) -> str | None:
    if record["op"] in _OWN_BACKWARD:
        return "contains compiled code"
    if _has_generator([record["arguments"], *record["keywords"].values()]):
        return "draws from a generator of its own"
    return None


def _has_generator(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_generator, value))
    return value == {"object": "Generator"}
