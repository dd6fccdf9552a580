"""Filling the page's template. The scripts in `assets` draw the charts and the long tables."""

from __future__ import annotations

import importlib.resources
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from inspector.present.report.chart_data import chart_data, marked_moment
from inspector.present.report.contents import Contents, gather
from inspector.present.report.curve import curve_of
from inspector.present.report.gpu_use import gpu_use
from inspector.present.report.holders import listed_holders
from inspector.present.report.layouts import layout_section
from inspector.present.report.names import modules_text
from inspector.present.report.origin import origins_of
from inspector.present.report.sentence import is_failure, sentence_of
from inspector.present.report.totals import totals_of
from inspector.present.report.worst_step import not_reached_text, worst_step
from inspector.present.screen.advice import SHOWN, fit_hint
from inspector.present.screen.audit import audit_heading, code_to_paste, fold_findings
from inspector.present.screen.fit import largest_text
from inspector.present.screen.gpu_table import cost_text, has_table, table_cells, table_remarks
from inspector.present.screen.holders import made_by_text
from inspector.present.screen.rank_tables import spread_tables
from inspector.present.screen.run import gap_figures
from inspector.present.screen.script import leaks_text
from inspector.present.screen.step_time import fit_time_text, remedy_time_text, run_time_text
from inspector.present.screen.text import Numeric
from inspector.results.files import write_files
from inspector.results.fit_schema import FitDocument
from inspector.results.names import op_text
from inspector.results.notices import first_and_other_notices
from inspector.results.places import lines_text, source_text
from inspector.results.provenance import is_emulated, is_from_snapshot
from inspector.results.schema import AuditDocument
from inspector.results.sizes import format_size
from inspector.runtime.host_memory import collector_paused

# Each comes after those that it imports.
_SCRIPTS = "common view chart details table tree icicle timeline search tensors steps curve main"
_MODULE_SYNTAX = re.compile(r"^import \{[^}]*\} from .*\n|^export ", re.MULTILINE)


@collector_paused()  # it would walk a large profile again and again
def save_page(sources: Sequence[Any], path: Path, frontier: bool | None) -> list[str]:
    """Write the page, and return the notices that arose in gathering its sources."""
    contents = gather(sources)
    write_files({path: page_of(contents, frontier)})
    return [each.text for each in contents.notices]


def page_of(contents: Contents, frontier: bool | None) -> str:
    profile, run, audit, fit = contents.profile, contents.run, contents.audit, contents.fit
    curve, first = curve_of(profile, frontier), contents.documents[0]
    data = {
        **chart_data(contents),
        "curve": curve.points,
        "estimatesTimes": bool(profile and is_emulated(profile["environment"])),
    }
    warnings, notes = zip(*map(first_and_other_notices, contents.documents), strict=True)
    return _template().render(
        model=first["model"],
        environment={k: value for k, value in first["environment"].items() if value is not None},
        sentence=sentence_of(contents),
        is_failure=is_failure(contents),
        advice=contents.advice,
        shown_advice=SHOWN,
        fit_hint=fit_hint(run) if run and not fit else "",
        holders=listed_holders(contents.holders),
        module_types=contents.module_types,
        origins=origins_of(contents),
        totals=totals_of(contents),
        use=gpu_use(contents),
        time=fit_time_text(fit) if fit else run_time_text(run) if run else "",
        cost=fit and cost_text(fit),
        gpus=_gpu_parts(fit) if fit and has_table(fit) else None,
        layouts=layout_section(fit) if fit and fit["layout_search"] else None,
        remedy_time=fit and remedy_time_text(fit),
        unmeasured=profile["unmeasured"] if profile else [],
        warnings=dict.fromkeys(itertools.chain(*warnings)),
        notices=dict.fromkeys(itertools.chain(contents.notices, *notes)),
        fit=fit,
        largest=fit and largest_text(fit),
        moments=worst_step(contents),
        not_reached=not_reached_text(contents),
        has_profile=bool(profile),
        marked=contents.trace and marked_moment(run, contents.trace),
        run=run and _run_parts(contents),
        audit=audit and _audit_parts(audit),
        curve=curve,
        data=data,
        plotly=get_plotlyjs() if profile or run else "",
        script=_script(),
    )


def _gpu_parts(fit: FitDocument) -> dict[str, Any]:
    cells = table_cells(fit)
    numeric = [name for name in cells[0] if isinstance(name, Numeric)]
    return {"cells": cells, "numeric": numeric, "remarks": table_remarks(fit)}


def _run_parts(contents: Contents) -> dict[str, Any]:
    run = contents.run
    assert run
    return {
        "is_snapshot": is_from_snapshot(run["environment"]),
        "failure": run["out_of_memory"],
        "leaks": run["leaks"],
        "on_leaks": leaks_text(run) if "script" in run else "",
        "spread": spread_tables(run),
        # A script has no block, and a verdict's step may have run on a GPU without a limit.
        "gap": None if contents.fit or "script" in run else gap_figures(run),
    }


def _audit_parts(audit: AuditDocument) -> dict[str, Any]:
    return {
        "heading": audit_heading(audit),
        "findings": fold_findings(audit["findings"]),
        "code": code_to_paste(audit),
        "unchecked": audit["unchecked"],
    }


def _script() -> str:
    """The modules as one script, since a page that is one file has nowhere to import from."""
    assets = importlib.resources.files("inspector.present.report") / "assets"
    sources = ((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS.split())
    return _MODULE_SYNTAX.sub("", "\n".join(sources))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inspector.present.report", "assets"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=format_size, line=source_text, op=op_text, modules=modules_text, made_by=made_by_text
    )
    environment.globals.update(lines_text=lines_text)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html")
