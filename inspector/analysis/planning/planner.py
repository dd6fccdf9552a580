"""From a profile and a budget to a plan, or to the reason why there is none."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator

import numpy

from inspector.analysis.planning.head import find_head
from inspector.analysis.planning.options import Choice, Option
from inspector.analysis.planning.solver import Solver
from inspector.analysis.planning.uniform import UniformSolver
from inspector.analysis.planning.variant import Search, Variant, slice_tokens
from inspector.emulation.catalogue import link_of
from inspector.results import schema
from inspector.results.budget import AllowedRemedies, BudgetCoverage
from inspector.results.errors import BudgetError, InspectorError
from inspector.results.names import line_text, pattern
from inspector.results.notices import Notice, add_notices, notice
from inspector.results.random_paths import random_path_notices
from inspector.results.sizes import Limit, format_enough, format_size
from inspector.runtime.host_memory import collector_paused
from inspector.simulation.chunking import Head

_CHECKPOINTS_ONLY = AllowedRemedies()


class Planner:
    @collector_paused()  # it would walk the whole profile again and again
    def __init__(self, document: schema.ProfileDocument) -> None:
        self._document, self._link = document, link_of(document["environment"].get("gpu_name"))
        self._variant = functools.cache(functools.partial(Variant, document, link=self._link))
        self._step = self._variant(None, False).step
        if document["unmeasured"]:
            raise InspectorError(
                "No plan can be shown to fit, because a part of the step was not measured: "
                f"{document['unmeasured'][0]} Replace that call, and measure again."
            )
        if any(row["time_fwd_ms"] is None for row in document["nodes"]):
            raise InspectorError(
                "This profile has no times, which a plan is chosen by. Measure again with "
                "timing=True, or without --no-timing."
            )

    @functools.cached_property
    def _head(self) -> Head | str:
        head = find_head(self._step)
        if isinstance(head, Head) and head.tokens <= slice_tokens(head):
            return f"it has only {head.tokens} tokens"
        return head

    @functools.cached_property
    def _offloading_obstacle(self) -> str | None:
        calls = self._step.graph["module_calls"]
        if not self._step.blocks:
            return "the step does not run on a GPU"
        if calls and not any("arguments" in call for call in calls):
            return "the profile is from an earlier release, so measure again"
        return None

    def _solvers(
        self, scope: BudgetCoverage, means: AllowedRemedies, goes_further: bool
    ) -> Iterator[tuple[Variant, Solver | UniformSolver]]:
        offload = means.offload and not self._offloading_obstacle
        heads = [self._head] if means.chunk and isinstance(self._head, Head) else []
        for head in (None, *heads):
            variant = self._variant(head, scope.accumulate > 1)
            if solver := variant.solver(Search(offload, means.uniform, goes_further)):
                yield variant, solver

    @collector_paused()
    def plan(
        self, allowed: Limit, scope: BudgetCoverage, means: AllowedRemedies = _CHECKPOINTS_ONLY
    ) -> schema.PlanDocument:
        if (budget := allowed.of(unplanned := self._unplanned(scope))) >= unplanned:
            return self._describe(
                self._variant(None, scope.accumulate > 1), [], budget, scope, means
            )
        # Segments and nesting take longer to solve for, and are harder to read.
        for goes_further in (False, True):
            found = []
            for variant, solver in self._solvers(scope, means, goes_further):
                lasting, update, margin = variant.overheads(scope)
                limit = budget - lasting - margin
                if limit >= update and (chosen := solver.quickest(limit)) is not None:
                    found.append((variant, chosen))
            if found:
                quickest = min(found, key=lambda each: each[0].time_ms(each[1]))
                return self._describe(*quickest, budget, scope, means)
        minimum, covered = self._lowest(scope, means)[0], scope.covers(bool(self._step.blocks))
        raise BudgetError(
            f"No {'uniform ' * means.uniform}plan fits {format_size(budget)}. The least is "
            f"{format_enough(minimum)} ({minimum:,} bytes), for {covered}. "
            + " ".join([self.cause(scope, means), *(each.text for each in self._refusals(means))]),
            minimum,
        )

    @collector_paused()
    def frontier(
        self, scope: BudgetCoverage, count: int, means: AllowedRemedies = _CHECKPOINTS_ONLY
    ) -> list[schema.PlanDocument]:
        """Plans at evenly spaced budgets, each quicker and larger than the one before."""
        ends = self._lowest(scope, means)[0], self._unplanned(scope)
        budgets = sorted({round(budget) for budget in numpy.linspace(*ends, count)})
        plans = [self.plan(Limit(budget), scope, means) for budget in budgets]
        kept: list[schema.PlanDocument] = []
        for plan in sorted(plans, key=lambda plan: (plan["needed_bytes"], plan["extra_time_ms"])):
            if not kept or plan["extra_time_ms"] < kept[-1]["extra_time_ms"]:
                kept.append(plan)
        return kept

    def _unplanned(self, scope: BudgetCoverage) -> int:
        variant = self._variant(None, scope.accumulate > 1)
        return variant.overheads(scope).needed(int(variant.step.levels.max()))

    def _lowest(
        self, scope: BudgetCoverage, means: AllowedRemedies
    ) -> tuple[int, Variant, list[Option]]:
        solvers = (*self._solvers(scope, means, False), *self._solvers(scope, means, True))
        plans = ((v.overheads(scope).needed(s.least_bytes), v, s.lowest) for v, s in solvers)
        return min(plans, key=lambda each: each[0])

    def _refusals(self, means: AllowedRemedies) -> Iterator[Notice]:
        if means.chunk and isinstance(self._head, str):
            yield notice("no_chunk", reason=self._head)
        if means.offload and self._offloading_obstacle:
            yield notice("no_offload", reason=self._offloading_obstacle)

    def _describe(
        self,
        variant: Variant,
        chosen: list[Option],
        budget: int,
        scope: BudgetCoverage,
        means: AllowedRemedies,
    ) -> schema.PlanDocument:
        document, overheads = self._document, variant.overheads(scope)
        types = {row["module"]: row["type"] for row in document["modules"]}
        needed = overheads.needed(int(variant.step.levels_under(chosen).max()))
        counted, requested = (
            [options.of(option.choice) for option in chosen]
            for options in (variant.counted, variant.requested)
        )
        moved = {number for option in chosen for number in option.moved}
        times = (
            (row["time_fwd_ms"] or 0.0) + (row["time_bwd_ms"] or 0.0) for row in self._step.rows
        )
        plan = schema.PlanDocument(
            format="inspector-plan",
            version=2,
            environment=document["environment"],
            budget_bytes=budget,
            total=scope.total,
            optimizer=scope.optimizer,
            accumulate=scope.accumulate,
            ranks=scope.ranks,
            uniform=means.uniform,
            chunk=variant.chunk,
            # Torch's allocator of pinned memory rounds a request up to a power of two.
            host_bytes=sum(1 << (self._step.storages[n]["bytes"] - 1).bit_length() for n in moved),
            peak_bytes=int(variant.requested.step.levels_under(requested).max()),
            needed_bytes=needed,
            unplanned_peak_bytes=document["peak_bytes"],
            unplanned_time_ms=sum(times),
            extra_time_ms=variant.time_ms(chosen),
            notices=document["notices"],
            notice_codes=document.get("notice_codes", []),
            choices=[
                row
                for option in sorted(requested, key=lambda option: option.calls[0].start)
                for row in _rows(variant, option, types)
            ],
            module_types=types,
            weight_shapes={
                storage["name"]: storage["shape"]
                for storage in self._step.storages
                if storage["kind"] == "parameter" and storage["name"] and storage["shape"]
            },
        )
        add_notices(plan, self._notices(plan, means))
        if self._step.blocks:
            peak = int(variant.counted.step.levels_under(counted).max())
            plan["peak_in_blocks_bytes"] = peak + overheads.margin
        return plan

    def _notices(self, plan: schema.PlanDocument, means: AllowedRemedies) -> Iterator[Notice]:
        if plan["chunk"]:
            yield notice("rounded_gradients")
        if plan["host_bytes"]:
            yield notice("link_bandwidth", rate=self._link / 1e9)
        yield from self._refusals(means)
        if random_path_notices(self._document):
            yield notice("recorded_path")
        if self._document["meter"] == "process":
            yield notice("rough_budget")
        if any(call["op"] == "checkpoint" for call in self._step.calls):
            yield notice("own_checkpoints")

    def cause(self, scope: BudgetCoverage, means: AllowedRemedies = _CHECKPOINTS_ONLY) -> str:
        """Why no plan is lower than the lowest."""
        _, variant, lowest = self._lowest(scope, means)
        step, (lasting, update, _) = variant.step, variant.overheads(scope)
        levels = step.levels_under(lowest)
        resident = f"{format_size(lasting)} of it lasts the whole step. " if lasting else ""
        if update >= levels.max():
            return (
                f"{resident}The rest is the gradients and the optimizer's scratch space, which no "
                "checkpoint lowers. Freeze weights, or use an optimizer with less state."
            )
        is_recomputing, tick = divmod(int(levels.argmax()), step.end)
        index, direction = step.schedule[step.position_at(tick)]
        row = self._document["nodes"][index]
        phase = "the recomputation before" if is_recomputing else f"the {direction} of"
        module = f" in {row['module']}" if row["module"] else ""
        return (
            f"{resident}The lowest peak is set by {phase} {row['node']}{module} "
            f"({line_text(row['source'])}). The gradients, and all else that outlasts backward, "
            f"come to {format_size(int(variant.requested.step.levels[-1]))}. "
            f"{self._hint(variant, means, index)}"
        )

    def _hint(self, variant: Variant, means: AllowedRemedies, node: int) -> str:
        options = [*variant.options.simple, *variant.options.further]
        obstacles = variant.options.obstacles
        rows, held = self._document["nodes"], self._document["held_bytes"]
        # A checkpoint around most of the model brings most of the peak back.
        parts = [option for option in options if len(option.calls[0]) < len(rows) / 2]
        reached = {index for option in parts for nodes in option.calls for index in nodes}
        reached.update(i for i, call in enumerate(self._step.calls) if call["op"] == "checkpoint")
        missed = [0 if index in reached else row["mem_held"] for index, row in enumerate(rows)]
        blocked: collections.Counter[str] = collections.Counter()
        for call in self._step.graph["module_calls"]:
            if call["module"] in obstacles:
                blocked[pattern(call["module"])] += sum(missed[call["start"] : call["stop"]])
        remedy = "Raise the budget, or use a smaller batch."
        if not means.chunk and isinstance(self._head, Head) and node in self._head.nodes:
            remedy = f"--allow chunk computes the logits in slices. Or {remedy.lower()}"
        if names := [name for name in obstacles if blocked[pattern(name)] > held / 10]:
            name = max(names, key=lambda name: name.count("."))
            return f"{name} cannot be checkpointed: it {obstacles[name]}. {remedy}"
        if sum(missed) > held / 2:
            return (
                "Little of the model is in blocks that are called as modules, with block(x), and "
                f"only those can be checkpointed. {remedy}"
            )
        return remedy


def _rows(variant: Variant, option: Option, types: dict[str, str]) -> Iterator[schema.ChoiceRow]:
    choice = option.choice
    yield (
        row := schema.ChoiceRow(
            module=choice.module,
            type=types[choice.module],
            keep=choice.keep,
            has_buffers=option.has_buffers,
            freed_bytes=option.freed_bytes(variant.requested.step),
            extra_time_ms=option.time_ms,
            offload=choice.offload,
            layers=choice.layers,
            inside=None,
        )
    )
    for name in choice.inner:
        (own,) = _rows(variant, variant.requested.of(Choice(name)), types)
        yield {**own, "freed_bytes": 0, "extra_time_ms": 0.0, "inside": row["module"]}
