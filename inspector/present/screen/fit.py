"""The answers of `fit` on one screen. The verdict is shown before the rest is known."""

from __future__ import annotations

from inspector.present.screen import text
from inspector.present.screen.script import PAGED_MEANING, routing_rows
from inspector.present.screen.step_time import duration_text, fit_time_text, remedy_time_text
from inspector.present.screen.text import Cells, Numeric
from inspector.results.fit_schema import FitDocument, RemedyRow
from inspector.results.gpu_rows import doubts, remedies_at_home
from inspector.results.provenance import device_text, is_emulated, rank_text
from inspector.results.schema import Environment, PipelineRow
from inspector.results.sizes import format_size

_NAMES = {"batch": "largest batch", "seq": "longest sequence"}
_PER_GPU = "With accumulation or sharding, the sizes are of one micro-batch on one GPU."
_LOSSES = {
    "own": "the model's own loss",
    "sum": "the outputs' sum as the loss",
    "cross_entropy": "cross-entropy over {classes:,} classes",
}


def verdict_parts(document: FitDocument) -> text.Parts:
    environment, needed = document["environment"], document["needed_bytes"]
    size = f" at {document['varied']} {document['size']:,}" if document["varied"] else ""
    where = f"on {device_text(environment)}{rank_text(environment)}"
    heading = f"{document['model']}{size} {'FITS' if document['fits'] else 'DOES NOT FIT'} {where}"
    if document["fits"] is None:
        heading = f"CANNOT TELL whether {document['model']}{size} fits {where}"
    preface = [
        *filter(None, [text.warnings(document)]),
        *text.notes_among(document, doubts(document)),
        *job_lines(document),
    ]
    rows: list[text.Row] = [
        (text.Figure.CAPACITY, format_size(document["capacity_bytes"]), "of the GPU")
    ]
    if needed is None or (allocated := document["allocated_bytes"]) is None:
        why = "than the GPU has" if is_emulated(environment) else "--gpu NAME tells how much"
        return [text.Figures(heading, [("needs", "more", why), *rows], preface=preface)]
    cached = needed - document["outside_bytes"] - allocated
    rows += [
        ("needs", format_size(needed), "in a steady step:"),
        text.Term(
            text.Figure.ALLOCATED,
            format_size(allocated),
            "at the peak: tensors, and cuBLAS's workspaces",
        ),
        text.Term("cached", format_size(cached), "reserved by torch's allocator beyond that"),
        text.Term("outside", format_size(document["outside_bytes"]), outside_meaning(environment)),
    ]
    rows += routing_rows(environment)
    if paged := environment.get("paged_bytes"):
        rows.append(("paged", format_size(int(paged)), PAGED_MEANING))
    at_peak = sorted((document["at_peak"] or {}).items(), key=lambda pair: -pair[1])
    total = sum(size for _, size in at_peak)
    cells = [{**text.size_cells("size", n, total), "category": name} for name, n in at_peak if n]
    return [
        text.Figures(heading, rows, preface=preface),
        fit_time_text(document),
        stages_table(document) | {"Tensors at the peak": cells},
    ]


def stages_table(document: FitDocument) -> dict[str, list[Cells]]:
    return {"Stages": [*map(_stage_cells, document["stages"])]}


def _stage_cells(row: PipelineRow) -> Cells:
    seconds = row["work_seconds"]
    return {
        Numeric("stage"): str(row["stage"]),
        Numeric("rank"): str(row["rank"]),
        Numeric("needs"): _size(row["needed_bytes"]),
        Numeric("works for"): duration_text(seconds) if seconds else "",
    } | ({"blocks": row["blocks"]} if row["blocks"] else {})


def outside_meaning(environment: Environment) -> str:
    others = "" if is_emulated(environment) else " and other processes"
    return f"CUDA's context{others}{', and NCCL' if environment.get('nccl_bytes') else ''}"


def job_lines(document: FitDocument) -> list[str]:
    """The job that was measured, so that a user can see whether it is theirs."""
    if (job := document["job"]) is None:
        return []
    facts = [
        job["dtype"] and f"{job['dtype']} weights",
        job["quantize"] and f"quantized to {job['quantize']}",
        job["lora"] and f"LoRA of rank {job['lora']}",
        job["autocast"] and f"autocast to {job['autocast']}",
        job["batch"] and f"batch {job['batch']:,}",
        job["seq"] and f"length {job['seq']:,}",
        job["accumulate"] > 1 and f"accumulation over {job['accumulate']:,}",
        job["generate"] and f"generating {job['generate']:,} tokens",
        job["shard"] and f"--shard {job['shard']}",
        job["schedule"] and f"the {job['schedule']} schedule",
        job["optimizer"],
        job["loss"] and _LOSSES[job["loss"]].format(classes=job["classes"]),
    ]
    return [f"The job: {', '.join(str(each) for each in facts if each)}"]


