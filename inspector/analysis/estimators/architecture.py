"""A transformer's dimensions, and the parts of its blocks, as its graph shows them."""

from __future__ import annotations

import math
from typing import NamedTuple

from inspector.results.errors import InspectorError
from inspector.results.profile import graph_of
from inspector.results.schema import ProfileDocument
from inspector.results.sizes import element_bytes

ATTENTION, MLP, NORMS, OUTSIDE = "attention", "mlp", "norms", "outside the blocks"

_PACKED, _FUSED = "multi_head_attention_forward", "scaled_dot_product_attention"
_PROJECTIONS = ("linear", "addmm", "matmul", "mm")


class Architecture(NamedTuple):
    dimensions: dict[str, int]  # those on which all blocks agree
    parts: list[str]  # by node


def architecture_of(document: ProfileDocument) -> Architecture:
    """Find a transformer's blocks: the innermost module calls with attention, then an MLP."""
    return _BlockFinder(document).read()


class _BlockFinder:
    def __init__(self, document: ProfileDocument) -> None:
        self._graph = graph = graph_of(document)
        self._calls = [graph["calls"][node["call"]] for node in graph["nodes"]]
        self._ops = [call["op"] for call in self._calls]
        types = {row["module"]: row["type"] for row in document["modules"]}
        self._is_norm = [
            row["op"] in ("layer_norm", "rms_norm") or "Norm" in types.get(row["module"], "")
            for row in document["nodes"]
        ]

    def read(self) -> Architecture:
        parts, blocks = [OUTSIDE] * len(self._calls), []
        spans = sorted(self._graph["module_calls"], key=lambda call: call["stop"] - call["start"])
        for core in filter(self._is_attention, range(len(parts))):
            for span in (call for call in spans if call["start"] <= core < call["stop"]):
                # The projection out of attention, then the MLP's.
                projections = list(filter(self._is_projection, range(core, span["stop"])))
                if len(projections) >= 3:
                    nodes = range(span["start"], span["stop"])
                    if sum(map(self._is_attention, nodes)) > 1:
                        raise _no_blocks("a block has more than one attention")
                    for index in nodes:
                        part = ATTENTION if index < projections[1] else MLP
                        parts[index] = NORMS if self._is_norm[index] else part
                    blocks.append(self._dimensions(core, projections[0], projections[-1]))
                    break
        if not blocks:
            hidden = "checkpoint" in self._ops
            raise _no_blocks(
                "they are checkpointed" if hidden else "no attention has an MLP after it"
            )
        shared = {name: n for name, n in blocks[0].items() if all(b[name] == n for b in blocks)}
        return Architecture({"layers": len(blocks), **shared, "vocab": self._vocabulary()}, parts)

    def _is_attention(self, index: int) -> bool:
        if self._ops[index] != "softmax":
            return self._ops[index] in (_PACKED, _FUSED)
        shape = self._calls[index]["outputs"][0]["shape"]
        return len(shape) > 2 and shape[-1] == shape[-2]

    def _is_projection(self, index: int) -> bool:
        operands = self._calls[index]["operands"]
        has_matrix = self._ops[index] in _PROJECTIONS and len(operands[1]["shape"]) == 2
        return has_matrix or self._ops[index] == _PACKED

    def _dimensions(self, core: int, out: int, last: int) -> dict[str, int]:
        call, projected = self._calls[core], self._calls[out]["outputs"][0]
        *rows, hidden = projected["shape"]
        first = call["operands"][0]["shape"]
        if call["op"] == _PACKED:
            seq, heads, kv_heads = first[0], call["arguments"][4], call["arguments"][4]
        else:
            seq, heads = first[-2], math.prod(first[:-1]) // max(math.prod(rows), 1)
            key = call["operands"][1]["shape"] if len(call["operands"]) > 1 else first
            kv_heads = heads * math.prod(key[:-2]) // max(math.prod(first[:-2]), 1)
        is_fused = call["op"] != "softmax" and not call["keywords"].get("need_weights")
        return {
            "batch": math.prod(rows) // max(seq, 1),
            "seq": seq,
            "hidden": hidden,
            "heads": heads,
            "kv_heads": kv_heads,
            "intermediate": self._calls[last]["operands"][self._ops[last] == "addmm"]["shape"][-1],
            "element_bytes": element_bytes(projected["dtype"]),
            "fused_attention": is_fused,
        }

    def _vocabulary(self) -> int:
        """The classes of the loss, or 0 for a model that has no head."""
        losses = [call for call in self._calls if call["op"] == "cross_entropy"]
        return max((call["operands"][0]["shape"][:2][-1] for call in losses), default=0)


def _no_blocks(cause: str) -> InspectorError:
    return InspectorError(
        f"No transformer blocks can be told apart in this model: {cause}. Use the estimator "
        "'operators', or one of your own."
    )
