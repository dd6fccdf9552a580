"""The estimators by name."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from inspector.analysis.estimators import published
from inspector.analysis.estimators.custom import by_function
from inspector.analysis.estimators.estimate import Estimate, MeasuredStep
from inspector.analysis.estimators.operators import by_operators
from inspector.jobs.importing import load_function
from inspector.results.errors import InspectorError, suggestion


class Estimator(NamedTuple):
    estimate: Callable[[MeasuredStep], Estimate]
    about: str = ""  # its source and its assumptions


ESTIMATORS = {
    "operators": Estimator(by_operators, "a formula for each operator, from its derivative."),
    "korthikanti": Estimator(
        functools.partial(published.by_blocks, published.korthikanti),
        "arXiv 2205.05198. Blocks only; 16-bit values, 1-byte masks, materialised attention, an "
        "MLP of width 4h.",
    ),
    "cookbook": Estimator(
        functools.partial(published.by_blocks, published.cookbook),
        "EleutherAI/cookbook. As korthikanti, for values of any width.",
    ),
    "megatron": Estimator(
        functools.partial(published.by_blocks, published.megatron),
        "NVIDIA/Megatron-LM. 16-bit values and logits, no attention scores, an MLP of width 4h, "
        "plus 5%.",
    ),
    "megatron-selective": Estimator(
        functools.partial(published.by_blocks, published.megatron_selective),
        "NVIDIA/Megatron-LM with selective recomputation. 16-bit values, 32-bit logits, no "
        "attention scores.",
    ),
    "llm-analysis": Estimator(
        functools.partial(published.by_blocks, published.llm_analysis),
        "cli99/llm-analysis. Blocks only; 32-bit norms, an ungated MLP, no dropout on scores, "
        "flash attention if the model asks for a fused one.",
    ),
    "torchinfo": Estimator(
        published.torchinfo,
        "TylerYep/torchinfo. Twice the outputs of leaf modules with parameters.",
    ),
}


def find_estimator(given: Any) -> tuple[str, Estimator]:
    if callable(given):
        name = getattr(given, "__name__", type(given).__name__)
        return name, Estimator(functools.partial(by_function, given))
    if isinstance(given, str) and given.lower() in ESTIMATORS:
        return given.lower(), ESTIMATORS[given.lower()]
    if isinstance(given, str) and ":" in given:
        with contextlib.chdir("."):  # and back, for the paths that are still to be read
            function = load_function(given, "Name one that returns a number of bytes.")
        return given, Estimator(functools.partial(by_function, function))
    raise InspectorError(
        f"Unknown estimator {given!r}.{suggestion(str(given), ESTIMATORS)} Use one of "
        f"{', '.join(ESTIMATORS)}; or a function of your own, as file.py:function."
    )
