"""`inspector plan`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inspector.cli import options
from inspector.cli.output import Printer, fail, printing, progress
from inspector.results.budget import allowed_remedies, coverage_of, parse_budget
from inspector.results.errors import InspectorError
from inspector.results.files import csv_text, write_files
from inspector.results.ownership import check_replaceable
from inspector.results.sizes import format_size

if TYPE_CHECKING:
    from inspector.results.schema import PlanDocument
    from inspector.runtime.workloads.step import Step

_PEAK_TOLERANCE = 0.02


@options.with_target_options
def plan(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PROFILE|TARGET",
            help="A profile's JSON file or folder, or a target to measure first.",
        ),
    ],
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE|N%",
            help="What the step's rise above resident memory has to fit: a size, or a percentage "
            "of the unplanned rise.",
        ),
    ] = None,
    total: options.Total = False,
    optimizer: options.BudgetOptimizer = None,
    accumulate: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Micro-batches in a step: count their gradients."),
    ] = 1,
    ranks: Annotated[int, typer.Option(min=1, metavar="N", help="Ranks: count DDP's buckets.")] = 1,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="offload,chunk", help="Also offload to the host, or slice the loss."),
    ] = None,
    uniform: Annotated[
        bool,
        typer.Option("--uniform", help="Treat all blocks alike, for code of 12 lines at most."),
    ] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Save the plan.")] = None,
    frontier: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Write extra time against memory, and FILE.png."),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run the planned step, and show what it really takes.")
    ] = False,
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="TARGET", help="The model of a PROFILE, for --verify."),
    ] = None,
    *,
    flags: options.TargetOptions,
    meta: options.Meta = False,
    as_json: options.Json = False,
) -> None:
    """Choose what to recompute, so that a step fits a budget."""
    flags.refuse_compile("A plan cannot checkpoint inside compiled code.")
    limit = None if budget is None else parse_budget(budget)
    coverage = coverage_of(total, optimizer, accumulate, ranks)
    allowed = allowed_remedies(",".join(allow or ()), uniform)
    is_file = ":" not in source or source.endswith((".json", ".gz"))
    if limit is None and (frontier is None or verify or out):
        raise InspectorError("Give a --budget, such as --budget 8GiB, or only --frontier FILE.csv.")
    if is_file and verify and target is None:
        raise InspectorError(
            "A profile does not hold the model that --verify has to run. Add --target TARGET, with "
            "the options that it was measured with, or give the target in the profile's place."
        )
    given = (target, flags.keywords, flags.dtype, flags.autocast, flags.device, flags.gpu, meta)
    if is_file and not verify and any(given):
        raise InspectorError(
            "A profile is of one model at one size, so the options of a target do not apply to it. "
            "Leave them out, or give the target in the profile's place."
        )
    if frontier and frontier.suffix.lower() != ".csv":
        raise InspectorError(f"--frontier needs a file that ends in .csv, not {frontier}.")
    profiles = Path(source).resolve(), Path(source, "profile.json").resolve()
    if is_file and out and out.resolve() in profiles:
        raise InspectorError("--out names the profile itself. Choose another file for the plan.")
    check_replaceable([out, frontier])
    if frontier and not frontier.exists():  # a plot is known as ours by the table beside it
        check_replaceable([frontier.with_suffix(".png")])
    flags.start_emulation()
    with printing(as_json) as printer:
        with progress() as report:
            from inspector.analysis.planning.planner import Planner
            from inspector.loading import load_profile
            from inspector.present.screen.plan import FRONTIER_POINTS
            from inspector.results.plan import Plan
            from inspector.results.result import document_of

            step = None
            profile = load_profile(source) if is_file else None
            if verify or not is_file:
                report("Building the model", 0, None)
                from inspector.engines.inspect import inspect_step

                step, where = flags.build(target if is_file and target else source, meta)
                profile = profile or inspect_step(step, where, "auto", True, False, report)
            assert profile
            report("Planning", 0, None)
            planner = Planner(document_of(profile))
            plans = planner.frontier(coverage, FRONTIER_POINTS, allowed) if frontier else []
        if frontier:
            _write_frontier(plans, frontier, printer)
        if limit is not None:
            document = planner.plan(limit, coverage, allowed)
            printer.show_result(Plan(document))
            if out is not None:
                Plan(document).save(printer.anchored(out))
                printer.say(f"Wrote {out}")
            if verify and step:
                _verify(document, step, printer)


def _write_frontier(plans: list[PlanDocument], path: Path, printer: Printer) -> None:
    from inspector.present.report.plots import frontier_png
    from inspector.present.screen.plan import frontier_parts, frontier_table
    from inspector.results.frames import rows_of

    table = frontier_table(plans)
    printer.show(frontier_parts(table), {"frontier": rows_of(table)})
    write_files({printer.anchored(path): csv_text(table.round(3))})
    printer.say(f"Wrote {path}")
    plot = path.with_suffix(".png")
    write_files({printer.anchored(plot): frontier_png(table, plans[0]["module_types"][""])})
    printer.say(f"Wrote {plot}")


def _verify(document: PlanDocument, step: Step, printer: Printer) -> None:
    from inspector.engines.inspect.plan_verification import verify_plan
    from inspector.present.screen.plan import verification_parts
    from inspector.results.plan import Plan

    with progress() as report:
        outcome = verify_plan(Plan(document), step, report)
    printer.show(verification_parts(document, *outcome), {"verification": outcome._asdict()})
    room = document["budget_bytes"] - document["needed_bytes"]
    least = document["peak_bytes"]
    most = document.get("peak_in_blocks_bytes", least)
    if (excess := outcome.peak_bytes - most - room) > 0:
        fail(
            f"the step is {format_size(excess)} over the budget. Check that the model and its "
            "inputs are those of the profile."
        )
    if not least * (1 - _PEAK_TOLERANCE) <= outcome.peak_bytes <= most * (1 + _PEAK_TOLERANCE):
        typer.echo(
            "Note: the rise is not the predicted one. If the target's options are not those of the "
            "profile, this run says nothing about the plan."
        )
