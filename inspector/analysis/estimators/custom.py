"""A user's own estimator: a plain function, whose parameters are filled in by name."""

from __future__ import annotations

import contextlib
import fnmatch
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from inspector.analysis.estimators.architecture import architecture_of
from inspector.analysis.estimators.estimate import (
    Estimate,
    MeasuredStep,
    estimate_by,
    measured_by_node,
    totals_by,
)
from inspector.results.errors import InspectorError, describe, suggestion
from inspector.results.profile import Profile
from inspector.results.schema import ProfileDocument

_REST = "(the rest)"


def by_function(function: Callable[..., Any], step: MeasuredStep) -> Estimate:
    keywords = _keywords(function, step)
    try:
        with contextlib.chdir("."):  # and back: a sweep's profiles are still to be read
            answer = function(**keywords)
    except (Exception, SystemExit) as error:
        raise InspectorError(f"The estimator raised {describe(error)}. Correct it.") from error
    if not (isinstance(answer, Mapping) and answer):
        return Estimate(_bytes(answer), step.held_bytes)
    return _by_name({str(name): _bytes(n) for name, n in answer.items()}, step.need_document())


def _keywords(function: Callable[..., Any], step: MeasuredStep) -> dict[str, Any]:
    known = dict(step.values)
    if step.document:
        with contextlib.suppress(InspectorError):  # it may well be for another kind of model
            known = {**architecture_of(step.document).dimensions, **known}
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    step.used.update(known if takes_all else parameters)
    if "profile" in parameters:
        known["profile"] = Profile(step.need_document())
    for name, each in parameters.items():
        is_named = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_named and name not in known and each.default is each.empty:
            raise InspectorError(
                f"The estimator's parameter {name!r} has no value.{suggestion(name, known)} Give "
                f"it with --set {name}=VALUE, or use: {', '.join(sorted({*known, 'profile'}))}."
            )
    return {name: value for name, value in known.items() if takes_all or name in parameters}


def _bytes(answer: Any) -> int:
    is_number = isinstance(answer, numbers.Real) and not isinstance(answer, bool)
    if not (is_number and math.isfinite(answer) and 0 <= answer < 2**62):
        raise InspectorError(
            f"The estimator returned {answer!r:.60}. It must return a number of bytes, or a dict "
            "of them by operator or by module."
        )
    return round(float(answer))


def _by_name(estimates: dict[str, int], document: ProfileDocument) -> Estimate:
    ops = [row["op"] for row in document["nodes"]]
    modules = [row["module"] for row in document["modules"]]
    no_module = [name for name in estimates if not any(_matches(m, name) for m in modules)]
    if not no_module:
        by, owners = "module", {module: _owner(module, estimates) for module in modules}
        labels = [owners[row["module"]] for row in document["nodes"]]
    elif set(ops).issuperset(estimates):
        by, labels = "op", [op if op in estimates else _REST for op in ops]
    else:
        name = next((name for name in no_module if name not in ops), no_module[0])
        raise InspectorError(
            f"The estimator's key {name!r} names no module of this model."
            f"{suggestion(name, {*ops, *modules} - {name})} The keys must be all modules, with * "
            "for a part of a name, or all operators."
        )
    measured = totals_by(labels, measured_by_node(document))
    return estimate_by(by, estimates, measured, is_of_whole_step=False)


def _matches(module: str, key: str) -> bool:
    return module.count(".") == key.count(".") and fnmatch.fnmatchcase(module, key)


def _owner(module: str, keys: Mapping[str, int]) -> str:
    """The key of the innermost module around this one."""
    while True:
        if (key := next((key for key in keys if _matches(module, key)), None)) is not None:
            return key
        if not module:
            return _REST
        module = module.rpartition(".")[0]
