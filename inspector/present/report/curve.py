"""The planner's curve of extra time against memory, or the reason why there is none."""

from __future__ import annotations

from typing import Any, NamedTuple

from inspector.present.report.names import numbered
from inspector.present.screen.plan import FRONTIER_POINTS, choice_cells, frontier_table
from inspector.present.screen.plan_code import plan_code
from inspector.results.budget import BudgetCoverage
from inspector.results.errors import InspectorError
from inspector.results.frames import rows_of
from inspector.results.schema import PlanDocument, ProfileDocument

_MAX_NODES = 5000  # above this the curve's plans take longer than people wait for a page


class Curve(NamedTuple):
    points: list[dict[str, Any]]
    note: str = ""  # why there are no points
    floor: str = ""  # why no plan is lower than the first


def curve_of(document: ProfileDocument | None, is_wanted: bool | None) -> Curve:
    """The curve, or a note on why there is none. That is an error if it was asked for."""
    if document is None and is_wanted:
        raise InspectorError("The planner's curve needs a profile. Give one beside the run.")
    if document is None or is_wanted is False:
        return Curve([])
    if not is_wanted and all(node["time_fwd_ms"] is None for node in document["nodes"]):
        return Curve([], "The planner's curve needs times, and this profile was made without them.")
    if not is_wanted and len(document["nodes"]) > _MAX_NODES:
        return Curve([], f"Over {_MAX_NODES:,} nodes, the planner's curve needs report --frontier.")
    from inspector.analysis.planning.planner import Planner

    try:
        planner, coverage = Planner(document), BudgetCoverage(False, None)
        plans = planner.frontier(coverage, FRONTIER_POINTS)
    except InspectorError as error:
        if is_wanted:
            raise
        return Curve([], f"There is no planner's curve. {error}")
    if len(plans) == 1 and not plans[0]["choices"]:
        return Curve([], f"No checkpoint was found that lowers the peak. {planner.cause(coverage)}")
    rows = zip(rows_of(frontier_table(plans)), plans, strict=True)
    return Curve([row | _plan_data(plan) for row, plan in rows], floor=planner.cause(coverage))


def _plan_data(plan: PlanDocument) -> dict[str, Any]:
    return {
        "unplanned_peak_bytes": plan["unplanned_peak_bytes"],
        "choices": choice_cells(plan["choices"], numbered),
        "code": plan_code(plan),
    }
