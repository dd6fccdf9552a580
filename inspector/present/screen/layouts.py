"""The answer of `fit --shard auto` on one screen."""

from __future__ import annotations

import shlex

from inspector.present.screen import text
from inspector.present.screen.fit import job_lines
from inspector.present.screen.step_time import duration_text, fit_time_text
from inspector.present.screen.text import Cells, Numeric
from inspector.results.fit_schema import FitDocument, LayoutRow, LayoutSearchRecord
from inspector.results.gpu_rows import doubts
from inspector.results.names import plural
from inspector.results.provenance import device_text
from inspector.results.sizes import format_size


def layout_parts(fit: FitDocument) -> text.Parts:
    search = search_of(fit)
    preface = [text.warnings(fit), *text.notes_among(fit, doubts(fit)), *job_lines(fit)]
    flags = [f"{n}: {shlex.join(row['flags'])}" for n, row in enumerate(shown_rows(fit), 1)]
    return [
        "\n".join(filter(None, [layouts_headline(fit), *preface])),
        {table_title(fit): layout_cells(fit)},
        "\n".join(layout_remarks(fit)),
        fit_time_text(fit) if fit["layouts"] else "",
        text.Code("\n".join(["To run one alone, give these flags for the layout:", *flags])),
        text.Code(search["code"]) if search["code"] else "",
        text.notes(fit, but=doubts(fit)),
    ]


def search_of(fit: FitDocument) -> LayoutSearchRecord:
    assert fit["layout_search"]
    return fit["layout_search"]


def shown_rows(fit: FitDocument) -> list[LayoutRow]:
    """The layouts that fit, or else those that came nearest."""
    return fit["layouts"] or search_of(fit)["others"]


def layouts_headline(fit: FitDocument) -> str:
    first, ranks = shown_rows(fit)[0], int(fit["environment"].get("ranks") or 1)
    where = f"{plural(ranks, 'rank')} of {device_text(fit['environment'])}"
    examples = search_of(fit)["global_batch"]
    job = f"{fit['model']} at a global batch of {examples:,}"
    if first["batch"] is None:
        job = f"{fit['model']} with {examples:,} of its batches in a step"
    need = f"{_size(first['needed_bytes'])} of {format_size(fit['capacity_bytes'])}"
    if fit["fits"] is None:
        return f"CANNOT TELL whether {job} fits on {where}. {first['shard']} needs at least {need}."
    if fit["fits"]:
        return f"{job} FITS on {where}. The quickest layout is {first['shard']}, and needs {need}."
    return (
        f"{job} DOES NOT FIT on {where}. The nearest layout is {first['shard']}, and needs {need}."
    )


def table_title(fit: FitDocument) -> str:
    if not fit["layouts"]:
        return "The layouts that came nearest"
    margin = fit["margin_percent"] or 0
    if (fit["needed_bytes"] or 0) > limit_bytes(fit):
        return f"No layout leaves {margin:g}% free. These fit without it, quickest first"
    return f"Layouts that {f'leave {margin:g}% free' if margin else 'fit'}, quickest first"


def limit_bytes(fit: FitDocument) -> float:
    return (1 - (fit["margin_percent"] or 0) / 100) * fit["capacity_bytes"]


def layout_cells(fit: FitDocument) -> list[Cells]:
    """A column that no row fills is left out."""
    cells = [_cells(number, row) for number, row in enumerate(shown_rows(fit), 1)]
    filled = [name for name in cells[0] if any(row[name] for row in cells)]
    return [{name: row[name] for name in filled} for row in cells]


def layout_remarks(fit: FitDocument) -> list[str]:
    search = search_of(fit)
    considered, run = search["considered"], search["run"]
    lines = [
        f"Of {plural(considered, 'candidate')}, {run:,} {'was' if run == 1 else 'were'} run and "
        f"{considered - run:,} ruled out by an estimate. Each row was run, and has its worst "
        "rank's need."
    ]
    lines += [f"Left out: {each['what']}. {each['reason']}" for each in search["left_out"]]
    return lines if fit["layouts"] else [*lines, _what_would_help(fit)]


def _what_would_help(fit: FitDocument) -> str:
    lasting, allocated = search_of(fit)["lasting_bytes"], fit["allocated_bytes"]
    if lasting and allocated and 2 * lasting > allocated:
        is_wide = fit["job"] and fit["job"]["dtype"] in ("float32", "float64")
        return (
            f"Weights, gradients and the optimizer's state take {format_size(lasting)} of each "
            f"rank. Use more --ranks, {'--dtype bfloat16, ' if is_wide else ''}a smaller "
            "--optimizer such as adafactor, or a larger GPU."
        )
    return (
        "Most of the need is a micro-batch's activations and the weights that are gathered for it. "
        "Use a shorter --seq, more --ranks, or a larger GPU, and leave --batch to the search."
    )


def _size(nbytes: int | None) -> str:
    return "more" if nbytes is None else format_size(nbytes)


def _cells(number: int, row: LayoutRow) -> Cells:
    seconds, bubble = row["step_seconds"], row["bubble_seconds"]
    waiting = (row["communication_seconds"] or 0) - (bubble or 0)
    is_kept = row["shard_set"].get("reshard_after_forward") is False
    how = " (no_sync)" if row["shard_set"].get("no_sync") else " (no resharding)" if is_kept else ""
    remedy = row["remedy"] or ""
    return {
        "": str(number),
        "layout": row["shard"] + how,
        Numeric("batch"): f"{row['batch']:,}" if row["batch"] else "",
        Numeric("accumulate"): f"{row['accumulate']:,}",
        Numeric("needs"): _size(row["needed_bytes"]),
        Numeric("step"): duration_text(seconds) if seconds else "",
        Numeric("comm."): f"{waiting / seconds:.0%}" if seconds else "",
        Numeric("bubble"): f"{bubble / seconds:.0%}" if seconds and bubble is not None else "",
        "schedule": row["schedule"] or "",
        "checkpointing": remedy.removeprefix("checkpointing "),
    }
