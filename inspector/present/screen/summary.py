"""The summary of any result, as `print` and a notebook show it."""

from __future__ import annotations

from typing import Any

from inspector.present.screen import command_fit
from inspector.present.screen.advice import advice_table, fit_hint
from inspector.present.screen.fit import answer_parts, verdict_parts
from inspector.present.screen.gpu_table import cost_text, has_table, table_parts
from inspector.present.screen.holders import holders_table
from inspector.present.screen.layouts import layout_parts
from inspector.present.screen.notebook import render_html
from inspector.present.screen.profile import profile_parts
from inspector.present.screen.run import run_parts
from inspector.present.screen.step_time import run_time_text
from inspector.present.screen.text import Parts, render, warnings
from inspector.present.screen.verdict import run_headline
from inspector.results import profile, run
from inspector.results.advised import advice_of
from inspector.results.fit import Fit
from inspector.results.fit_schema import FitDocument
from inspector.results.result import document_of


def summary_text(result: Any, width: int) -> str:
    return render(summary_parts(result), width)


def summary_html(result: Any) -> str:
    return render_html(summary_parts(result))


def summary_parts(result: Any) -> Parts:
    if isinstance(result, profile.Profile):
        return profile_parts(document_of(result), profile.trace_of(result), advice_of(result))
    if isinstance(result, run.Run):
        if result._finished is None:
            return ["<Run without results>"]
        totals, *details = run_parts(document_of(result), run.trace_of(result))
        first = [run_headline(document_of(result)), warnings(document_of(result))]
        advice = advice_table(advice_of(result), fit_hint(document_of(result)))
        holders = holders_table(run.holders_of(result), document_of(result))
        return [*first, totals, run_time_text(document_of(result)), advice, holders, *details]
    if isinstance(result, Fit):
        return _fit_parts(document_of(result))
    return _analysis_parts(result)


def _fit_parts(fit: FitDocument) -> Parts:
    if has_table(fit):
        return table_parts(fit)
    if fit["layout_search"]:
        return [*layout_parts(fit), cost_text(fit)]
    if fit["command"]:
        return [*command_fit.verdict_parts(fit), *command_fit.answer_parts(fit), cost_text(fit)]
    return [*verdict_parts(fit), *answer_parts(fit), cost_text(fit)]


def _analysis_parts(result: Any) -> Parts:
    """The summary of an answer. These import pandas, which a measurement's summary does without."""
    from inspector.analysis.comparing import Comparison
    from inspector.analysis.estimators.validation import Validation
    from inspector.present.screen.comparison import comparison_parts
    from inspector.present.screen.plan import plan_parts
    from inspector.present.screen.validation import validation_parts
    from inspector.results.plan import Plan

    if isinstance(result, Plan):
        return plan_parts(document_of(result))
    if isinstance(result, Comparison):
        return comparison_parts(result._models, *result._changes)
    if isinstance(result, Validation):
        return validation_parts(result)
    from inspector.present.screen.scaling import scaling_parts  # last, since it imports torch

    return scaling_parts(result)
