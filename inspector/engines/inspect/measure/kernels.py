"""Running a snippet as a selective checkpoint would, to see which of its results it could keep."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.measure.trial import Namespace, Trial
from inspector.results.schema import KernelsRecord, MatmulRecord
from inspector.runtime.meters.base import Meter
from inspector.runtime.recompute import label
from inspector.runtime.tensors import storages_of
from inspector.torch_compat.dispatcher import operator_may_write, watching_kernels
from inspector.torch_compat.tensors import storage_key, tensors_in

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


def probe_kernels(
    job: NodeJob, operands: Namespace, meter: Meter, plain_peak: int
) -> KernelsRecord:
    """Record a call's kernels, and its peak under a dispatch mode, where some copy more."""
    count = 0
    matmuls: list[tuple[MatmulRecord, int]] = []  # each with the storage of its first result
    spoiled: set[int] = set()
    results = []  # a storage that has gone may have left its key to another

    def on_kernel(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal count
        count += 1
        if operator_may_write(op):
            spoiled.update(_keys(args[:1]))
        name = label(op, args)
        is_attention = name.startswith("_scaled_dot_product")
        if not (is_attention or name.split()[0] in _MATMULS):
            return op(*args, **kwargs)
        state = _random_state(meter.device) if is_attention else None
        start = meter.clock()
        result = op(*args, **kwargs)
        milliseconds = 1000 * (meter.clock() - start)
        first, *others = tensors_in(result)
        if state and state != _random_state(meter.device):
            spoiled.update(_keys(first))  # skipping it would shift the draws of later calls
        sizes = [s.nbytes() for t in others if t.device == meter.device for s in storages_of(t)]
        matmul = MatmulRecord(
            label=name, output=None, other_bytes=sum(map(meter.block_size, sizes)), ms=milliseconds
        )
        matmuls.append((matmul, _keys(first)[0]))
        results.append(weakref.ref(first.untyped_storage()))
        return result

    with meter.session() as readings, Trial(job, operands).opened() as trial:
        meter.mark()
        with watching_kernels(on_kernel):
            trial.run()
        meter.mark()
        trial.find_outputs()
        outputs = [_keys(output) for output in trial.outputs]
        for (matmul, key), reference in zip(matmuls, results, strict=True):
            if key not in spoiled and reference() is not None and [key] in outputs:
                matmul["output"] = outputs.index([key])
    peak = readings[1].requested_peak - readings[0].requested
    return KernelsRecord(
        count=count,
        extra_bytes=max(peak - plain_peak, 0),
        products=[matmul for matmul, _ in matmuls],
    )


def _keys(value: Any) -> list[int]:
    return [storage_key(s) for tensor in tensors_in(value) for s in storages_of(tensor)]


def _random_state(device: torch.device) -> list[int]:
    """The state of CUDA's generator. The CPU's is not needed: its fused attention never draws."""
    return torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else []
