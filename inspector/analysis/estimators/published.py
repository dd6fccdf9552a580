"""Published formulas, for one device. docs/estimators.md gives their sources in full."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

from inspector.analysis.estimators.architecture import (
    ATTENTION,
    MLP,
    NORMS,
    OUTSIDE,
    architecture_of,
)
from inspector.analysis.estimators.estimate import (
    Estimate,
    MeasuredStep,
    estimate_by,
    measured_by_node,
    totals_by,
)
from inspector.results.errors import InspectorError
from inspector.results.graph import COMPILED_OPS
from inspector.results.names import pattern
from inspector.results.profile import graph_of
from inspector.results.sizes import element_bytes


class Dimensions(NamedTuple):
    layers: int
    batch: int
    seq: int
    hidden: int
    heads: int
    intermediate: int
    vocab: int
    element_bytes: int
    fused_attention: bool

    @property
    def sb(self) -> int:
        return self.seq * self.batch

    @property
    def sbh(self) -> int:
        return self.sb * self.hidden

    @property
    def scores(self) -> int:
        return self.heads * self.seq * self.sb


Terms = dict[str, float]  # bytes by part: of one block, and `OUTSIDE` once


def korthikanti(x: Dimensions) -> Terms:
    return {ATTENTION: 11 * x.sbh + 5 * x.scores, MLP: 19 * x.sbh, NORMS: 4 * x.sbh}


def cookbook(x: Dimensions) -> Terms:
    """Korthikanti's terms, with values of any width and masks of one byte."""
    e = x.element_bytes
    attention = (5 * e + 1) * x.sbh + (2 * e + 1) * x.scores
    return {ATTENTION: attention, MLP: (9 * e + 1) * x.sbh, NORMS: 2 * e * x.sbh}


def megatron(x: Dimensions) -> Terms:
    outside = 8 * x.sb + x.sbh + 2 * x.sb * (x.vocab + x.hidden)
    terms = {ATTENTION: 11 * x.sbh, MLP: 19 * x.sbh, NORMS: 4 * x.sbh, OUTSIDE: outside}
    return {part: 1.05 * size for part, size in terms.items()}


def megatron_selective(x: Dimensions) -> Terms:
    outside = 8 * x.sb + x.sbh + 4 * x.sb * (x.vocab + x.hidden)
    mlp = 3 * x.sbh + 4 * x.sb * x.intermediate
    return {ATTENTION: 11 * x.sbh, MLP: mlp, NORMS: 4 * x.sbh, OUTSIDE: outside}


def llm_analysis(x: Dimensions) -> Terms:
    e = x.element_bytes
    core = 2 * x.sbh + 4 * x.heads * x.sb if x.fused_attention else 2 * x.scores
    mlp = e * x.sb * (x.hidden + 2 * x.intermediate)
    return {ATTENTION: (5 * e + 1) * x.sbh + e * core, MLP: mlp, NORMS: 8 * x.sbh}


def by_blocks(formula: Callable[[Dimensions], Terms], step: MeasuredStep) -> Estimate:
    document = step.need_document()
    dimensions, labels = architecture_of(document)
    if differing := [name for name in Dimensions._fields if name not in dimensions]:
        raise InspectorError(
            f"The blocks of this model differ in {differing[0]}, and the formula is for equal "
            "ones. Use the estimator 'operators', or one of your own."
        )
    shape = Dimensions._make(dimensions[name] for name in Dimensions._fields)
    estimates = {
        part: round(size * (1 if part == OUTSIDE else shape.layers))
        for part, size in formula(shape).items()
    }
    measured = totals_by(labels, measured_by_node(document))
    return estimate_by("part", estimates, measured, is_of_whole_step=OUTSIDE in estimates)


def torchinfo(step: MeasuredStep) -> Estimate:
    """Twice the output of each module that has parameters and no children."""
    document = step.need_document()
    graph = graph_of(document)
    if any(call["op"] in ("checkpoint", "script", *COMPILED_OPS) for call in graph["calls"]):
        raise InspectorError(
            "The outputs of modules inside checkpointed or compiled code are not in a profile. "
            "Use the estimator 'operators', or one of your own."
        )
    parents = {row["module"].rpartition(".")[0] for row in document["modules"] if row["module"]}
    estimates: collections.Counter[str] = collections.Counter()
    for call in (call for call in graph["module_calls"] if call["module"] not in parents):
        nodes = graph["nodes"][call["start"] : call["stop"]]
        used = (number for node in nodes for numbers, _ in node["operands"] for number in numbers)
        if any(graph["storages"][number]["kind"] == "parameter" for number in used):
            output = graph["calls"][nodes[-1]["call"]]["outputs"][0]
            size = math.prod(output["shape"]) * element_bytes(output["dtype"])
            estimates[pattern(call["module"])] += 2 * size
    modules = [pattern(row["module"]) for row in document["nodes"]]
    measured = totals_by(modules, measured_by_node(document))
    with_zeros = {name: estimates[name] for name in estimates | measured}
    return estimate_by("module", with_zeros, measured, is_of_whole_step=True)
