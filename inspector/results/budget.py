"""What a memory budget has to cover: the step alone, or a whole device."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError, listed, suggestion
from inspector.results.sizes import Limit, parse_limit, parse_size

# Copies of the trained weights that each keeps as state.
_STATE_COPIES = {"adamw": 2, "adam": 2, "sgd": 0, "sgd-momentum": 1}
_STEP_COUNTER_BYTES = 4
_SCALAR_BYTES = 16  # a Python number in an update becomes a tensor, which is then converted
_DDP_BYTES = 512  # an allowance for scalars beside its buckets


class Overheads(NamedTuple):
    """What a budget must cover besides the step."""

    lasting: int = 0  # weights, inputs and the optimizer's state
    update: int = 0  # gradients and the optimizer's scratch space, once backward has ended
    margin: int = 0  # for blocks that CUDA's allocator does not split

    def needed(self, peak: int) -> int:
        return self.lasting + max(peak, self.update) + self.margin


class BudgetCoverage(NamedTuple):
    total: bool
    optimizer: str | None
    accumulate: int = 1
    ranks: int = 1

    def _standing(self, trained: int) -> int:
        """Copies of the gradients: `.grad` from an earlier micro-batch, and DDP's buckets."""
        return trained * (self.accumulate > 1) + (trained + _DDP_BYTES) * (self.ranks > 1)

    def on_cpu(self, resident: int, weights: list[int], left: int) -> Overheads:
        """For torch's optimizers with their default options. `left` outlasts backward."""
        resident += self._standing(sum(weights))
        if self.optimizer is None:
            return Overheads(resident * self.total)
        state, scratch = _STATE_COPIES[self.optimizer] * sum(weights), 0
        if self.optimizer.startswith("adam"):
            # One weight at a time: the root, its quotient, and the last weight's quotient.
            pairs = itertools.pairwise([0, *weights])
            scratch = max((last + 2 * size + _SCALAR_BYTES for last, size in pairs), default=0)
            state += _STEP_COUNTER_BYTES * len(weights)
        return Overheads(resident + state, left + scratch)

    def on_cuda(self, resident: int, trained: int, left: int) -> tuple[int, int]:
        """`lasting` and `update`, from what is there before the step and what outlasts backward."""
        resident += self._standing(trained)
        if self.optimizer is None:
            return resident * self.total, 0
        # Adam takes the roots of all second moments at once.
        scratch = trained if self.optimizer.startswith("adam") else 0
        return resident + _STATE_COPIES[self.optimizer] * trained, left + scratch

    def covers(self, on_cuda: bool) -> str:
        blocks = ", in the allocator's whole blocks" * on_cuda
        if not self.total:
            return f"the step's peak{blocks}. It leaves out weights, inputs and the optimizer"
        parts = ["the step", "weights", "inputs", "cuBLAS's workspaces" * on_cuda]
        parts += [
            "accumulated gradients" * (self.accumulate > 1),
            "DDP's buckets" * (self.ranks > 1),
        ]
        parts.append(self.optimizer or "")
        optimizer = "" if self.optimizer else "the optimizer, "
        return (
            f"{listed(filter(None, parts), 'and')}{blocks}. It leaves out {optimizer}the CUDA "
            "context and the allocator's reserve"
        )


def coverage_of(total: bool, optimizer: Any, accumulate: int = 1, ranks: int = 1) -> BudgetCoverage:
    """Naming an optimizer implies `total`, and so do several micro-batches or ranks."""
    for name, count in ("accumulate", accumulate), ("ranks", ranks):
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
            raise InspectorError(f"{name} cannot be {count!r}. Give a whole number, 1 or more.")
    counts = int(accumulate), int(ranks)
    if optimizer is None or str(optimizer).lower() == "none":
        return BudgetCoverage(bool(total) or max(counts) > 1, None, *counts)
    if not isinstance(optimizer, str) or optimizer.lower() not in _STATE_COPIES:
        given = optimizer if isinstance(optimizer, str) else type(optimizer).__name__
        raise InspectorError(
            f"The memory of the optimizer {given!r} is not known."
            f"{suggestion(given.lower(), _STATE_COPIES)} Name one of {', '.join(_STATE_COPIES)}; "
            "or measure yours with track, and take it off the budget."
        )
    return BudgetCoverage(True, optimizer.lower(), *counts)


class AllowedRemedies(NamedTuple):
    """What a plan may use besides checkpoints, and whether it must treat all blocks alike."""

    offload: bool = False
    chunk: bool = False
    uniform: bool = False


def allowed_remedies(allow: Any, uniform: bool) -> AllowedRemedies:
    """`allow` has names, or is one text with commas."""
    known = ("offload", "chunk")
    given = allow.split(",") if isinstance(allow, str) else allow or ()
    names = [
        str(name).strip().lower() for name in (given if isinstance(given, Iterable) else [given])
    ]
    for name in filter(None, names):
        if name not in known:
            raise InspectorError(
                f"A plan cannot be allowed to {name!r}.{suggestion(name, known)} Name offload, "
                "chunk or both."
            )
    return AllowedRemedies("offload" in names, "chunk" in names, bool(uniform))


def all_coverages() -> list[BudgetCoverage]:
    return [
        BudgetCoverage(False, None),
        *(BudgetCoverage(True, name) for name in (None, *_STATE_COPIES)),
    ]


def parse_budget(budget: Any) -> Limit:
    """A percentage is of what the step needs without a plan."""
    return parse_limit(_as_text(budget), "the budget")


def budget_bytes(budget: Any) -> int:
    """For a budget that no one step's peak stands behind."""
    if "%" in (text := _as_text(budget)):
        raise InspectorError(
            f"The budget cannot be {text}: the size is what is looked for, so there is no peak to "
            "take a percentage of. Give a size such as 8GiB."
        )
    return parse_size(text)


def _as_text(budget: Any) -> str:
    if isinstance(budget, str):
        return budget
    if isinstance(budget, bool) or not hasattr(budget, "__float__") or not 0 <= budget < 2**63:
        raise InspectorError(
            f"The budget cannot be {budget!r}. Give bytes, or a size such as '8GiB'."
        )
    return str(int(budget) if isinstance(budget, numbers.Integral) else float(budget))