def answer_parts(document: FitDocument) -> text.Parts:
    rows = list(enumerate(document["remedies"], 1))
    keeping = [(number, row) for number, row in rows if not row["changes_results"]]
    changing = [(number, row) for number, row in rows if row["changes_results"]]
    short = [
        {Numeric("needs"): _size(row["needed_bytes"]), "remedy": row["remedy"]}
        for row in document["not_enough"]
    ]
    is_split = any(row["settings"].keys() & {"accumulate", "ranks"} for _, row in rows)
    codes = document["notice_codes"]
    causes = [each["text"] for each in codes if each["code"].startswith("too_large")]
    return [
        recommendation(document),
        "\n".join(filter(None, [largest_text(document), *text.notes_among(document, causes)])),
        {
            "Remedies that keep the results, cheapest first": [_cells(*each) for each in keeping],
            "Remedies that change the results": [_cells(*each) for each in changing],
            "Not enough" + _to_leave(document): short,
        },
        _PER_GPU if is_split else "",
        *(part for number, row in rows for part in _code_parts(number, row)),
        "No remedy that was tried fits. Use a smaller size." if short and not rows else "",
        text.notes(document, but=causes + doubts(document)),
    ]


def recommendation(document: FitDocument) -> str:
    """The first remedy. If it takes other hardware, also the first that does not."""
    if not (rows := document["remedies"]):
        return ""
    lines = [f"Recommended: {_offer_text(rows[0])}", *filter(None, [remedy_time_text(document)])]
    at_home = remedies_at_home(document)
    if at_home and at_home[0] is not rows[0]:
        lines.append(f"With the hardware that you have: {_offer_text(at_home[0])}")
    return "\n".join(lines)


def _offer_text(row: RemedyRow) -> str:
    time = ""
    if percent := round(row["extra_time_percent"] or 0):
        time = f", and takes {abs(percent)}% {'more' if percent > 0 else 'less'} time"
    results = " This changes the results." if row["changes_results"] else ""
    return f"{row['remedy']}. The job then needs {format_size(row['needed_bytes'])}{time}.{results}"


def largest_text(document: FitDocument) -> str:
    if (largest := document["largest"]) is None or document["varied"] is None:
        return ""
    if largest == 0:
        return f"Not even {document['varied']} 1 fits as it is."
    varied, recommended = document["varied"], document["recommended"]
    lines = [f"The {_NAMES.get(varied, f'largest {varied}')} that fits as it is: {largest:,}"]
    if recommended is not None and (margin := document["margin_percent"]):
        advice = f"The recommended {varied}, which leaves {margin:g}% free: {recommended:,}"
        lines.insert(0, advice if recommended else f"Not even {varied} 1 leaves {margin:g}% free.")
    if percent := round(document["recommended_time_percent"] or 0):
        pace = f"{abs(percent)}% {'more' if percent > 0 else 'less'} time"
        lines.append(f"At {varied} {recommended:,}, the same examples take {pace}.")
    return "\n".join(lines)


def _to_leave(document: FitDocument) -> str:
    return f" to leave {margin:g}% free" if (margin := document["margin_percent"]) else ""


def _size(nbytes: int | None) -> str:
    return "more" if nbytes is None else format_size(nbytes)


def _cells(number: int, row: RemedyRow) -> Cells:
    time = row["extra_time_percent"]
    host = f" ({format_size(row['host_bytes'])} of host memory)" if row["host_bytes"] else ""
    sizes = {"recommended": row["recommended"], "largest": row["largest"]}
    return {
        "": str(number),
        Numeric("needs"): format_size(row["needed_bytes"]),
        **{Numeric(name): "" if size is None else f"{size:,}" for name, size in sizes.items()},
        Numeric("time"): "" if time is None else f"{round(time):+d}%",
        "remedy": row["remedy"] + host,
    }


def _code_parts(number: int, row: RemedyRow) -> text.Parts:
    if "gpu" in row["settings"]:
        return []
    lines = [f"# Remedy {number}: {row['remedy']}", row["code"]]
    if row["training_arguments"]:
        needed = row["trainer_needed_bytes"]
        needs = f". It needs {format_size(needed)}" if needed else ""
        lines += [
            f"# With Trainer, in place of the lines that it covers{needs}:",
            row["training_arguments"],
        ]
    return [text.Code("\n".join(lines))]
