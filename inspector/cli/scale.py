"""`inspector scale`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inspector.cli import options
from inspector.cli.output import Printer, fail, printing, progress
from inspector.results.budget import BudgetCoverage, budget_bytes, coverage_of
from inspector.results.errors import InspectorError
from inspector.results.progress import Counting
from inspector.results.sizes import format_size

if TYPE_CHECKING:
    from inspector.present.screen.text import Parts
    from inspector.results.schema import ProfileDocument
    from inspector.studies.scaling.result import Scaling

# Each leaves a gap for the point that checks the fit.
_SMALL_SIZES = {"batch": (2, 3, 5), "seq": (16, 32, 64)}
_CUDA_SEQS = (32, 64, 128)  # its efficient attention pads to multiples of 32
_CAVEAT = "Torch may choose other kernels at these sizes. Check with --verify."


@dataclass
class _ScaleOptions(options.TargetOptions):
    batch: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The batch size to predict for.")
    ] = None
    seq: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The sequence length to predict for.")
    ] = None


@options.with_target_options
def scale(
    target: options.Target,
    flags: _ScaleOptions,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B,C",
            help="The values to measure at. Repeatable. --batch or --budget implies batch=2,3,5, "
            "and --seq implies seq=16,32,64.",
        ),
    ] = None,
    largest: Annotated[
        str | None, typer.Option(metavar="KEY", help="Find the largest value that fits --budget.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory that it has to fit.")
    ] = None,
    total: options.Total = False,
    optimizer: options.BudgetOptimizer = None,
    meta: options.Meta = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also inspect at the predicted sizes, to check them.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Find from small runs how memory grows, and what fits."""
    flags.refuse_compile("The compiler chooses anew at each size what to keep, so no law holds.")
    given = dict(flags.keywords)
    if largest is not None and budget is None:
        raise InspectorError("--largest needs a --budget, such as --budget 8GiB.")
    limit = None if budget is None else budget_bytes(budget)
    largest = largest or (None if budget is None else "batch")
    varied = options.parse_settings(vary, "--vary")
    is_long = largest == "seq" or (flags.seq or 0) >= _CUDA_SEQS[-1]
    if is_long and (flags.gpu or (flags.device or "").startswith("cuda")):
        varied.setdefault("seq", _CUDA_SEQS)
    axes = _axes(varied, given, largest)
    point = {name: given.pop(name) for name in axes if name in given}
    if (point or largest) and (missing := [n for n in axes if n not in (*point, largest)]):
        flag = f"--{missing[0]} N" if missing[0] in _SMALL_SIZES else f"--set {missing[0]}=N"
        raise InspectorError(f"There is no value of {missing[0]} to predict for. Add {flag}.")
    if verify and not (point or largest):
        raise InspectorError(
            "--verify needs a prediction to check. Add --batch N or --budget SIZE."
        )
    flags.start_emulation()
    with printing(as_json) as printer:
        with progress("Building the model") as report:
            from inspector.engines.inspect import inspect_step
            from inspector.results.result import document_of
            from inspector.studies.scaling.fitting import fit
            from inspector.studies.scaling.result import covers

            coverage, done = coverage_of(total, optimizer), []

            def inspect_at(keywords: Mapping[str, Any]) -> ProfileDocument:
                step, where = flags.build(target, meta, keywords)
                return document_of(inspect_step(step, where, "auto", False, False))

            def measure(keywords: Mapping[str, Any]) -> ProfileDocument:
                done.append(keywords)
                report(Counting("Fitting", "points"), len(done), None)
                return inspect_at(keywords)

            scaling = fit(measure, axes, given)
        printer.show_result(scaling)
        with warnings.catch_warnings(record=True, action="always") as caught:
            if largest and limit is not None:
                point[largest] = found = scaling.largest(
                    largest, limit, total=total, optimizer=optimizer, **point
                )
                answer = f"The largest {largest} that fits {format_size(limit)} is {found}."
                answer += f"\nThe budget is for {covers(scaling, coverage)}."
                printer.show([answer], {"largest": found})
            if point:
                printer.show(*_prediction(scaling, point, coverage, "" if verify else _CAVEAT))
        if doubts := list(dict.fromkeys(str(warning.message) for warning in caught)):
            notes = "\n".join(f"Note: {doubt}" for doubt in doubts)
            printer.show([notes], {"notices": [*scaling.notices, *doubts]})
        if verify:
            with progress("Verifying"):
                document = inspect_at({**given, **point})
            _verify(document, coverage, limit, printer)


def _verify(
    document: ProfileDocument, coverage: BudgetCoverage, limit: int | None, printer: Printer
) -> None:
    from inspector.simulation.budgeted import BudgetedStep

    held, peak = document["held_bytes"], document["peak_bytes"]
    parts, data = _figures(
        "Measured", held, peak, BudgetedStep(document).needed(coverage), coverage, ""
    )
    printer.show(parts, {"verification": data})
    if limit is not None and (excess := data["needed_bytes"] - limit) > 0:
        fail(
            f"the step is {format_size(excess)} over the budget. Fit again with larger values in "
            "--vary, or take a smaller size."
        )


def _axes(varied: dict[str, Any], given: Mapping[str, Any], largest: str | None) -> dict[str, Any]:
    axes: dict[str, Any] = {n: sizes for n, sizes in _SMALL_SIZES.items() if n in (*given, largest)}
    for name, values in varied.items():
        if not (isinstance(values, tuple | list) and {type(v) for v in values} == {int}) or (
            len(set(values)) < 2
        ):
            raise InspectorError(
                f"--vary {name} needs two or more whole numbers, as in --vary {name}=2,3,5."
            )
        axes[name] = values
    if largest in given:
        raise InspectorError(f"{largest} is what is looked for. Leave its value out.")
    if largest and largest not in axes:
        raise InspectorError(f"Say where to measure {largest}, as in --vary {largest}=2,3,5.")
    return axes or {"batch": _SMALL_SIZES["batch"]}


def _prediction(
    scaling: Scaling, point: Mapping[str, int], coverage: BudgetCoverage, footer: str
) -> tuple[Parts, dict[str, Any]]:
    from inspector.studies.scaling.result import needed_bytes, point_text

    heading = f"Predicted for {point_text(list(point), tuple(point.values()))}"
    sizes = scaling.held_bytes(**point), scaling.peak_bytes(**point)
    parts, data = _figures(
        heading, *sizes, needed_bytes(scaling, coverage, point), coverage, footer
    )
    return parts, {"point": point, **data}


def _figures(
    heading: str, held: int, peak: int, needed: int, coverage: BudgetCoverage, footer: str
) -> tuple[Parts, dict[str, int]]:
    from inspector.present.screen.text import Figure, Figures

    rows: list[tuple[str, str, str]] = [
        (Figure.HELD, format_size(held), "alive at the end of forward"),
        (Figure.RISE, format_size(peak), "above resident memory, in forward and backward"),
    ]
    if coverage.total:
        meaning = f"with weights, inputs and {coverage.optimizer or 'no optimizer'}"
        rows.append((Figure.PEAK, format_size(needed), meaning))
    elif needed != peak:
        rows.append(("in blocks", format_size(needed), "the rise, as a budget counts it"))
    data = {"held_bytes": held, "peak_bytes": peak, "needed_bytes": needed}
    return [Figures(heading, rows, footer)], data
