"""How far an estimate of time can be trusted.

`python -m experiments.timing.checking` writes errors.json, from real runs that no constant saw.
"""

from __future__ import annotations

import functools
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from inspector.emulation.timing.rates import ANY_GPU, Rates
from inspector.emulation.timing.work import Convolution, Matmul, NcclCall, Streaming, Work

ERRORS_FILE = Path(__file__).with_name("errors.json")
_SHORTEST_ON_THE_HOST = 0.68  # of the runs in results/parallel_runs.csv that are bound by it


@functools.cache
def _errors() -> dict[str, float]:
    return json.loads(ERRORS_FILE.read_text("utf-8"))


def expected_error(works: Sequence[Work]) -> float:
    """The share within which nine in ten real runs of this kind were estimated."""
    kinds = ["training"]
    if _has_collectives(works):
        kinds.append("distributed")
    if any(isinstance(each, Streaming) and each.operator.startswith("triton") for each in works):
        kinds.append("compiled")
    return max(_errors()[kind] for kind in kinds)


def host_error(works: Sequence[Work], host_share: float) -> float:
    """A trainer for many GPUs runs much Python between two kernels, which is not timed."""
    return _SHORTEST_ON_THE_HOST * host_share if _has_collectives(works) else 0


def sampling_error(seconds: Sequence[float]) -> float:
    """The same for the mean of steps that differ, by a curve that is close to Student's t."""
    if (count := len(seconds)) < 2:
        return 0
    standard_error = statistics.stdev(seconds) / statistics.fmean(seconds) / math.sqrt(count)
    return (1.645 + 4.7 / (count - 1) ** 1.5) * standard_error


def has_unknown_links(works: Sequence[Work], rates: Rates) -> bool:
    """Without NVLink, one machine's collectives can be ten times as quick as another's."""
    return not rates.has_nvlink and _has_collectives(works)


def _has_collectives(works: Sequence[Work]) -> bool:
    return any(isinstance(each, NcclCall) and each.ranks > 1 for each in works)


def lenders_for(works: Sequence[Work], rates: Rates) -> list[str]:
    """The other GPUs whose constants time the largest multiplication and the collectives."""
    families = set()
    if products := [each for each in works if isinstance(each, Matmul | Convolution)]:
        largest = max(products, key=lambda each: each.flops)
        precision = "half" if rates.uses_tensor_cores(largest.precision) else "float"
        families.add(f"{precision}_{type(largest).__name__.lower()}")
    if _has_collectives(works):
        families.add("node")
    return sorted({rates.lenders[each] for each in families} - {rates.gpu.name, ANY_GPU})
