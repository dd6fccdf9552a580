"""Undoing what a custom `Function` does beside returning gradients.

Some add a weight's gradient straight into a buffer of their own. Run on made-up gradients, they
would spoil it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.capture.snippet import flat_view
from inspector.engines.inspect.measure.trial import Trial, make_operands
from inspector.runtime.interception import targets
from inspector.runtime.tensors import is_plain
from inspector.simulation.costs import Incoming
from inspector.torch_compat.tensors import (
    overrides_off,
    set_version,
    storage_key,
    tensors_in,
    version_of,
)


class _Writes(TorchFunctionMode):
    """Copies a tensor that was made elsewhere before each write of backward to it."""

    def __init__(self) -> None:
        super().__init__()
        self.in_backward = False
        self.copies: list[tuple[Tensor, Tensor, int]] = []  # with the version
        self._own: set[int] = set()  # storages

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (target := targets.target_of(func)) is None:
            return func(*args, **kwargs)
        if self.in_backward and targets.may_write(func, target, kwargs):
            for key, tensor in _by_storage(kwargs.get("out", args[:1])).items():
                if key not in self._own:
                    self.copies.append((tensor, flat_view(tensor).clone(), version_of(tensor)))
        result = func(*args, **kwargs)
        self._own |= _by_storage(result).keys() - _by_storage((args, kwargs)).keys()
        return result


def _by_storage(values: Any) -> dict[int, Tensor]:
    with overrides_off():
        plain = filter(is_plain, tensors_in(values))
        return {storage_key(tensor.untyped_storage()): tensor for tensor in plain}


@contextlib.contextmanager
def side_effects_undone(job: NodeJob, incoming: Incoming) -> Iterator[None]:
    """Run a live call once, to learn what it changes. That is put back when the block ends."""
    assert job.live
    attributes = [
        (vars(o.tensor), dict(vars(o.tensor))) for o in job.live.operands if o.tensor is not None
    ]
    writes = _Writes()
    try:
        # Whatever goes wrong here goes wrong in the measurement too, which reports it.
        with (
            contextlib.suppress(Exception),
            writes,
            Trial(job, make_operands(job)).opened() as trial,
        ):
            trial.run()
            trial.find_outputs()
            trial.seed(incoming)
            if trial.seeded_roots:
                writes.in_backward = True
                trial.backward(lambda: None)
        job.has_side_effects = bool(writes.copies) or any(
            now.get(name) is not value
            for now, before in attributes
            for name, value in before.items()
        )
        yield
    finally:
        with torch.no_grad():
            for tensor, values, version in reversed(writes.copies):
                flat_view(tensor).copy_(values)
                set_version(tensor, version)
        for now, before in attributes:
            now.update(before)
