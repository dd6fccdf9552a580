"""Choosing what to recompute, so that a step fits a budget with the least extra time."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from inspector.analysis.planning.planner import Planner
from inspector.loading import ProfileOrPath, load_profile
from inspector.results.budget import allowed_remedies, coverage_of, parse_budget
from inspector.results.plan import Plan
from inspector.results.profile import Profile
from inspector.results.result import document_of
from inspector.runtime.host_memory import collector_paused

# People try one budget after another, and the options and the minimum do not depend on it.
_PLANNERS: weakref.WeakKeyDictionary[Profile, Planner] = weakref.WeakKeyDictionary()


@collector_paused()  # a profile that is read here is gone before any collection walks it
def plan(
    profile: ProfileOrPath,
    budget: float | str,
    *,
    total: bool = False,
    optimizer: str | None = None,
    allow: Iterable[str] = (),
    uniform: bool = False,
    accumulate: int = 1,
    ranks: int = 1,
) -> Plan:
    """Choose the modules to checkpoint, and which of their matmuls to keep all the same.

    Args:
        profile: One with times, or the path of one.
        budget: For the step's `peak_bytes`: bytes, a size such as "8GiB", or a percentage of
            what the step needs without a plan, such as "50%".
        total: Count weights and inputs against the budget too.
        optimizer: Also count the state and scratch space of this optimizer, such as "adamw",
            "adamw-8bit" or "sgd-momentum". This implies `total`.
        allow: "chunk" lets it compute the output layer and the loss in slices of tokens, and
            "offload" lets it keep checkpoints' inputs in host memory.
        uniform: Treat all blocks of a kind alike, so that `code` has at most 12 lines.
        accumulate: The micro-batches in a step. With more than one, count their gradients too.
        ranks: With more than one, count DDP's buckets too. Both imply `total`.

    Raises:
        BudgetError: No plan fits. It has `minimum_bytes`.
        InspectorError: The profile has no times, or parts that were not measured.
    """
    limit, coverage = parse_budget(budget), coverage_of(total, optimizer, accumulate, ranks)
    allowed, profile = allowed_remedies(allow, uniform), load_profile(profile)
    if profile not in _PLANNERS:
        _PLANNERS[profile] = Planner(document_of(profile))
    return Plan(_PLANNERS[profile].plan(limit, coverage, allowed))
