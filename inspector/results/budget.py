"""What a memory budget has to cover: the step alone, or a whole device."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError, listed, suggestion
from inspector.results.optimizers import NONE, OptimizerMemory, find_optimizer
from inspector.results.sizes import Limit, parse_limit, parse_size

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

    def overheads(
        self, resident: int, trained: int, left: int, optimizer: OptimizerMemory
    ) -> Overheads:
        """The overheads of a step, from three of its sums of bytes.

        `resident` is there before it, `trained` is the part of that which gets gradients, and
        `left` outlasts backward.
        """
        if not self.total:
            return Overheads()
        lasting = resident + optimizer.state_copies * trained + optimizer.state_bytes
        if self.accumulate > 1:  # `.grad` from an earlier micro-batch
            lasting += trained
        if self.ranks > 1:  # DDP's buckets
            lasting += trained + _DDP_BYTES
        if self.optimizer is None:
            return Overheads(lasting)
        scratch = optimizer.scratch_copies * trained + optimizer.sparse_copies * left
        return Overheads(lasting, left + scratch + optimizer.scratch_bytes)

    def covers(self, on_cuda: bool) -> str:
        blocks = ", in the allocator's whole blocks" if on_cuda else ""
        if not self.total:
            return f"the step's rise{blocks}. It leaves out weights, inputs and the optimizer"
        optional = {
            "cuBLAS's workspaces": on_cuda,
            "accumulated gradients": self.accumulate > 1,
            "DDP's buckets": self.ranks > 1,
            str(self.optimizer): self.optimizer is not None,
        }
        parts = ["the step", "weights", "inputs", *(part for part in optional if optional[part])]
        optimizer = "" if self.optimizer else "the optimizer, "
        return (
            f"{listed(parts, 'and')}{blocks}. It leaves out {optimizer}the CUDA context and the "
            "allocator's reserve"
        )


def coverage_of(total: bool, optimizer: Any, accumulate: int = 1, ranks: int = 1) -> BudgetCoverage:
    """The coverage that these options ask for. Each of the last three implies `total`."""
    for name, count in ("accumulate", accumulate), ("ranks", ranks):
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
            raise InspectorError(f"{name} cannot be {count!r}. Give a whole number, 1 or more.")
    counts = int(accumulate), int(ranks)
    if not isinstance(optimizer, str | None):
        raise InspectorError(
            f"The optimizer cannot be an object ({type(optimizer).__name__}). Give its name, such "
            "as 'adamw'."
        )
    name = NONE if optimizer is None else find_optimizer(optimizer).name
    if name == NONE:
        return BudgetCoverage(bool(total) or max(counts) > 1, None, *counts)
    return BudgetCoverage(True, name, *counts)


class AllowedRemedies(NamedTuple):
    """What a plan may use besides checkpoints, and whether it must treat all blocks alike."""

    offload: bool = False
    chunk: bool = False
    uniform: bool = False


def allowed_remedies(allow: Any, uniform: bool) -> AllowedRemedies:
    """The remedies in `allow`, which is a list of names or one text with commas."""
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


def parse_budget(budget: Any) -> Limit:
    """A budget as bytes, or as a percentage of what the step needs without a plan."""
    return parse_limit(_as_text(budget), "the budget")


def budget_bytes(budget: Any) -> int:
    """A budget as bytes, where there is no one step to take a percentage of."""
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
