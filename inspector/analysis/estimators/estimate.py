"""What every estimator gives, and the measurement to set beside it."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError
from inspector.results.schema import ProfileDocument


class MeasuredStep(NamedTuple):
    values: Mapping[str, Any]  # a sweep's point, and what the user set
    held_bytes: int
    document: ProfileDocument | None  # a sweep's profiles may not be at hand
    used: set[str]  # where a user's function notes the values that it took

    def need_document(self) -> ProfileDocument:
        if self.document is None:
            raise InspectorError(
                "The profile of this point is missing. Keep the sweep's .profiles folder beside "
                "its CSV file."
            )
        return self.document


class Part(NamedTuple):
    by: str  # "op", "module" or "part"; the parts of each kind add up to the whole
    name: str
    estimate_bytes: int | None  # None where the estimator says nothing
    measured_bytes: int

    @property
    def error_bytes(self) -> int | None:
        return None if self.estimate_bytes is None else self.estimate_bytes - self.measured_bytes


@dataclass
class Estimate:
    estimate_bytes: int
    measured_bytes: int  # of what the estimator speaks of
    parts: list[Part] = field(default_factory=list)
    # A gap in an estimator of the whole step counts against it. The rest of a model does not
    # count against a formula for its blocks.
    is_of_whole_step: bool = True


def estimate_by(
    by: str, estimates: Mapping[str, int], measured: Mapping[str, int], is_of_whole_step: bool
) -> Estimate:
    """An estimate from each part's two sizes. A part that has no estimate is uncovered."""
    parts = [Part(by, n, estimates.get(n), measured.get(n, 0)) for n in {**estimates, **measured}]
    covered = sum(measured.get(name, 0) for name in estimates)
    return Estimate(sum(estimates.values()), covered, parts, is_of_whole_step)


def measured_by_node(
    document: ProfileDocument, first: Collection[int] = ()
) -> collections.Counter[int]:
    """Saved bytes by the earliest node that keeps them, preferring the nodes in `first`."""
    indices = {row["node"]: index for index, row in enumerate(document["nodes"])}
    measured: collections.Counter[int] = collections.Counter()
    for row in document["saved"]:
        if row["kind"] == "activation" and row["saved_by"]:
            keepers = (indices[name] for name in row["saved_by"])
            measured[min(keepers, key=lambda index: (index not in first, index))] += row["bytes"]
    return measured


def totals_by(labels: list[str], by_node: Mapping[int, int]) -> collections.Counter[str]:
    totals: collections.Counter[str] = collections.Counter()
    for index, size in by_node.items():
        totals[labels[index]] += size
    return totals
