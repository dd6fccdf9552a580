"""Runs the cases of one GPU in a process of their own, since a process has one GPU."""

from __future__ import annotations

import gc
import importlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import inspector
from experiments.measured.figures import Case

Outcome = dict[str, int] | str  # the counters, or why the case did not run


def emulated(module: str, cases: list[Case]) -> list[Outcome]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, module, cases).result()


def _run(module: str, cases: list[Case]) -> list[Outcome]:
    inspector.emulate(cases[0].gpu)
    import torch

    measure = importlib.import_module(f"experiments.measured.{module}").measure
    outcomes: list[Outcome] = []
    gc.freeze()  # so that a collection for each case does not walk the libraries
    for case in cases:
        _empty_the_gpu()
        torch.manual_seed(0)
        try:
            outcomes.append(measure(case))
        except Exception as error:  # a case that does not run is a result too
            outcomes.append(f"{type(error).__name__}: {str(error).partition('. ')[0]}")
        print(f"{case.workload}, {case.description}: {outcomes[-1]}", flush=True)
    return outcomes


def _empty_the_gpu() -> None:
    """Autograd's thread can hold the last backward's tensors for a moment after it has returned."""
    import torch

    for _ in range(100):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        if not torch.cuda.memory_allocated():
            return
        time.sleep(0.05)
    raise RuntimeError(f"{torch.cuda.memory_allocated()} bytes are left from the case before")
