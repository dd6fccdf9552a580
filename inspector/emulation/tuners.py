"""Keeps Triton's and Inductor's tuners from timing kernels that never run.

All settings take the same time here, so a tuner keeps the first that works. Its own code still runs
for that one, because its buffer for clearing the cache and its copies of arguments can be the peak.
"""

from __future__ import annotations

import collections
import inspect
import math
import weakref
from typing import Any

from inspector.patching import Function, replace_on_import
from inspector.torch_compat.compiler import COORDINATE_DESCENT, KERNEL_TIMER, TEMPLATE_SEARCH

_FEWEST_RUNS = {
    **dict.fromkeys(("warmup", "rep", "memory_warmup_iters"), 0),
    **dict.fromkeys(("estimation_iters", "benchmark_iters"), 1),
}
_TEMPLATES = 2  # of each kind: a spare, in case the first needs too much shared memory
# By tuner, the times of the setting that has worked in its present search.
_TIMES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def install() -> None:
    replace_on_import(
        {
            "triton.testing:do_bench": _time_briefly,
            "triton.testing:do_bench_cudagraph": _time_briefly,
            "triton.runtime.autotuner:Autotuner.prune_configs": _begin_search,
            "triton.runtime.autotuner:Autotuner._bench": _try_until_one_works,
            KERNEL_TIMER: _time_briefly,
            COORDINATE_DESCENT: _stay_at_the_start,
            TEMPLATE_SEARCH: _try_few_templates,
        }
    )


def _time_briefly(timer: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A timer repeats its work to fill so many milliseconds, which is 60,000 times at ours."""
    names = list(inspect.signature(timer).parameters)
    given = [_FEWEST_RUNS.get(name, value) for name, value in zip(names, args, strict=False)]
    others = {name: _FEWEST_RUNS[name] for name in names[len(args) :] if name in _FEWEST_RUNS}
    return timer(*given, *args[len(given) :], **kwargs | others)


def _begin_search(prune: Function, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    _TIMES.pop(tuner, None)
    return prune(tuner, *args, **kwargs)


def _try_until_one_works(bench: Function, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The later settings are not even compiled. They get the same times, and so lose the tie."""
    if tuner in _TIMES:
        return _TIMES[tuner]
    times = bench(tuner, *args, **kwargs)
    if times != [math.inf] * 3:  # as for a setting that needs too much shared memory
        _TIMES[tuner] = times
    return times


def _stay_at_the_start(
    descend: Function, tuner: Any, func: Function, baseline_config: Any, baseline_timing: Any = None
) -> Any:
    """No neighbour of the first setting would be quicker, and each would be compiled."""
    if baseline_timing is None and tuner.call_func(func, baseline_config) == math.inf:
        return descend(tuner, func, baseline_config, math.inf)
    return baseline_config


def _try_few_templates(
    search: Function,
    cache: Any,
    name: str,
    choices: list[Any],
    input_nodes: Any,
    layout: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`max-autotune` compiles some twenty for each matmul, beside torch's own kernel."""
    kinds = collections.defaultdict(list)
    for choice in choices:
        kinds[type(choice)].append(choice)
    # Without torch's own to fall back on, as for flex_attention, the last may be the only fit.
    if layout.device.type == "cuda" and len(kinds) > 1:
        choices = [each for each in choices if each in kinds[type(each)][:_TEMPLATES]]
    return search(cache, name, choices, input_nodes, layout, *args, **kwargs)
