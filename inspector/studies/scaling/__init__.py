"""Laws for how memory grows with batch, sequence length and other sizes."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from inspector.engines.inspect import inspect_step
from inspector.jobs.importing import exit_error
from inspector.results.errors import InspectorError, describe
from inspector.results.result import document_of
from inspector.results.schema import ProfileDocument
from inspector.runtime.preserve import PythonState
from inspector.runtime.workloads.step import step_from
from inspector.studies.scaling.fitting import fit
from inspector.studies.scaling.result import Scaling
from inspector.torch_compat.source_lines import line_of


def fit_scaling(
    factory: Callable[..., Any], *, loss: Callable[[Any], Tensor] | None = None, **values: Any
) -> Scaling:
    """Measure a model at small sizes, and find how its memory grows with them.

    Args:
        factory: Takes the keywords in `values`, and returns `(model, args)` or
            `(model, args, kwargs)`.
        loss: As for `inspect`.
        values: For each size to vary, a list of whole numbers, such as `batch=[2, 3, 5]`. Every
            combination is measured, and at most a few points more. Anything else is passed on.

    Raises:
        InspectorError: A point cannot be measured, or the memory is not a polynomial in the sizes.
    """
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        raise InspectorError(
            f"fit_scaling needs a function that builds the model, not a {type(factory).__name__}. "
            "Give one that takes the sizes and returns (model, args, kwargs)."
        )
    axes = {name: _sizes(name, value) for name, value in values.items() if _is_list(value)}
    fixed = {name: value for name, value in values.items() if name not in axes}

    def measure(point: Mapping[str, Any]) -> ProfileDocument:
        generators = PythonState()  # building a model draws from them
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        generators.add_default_generators(torch.device(device))
        try:
            step = step_from(_built(factory, point), "The factory", loss)
        finally:
            generators.restore()
        return document_of(inspect_step(step, None, "auto", False, False))

    return fit(measure, axes, fixed)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping | Tensor)


def _sizes(name: str, values: Iterable[Any]) -> list[Any]:
    sizes = list(values)
    if not sizes or not all(isinstance(size, numbers.Integral) for size in sizes):
        raise InspectorError(
            f"{name} must be a list of whole numbers, not {sizes!r:.60}. To pass a list to the "
            "factory as it is, use functools.partial."
        )
    return [int(size) for size in sizes]


def _built(factory: Callable[..., Any], point: Mapping[str, Any]) -> Any:
    try:
        return factory(**point)
    except SystemExit as error:
        raise exit_error("The factory", error) from error
    except Exception as error:
        raise InspectorError(
            f"The factory raised {describe(error)}, at {line_of(error)}. Check that it takes these "
            "keywords and values."
        ) from error
